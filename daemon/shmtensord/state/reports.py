"""The store's state, as the fields of `Entry`, `Holder` and `Stats`."""

from collections import Counter

from shmtensor._os.accounts import user_name
from shmtensor._wire.protocol import Message
from shmtensord.state.access import readers_name
from shmtensord.state.model import Peer, Segment, Version
from shmtensord.state.store import Store


def holder(peer: Peer, since: float, num_leases: int) -> Message:
    return {
        "pid": peer.pid,
        "command": peer.command,
        "label": peer.label,
        "hostname": peer.hostname,
        "since": since,
        "num_leases": num_leases,
    }


def entry(version: Version) -> Message:
    record, terms = version.record, version.record.terms
    holders: dict[str, Message] = {}
    for lease in version.leases.values():
        if lease.peer.id not in holders:
            holders[lease.peer.id] = holder(lease.peer, lease.since, 0)
        holders[lease.peer.id]["num_leases"] += 1
    by_device: Counter[str] = Counter()
    for segment in set(record.segments):
        by_device[segment.device] += segment.size
    gpus = sorted(set(by_device) - {"cpu"})
    pending = version.state == "pending"
    return {
        "name": terms.name,
        "version": record.number,
        "state": version.state,
        "nbytes": sum(segment.size for segment in record.segments) if pending else record.nbytes,
        "num_tensors": record.num_tensors,
        "num_leases": len(version.leases),
        "holders": list(holders.values()),
        "strategy": "cuda_ipc" if gpus else terms.strategy,
        "device": ",".join(gpus) or "cpu",
        "bytes_by_device": dict(by_device),
        "owner": user_name(record.owner),
        "readers": readers_name(terms.readers),
        "creator": holder(record.creator, record.created, 0),
        "metadata": terms.metadata,
        "created": record.created,
        "last_used": version.last_used,
        "writable": terms.writable or bool(gpus),
        "fingerprint": terms.fingerprint,
        "idle_ttl": terms.idle_ttl,
        "segments": [segment.id for segment in record.segments],
        "evictable": terms.evictable,
    }


def stats(store: Store) -> Message:
    """A segment counts as retired or pending only if no longer-lived version shares it."""
    states: dict[Segment, str] = {}
    for state in ("current", "unnamed", "retired", "pending"):
        for version in store.versions.values():
            if version.state == state:
                for segment in version.record.segments:
                    states.setdefault(segment, state)
    totals: Counter[str] = Counter()
    for segment, state in states.items():
        totals[state] += segment.size
    return {
        "used_bytes": store.used.total(),
        "bytes_by_device": dict(+store.used),
        "retired_bytes": totals["retired"],
        "pending_bytes": totals["pending"],
        "max_bytes": store.max_bytes,
        "num_entries": len(store.current),
        "num_leases": len(store.leases),
    }
