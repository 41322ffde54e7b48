"""The store's state, as `Entry`, `Holder` and `Stats`."""

from shmtensor import __version__
from shmtensor._os.accounts import user_name
from shmtensor._tree.devices import HOST
from shmtensor._wire.entry import Holder, Stats
from shmtensor._wire.replies import PackedEntry
from shmtensord.state.access import command_seen_by, readers_name
from shmtensord.state.model import ActiveLease, Peer, Version
from shmtensord.state.origins import origin_of
from shmtensord.state.store import Store
from shmtensord.state.usage import DISK, record_bytes


def _holder(peer: Peer, since: float, num_leases: int, viewer: Peer | None) -> Holder:
    command = command_seen_by(viewer, peer)
    return Holder(peer.pid, command, peer.label, peer.hostname, since, num_leases)


def entry(store: Store, version: Version, viewer: Peer | None = None) -> PackedEntry:
    """Describe a version to `viewer`, or to anyone. A queue's size includes that of its parts."""
    record = version.record
    terms = record.terms
    by_peer: dict[str, list[ActiveLease]] = {}
    for lease in version.leases.values():
        by_peer.setdefault(lease.peer.id, []).append(lease)
    charged = record_bytes(record)
    by_device = {HOST: charged} if charged else {}
    for segment in {segment.id: segment for segment in record.segments}.values():
        size = segment.window[1] if segment.window else segment.size
        by_device[segment.device] = by_device.get(segment.device, 0) + size
    for part in store.parts.get(record.id, ()):
        by_device[HOST] += sum(segment.size for segment in part.record.segments)
    gpus = sorted(set(by_device) - {HOST})
    gpu_strategy = record.gpu_strategy if gpus else None
    nbytes = record.nbytes if terms.kind == "tree" else by_device.get(HOST, 0)
    if version.state == "pending":
        nbytes = sum(segment.size for segment in record.segments)
    if record.is_on_disk:
        by_device = {DISK: by_device.get(HOST, 0)}
    return PackedEntry(
        name=terms.name,
        version=record.number,
        state=version.state,
        nbytes=nbytes,
        num_tensors=record.num_tensors,
        num_leases=len(version.leases),
        holders=[
            _holder(own[0].peer, store.to_unix(own[0].since), len(own), viewer)
            for own in by_peer.values()
        ],
        strategy=gpu_strategy or terms.strategy,
        device=",".join(gpus) or HOST,
        bytes_by_device=by_device,
        record_bytes=charged,
        owner=user_name(record.owner),
        readers=readers_name(terms.readers),
        creator=_holder(record.creator, record.created, 0, viewer),
        metadata=terms.metadata,
        created=record.created,
        last_used=store.to_unix(version.last_used),
        writable=terms.writable or gpu_strategy == "cuda_ipc",
        fingerprint=terms.fingerprint,
        idle_ttl=terms.idle_ttl,
        segments=[segment.id for segment in record.segments],
        evictable=terms.evictable,
        keep=terms.keep or 0,
        kind=terms.kind,
        origin=origin_of(terms),
    )


def stats(store: Store, pid: int, num_connections: int, ready: bool) -> Stats:
    """A segment counts as retired or pending only if no longer-lived version shares it."""
    accounts = store.accounts
    by_device = accounts.total.bytes_by_device()
    used = sum(by_device.values())
    committed = sum(accounts.committed.amounts.values())
    return Stats(
        pid=pid,
        version=__version__,
        num_connections=num_connections,
        ready=ready,
        used_bytes=used,
        bytes_by_device=by_device,
        retired_bytes=committed - sum(accounts.lasting.amounts.values()),
        pending_bytes=used - committed,
        stranded_bytes=accounts.stranded[HOST],
        max_bytes=store.limits.max_bytes,
        num_entries=len(store.current),
        num_leases=len(store.leases),
        disk_bytes=accounts.total[DISK],
        max_disk_bytes=store.limits.max_disk_bytes,
    )
