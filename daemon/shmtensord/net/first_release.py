"""Replies for clients of the first release, which raise TypeError on a field that is new to them.

Such a client does not list `IGNORES_UNKNOWN_FIELDS` in its greeting. The fields here are those of
commit 24b2ffa. Never add to them.
"""

from typing import Any

from shmtensor._wire.replies import PackedEntry
from shmtensor.entry import Holder, Stats

_KNOWN_FIELDS = {
    PackedEntry: "name version state nbytes num_tensors num_leases holders strategy device owner "
    "creator metadata created last_used writable fingerprint idle_ttl evictable readers segments "
    "bytes_by_device",
    Holder: "pid command label hostname since num_leases",
    Stats: "pid used_bytes retired_bytes pending_bytes max_bytes num_entries num_leases "
    "num_connections ready bytes_by_device",
}


def without_new_fields(value: Any) -> Any:
    if type(value) is list:
        return [without_new_fields(item) for item in value]
    if known := _KNOWN_FIELDS.get(type(value)):
        return {name: without_new_fields(getattr(value, name)) for name in known.split()}
    return value
