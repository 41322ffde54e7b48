"""The store's state, as `Entry`, `Holder` and `Stats`."""

from collections import Counter

from shmtensor._os.accounts import user_name
from shmtensor._tree.devices import HOST
from shmtensor._wire.replies import PackedEntry
from shmtensor.entry import Holder, Stats
from shmtensord.state.access import readers_name
from shmtensord.state.model import ActiveLease, Peer, Segment, Version
from shmtensord.state.store import Store


def _holder(peer: Peer, since: float, num_leases: int) -> Holder:
    return Holder(peer.pid, peer.command, peer.label, peer.hostname, since, num_leases)


def entry(version: Version) -> PackedEntry:
    record, terms = version.record, version.record.terms
    by_peer: dict[str, list[ActiveLease]] = {}
    for lease in version.leases.values():
        by_peer.setdefault(lease.peer.id, []).append(lease)
    by_device: Counter[str] = Counter()
    for segment in set(record.segments):
        by_device[segment.device] += segment.size
    gpus = sorted(set(by_device) - {HOST})
    pending = version.state == "pending"
    return PackedEntry(
        name=terms.name,
        version=record.number,
        state=version.state,
        nbytes=sum(segment.size for segment in record.segments) if pending else record.nbytes,
        num_tensors=record.num_tensors,
        num_leases=len(version.leases),
        holders=[_holder(own[0].peer, own[0].since, len(own)) for own in by_peer.values()],
        strategy="cuda_ipc" if gpus else terms.strategy,
        device=",".join(gpus) or HOST,
        bytes_by_device=dict(by_device),
        owner=user_name(record.owner),
        readers=readers_name(terms.readers),
        creator=_holder(record.creator, record.created, 0),
        metadata=terms.metadata,
        created=record.created,
        last_used=version.last_used,
        writable=terms.writable or bool(gpus),
        fingerprint=terms.fingerprint,
        idle_ttl=terms.idle_ttl,
        segments=[segment.id for segment in record.segments],
        evictable=terms.evictable,
    )


def stats(store: Store, pid: int, num_connections: int, ready: bool) -> Stats:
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
    return Stats(
        pid=pid,
        num_connections=num_connections,
        ready=ready,
        used_bytes=store.used.total(),
        bytes_by_device=dict(+store.used),
        retired_bytes=totals["retired"],
        pending_bytes=totals["pending"],
        max_bytes=store.max_bytes,
        num_entries=len(store.current),
        num_leases=len(store.leases),
    )
