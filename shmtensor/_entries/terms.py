"""A version's *terms* are its name and its put options. A `Begin` command carries them.

The daemon checks their values.
"""

import hashlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from shmtensor._segments import backends
from shmtensor._tree.devices import HOST
from shmtensor._wire.commands import Account, Begin
from shmtensor._wire.limits import Strategy, check_name
from shmtensor._wire.metadata import pack
from shmtensor.errors import InvalidRequestError

Metadata = Mapping[str, Any]


def terms_of(
    name: str | None,
    metadata: Metadata | None = None,
    strategy: Strategy | None = None,
    device: object = None,
    if_version: int | None = None,
    idle_ttl: float | None = None,
    evictable: bool = False,
    readers: Account = None,
    owner: Account = None,
    keep: int | None = None,
    *,
    may_be_unnamed: bool = False,
) -> Begin:
    """The arguments are the options of `Client.put`, in the same order."""
    return Begin(
        name=name if may_be_unnamed else check_name(name),
        metadata=None if metadata is None else pack(metadata),
        strategy=strategy,
        device=device_name(device),
        if_version=if_version,
        idle_ttl=idle_ttl,
        evictable=evictable,
        readers=readers,
        owner=owner,
        keep=keep,
    )


def device_name(device: object) -> str | None:
    """The name on the wire of a device as the user gave it."""
    if device is None:
        return None
    return HOST if str(device) == HOST else backends.of_gpus().name_of(device)


def fingerprint_text(fingerprint: object) -> str | None:
    """The text by which the daemon compares a fingerprint. Long data is hashed."""
    if fingerprint is None or isinstance(fingerprint, str):
        return fingerprint
    try:
        text = _spelt_out(fingerprint)
    except RecursionError:
        raise InvalidRequestError("the fingerprint is too deep, or contains itself") from None
    return "data:" + (text if len(text) < 200 else hashlib.sha256(text.encode()).hexdigest())


def _spelt_out(value: object) -> str:
    """A text that is the same for equal values in every process, and differs for unequal ones."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(map(_spelt_out, value.items())))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt_out, value))}]"
    if isinstance(value, int | float | str | bytes | PurePath | None):
        return ascii(value)
    raise InvalidRequestError(f"a fingerprint is a str, or other plain data, not {value!r:.80}")
