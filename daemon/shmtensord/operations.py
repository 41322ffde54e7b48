"""What each request does. The server calls `Operations.run`, and owns the sockets."""

import contextlib
import fnmatch
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from shmtensor import manifest, protocol
from shmtensor.errors import (
    AccessDeniedError,
    DeviceError,
    InvalidRequestError,
    NotFoundError,
    ShmTensorError,
    VersionConflictError,
)
from shmtensor.memory import handles
from shmtensor.protocol import Message
from shmtensord import access, config, reports
from shmtensord.config import Config
from shmtensord.connection import Connection
from shmtensord.connections import Connections
from shmtensord.keepers import DEVICE, Keepers
from shmtensord.manager import EXIT_RESTART
from shmtensord.model import Key, Peer, Segment, Version
from shmtensord.recovery import Recovery
from shmtensord.request import Fields, Request
from shmtensord.segments import SegmentFiles
from shmtensord.store import Store


@dataclass
class NotYet(Exception):
    """Run the request again when `key` changes; answer `error` once it may wait no longer."""

    key: Key
    error: ShmTensorError


class Busy(Exception):
    """Run the request again in a moment."""


class Forwarded(Exception):
    """A keeper has the request, and its answer will be the reply."""


class Host(Protocol):
    """What operations need of the server."""

    config: Config
    store: Store
    files: SegmentFiles
    keepers: Keepers
    recovery: Recovery
    connections: Connections
    ready: bool

    def notify(self, peer: Peer, message: Message) -> None: ...
    def free_what_ended(self) -> None: ...
    def stop(self, status: int = 0) -> None: ...


class Operations:
    def __init__(self, host: Host) -> None:
        self._host, self._strategy = host, host.config.strategy
        self._store, self._files, self._keepers = host.store, host.files, host.keepers
        self._by_name: dict[str, Callable[[Request], Message]] = {
            "begin": self._begin,
            "revise": self._revise,
            "allocate": self._allocate,
            "resize": self._resize,
            "adopt": self._adopt,
            "export": self._export,
            "commit": self._commit,
            "get": self._get,
            "get_or_begin": self._get_or_begin,
            "transfer": self._transfer,
            "claim": self._claim,
            "resume": self._resume,
            "info": self._info,
            "list": self._list,
            "stats": self._stats,
            "delete": self._delete,
            "shutdown": self._shutdown,
        }

    def run(self, request: Request) -> Message:
        if request.op not in self._by_name:
            raise InvalidRequestError(f"unknown operation {request.op!r:.80}")
        return self._by_name[request.op](request)

    def name_of(self, request: Request) -> str:
        return request.op if request.op in self._by_name else "unknown"

    # Publishing

    def _begin(self, request: Request, *, as_builder: bool = False) -> Message:
        terms = request.terms(self._strategy)
        access.require_owner(request.peer, request.owner, "publish")
        if terms.writable:
            access.require_immutable(terms)
            if request.owner != request.peer.uid:
                raise InvalidRequestError("writable memory is for one user; omit owner=")
        self._store.begin(request.peer, request.id, terms, time.time(), as_builder=as_builder)
        return {}

    def _revise(self, request: Request) -> Message:
        key, asked = request.key, request.terms(self._strategy)
        access.require_owner(request.peer, key.owner, "update")
        self._require_no_builder(key)
        base = self._store.find(key).record
        access.require_reader(request.peer, base)
        if base.terms.writable:
            raise InvalidRequestError(
                f"{key.name!r} was made by share(), so it has no snapshot to update; "
                "write to its tensors in place"
            )
        terms = replace(
            base.terms,
            metadata=asked.metadata if request.optional("metadata", bytes) else base.terms.metadata,
            if_version=base.number if asked.if_version is None else asked.if_version,
            owner=key.owner,
        )
        self._store.begin(request.peer, request.id, terms, time.time(), as_builder=True)
        return {"base": base.id}

    def _require_no_builder(self, key: Key) -> None:
        if builder := self._store.builders.get(key):
            pid = builder.record.creator.pid
            raise NotYet(key, NotFoundError(f"{key.name!r} is still being built, by pid {pid}"))

    def _require_room(self, draft: Version, count: int) -> None:
        self._host.connections.require_fds(count)
        self._host.recovery.require_room(draft.record, count)

    def _connection(self, request: Request) -> Connection:
        return self._host.connections.by_peer[request.peer.id]

    def _draft(self, request: Request) -> Version:
        return self._store.draft(request.peer, request.need("version_id", str))

    def _allocate(self, request: Request) -> Message:
        draft, sizes = self._draft(request), request.list_of("sizes", int)
        if not sizes or min(sizes) <= 0:
            raise InvalidRequestError("sizes must be one or more positive ints")
        if (device := request.optional("device", str) or "cpu") != "cpu":
            if not DEVICE.fullmatch(device):
                raise InvalidRequestError(f"a device is 'cpu' or 'cuda:GPU-<uuid>', not {device!r}")
            access.require_immutable(draft.record.terms)
            on_gpu = [
                Segment(protocol.new_id(), protocol.segment_size(size, device), "cuda_ipc", device)
                for size in sizes
            ]
            self._store.add_segments(draft, on_gpu)  # their first export allocates them
            return {}
        # The publisher may be counting on the room that a delete is still making.
        if self._files.still_freeing or self._connection(request).is_congested():
            raise Busy
        self._require_room(draft, len(sizes))
        strategy = draft.record.terms.strategy
        segments = [Segment(protocol.new_id(), size, strategy) for size in sizes]
        self._store.add_segments(draft, segments)
        try:
            for segment in segments:
                self._files.create(segment)
            return {"strategy": strategy} | self._hand_over(request, segments)
        except ShmTensorError:
            self._store.release(request.peer, draft.record.id, time.time())
            raise

    def _resize(self, request: Request) -> Message:
        draft, size = self._draft(request), request.need("size", int)
        segments = draft.record.segments
        if not (size and segments and self._files.is_unfinished(segments[-1])):
            raise InvalidRequestError("only a segment just allocated can be resized, and not to 0")
        try:
            self._files.resize(self._store.resize_last_segment(draft, size))
        except OSError as error:
            self._store.release(request.peer, draft.record.id, time.time())
            raise InvalidRequestError(f"cannot resize the segment: {error.strerror}") from None
        return {}

    def _adopt(self, request: Request) -> Message:
        draft, owner = self._draft(request), request.peer.uid
        if not draft.record.terms.writable:
            raise InvalidRequestError("only a writable version can adopt memory")
        if len(request.handles) != request.need("count", int):
            raise handles.out_of_fds("the daemon")
        self._require_room(draft, len(request.handles))
        for handle in request.handles:
            segment = self._files.identify(handle, owner, draft.record.terms.strategy)
            self._store.add_segments(draft, [segment])
            self._files.adopt(segment, handle, owner)
        return {}

    def _commit(self, request: Request) -> Message:
        version = self._store.versions.get(request.need("version_id", str))
        if (
            version
            and version.state != "pending"
            and version.record.creator.uid == request.peer.uid
        ):
            return {"entry": reports.entry(version)}  # a repeat, whose first answer was lost
        draft, packed, now = self._draft(request), request.need("manifest", bytes), time.time()
        keep = request.optional("keep", bool)
        reused = self._reused(request, draft)
        segments, writable = draft.record.segments, draft.record.terms.writable
        for segment in segments:
            if segment.device != "cpu" and segment.id not in self._keepers.allocated:
                raise InvalidRequestError("a segment on a GPU was never exported, so never filled")
            self._files.check(segment, writable=writable)
        summary = manifest.validate(packed, [segment.size for segment in (*segments, *reused)])
        record = self._store.finished(draft, packed, summary, now, reused)
        for segment in segments:
            self._files.finish(segment, request.peer.uid, writable=writable)
        self._host.recovery.keep(record)
        self._store.commit(record)
        if not keep:
            self._store.release(request.peer, draft.record.id, now)
        return {"entry": reports.entry(draft)}

    def _reused(self, request: Request, draft: Version) -> list[Segment]:
        if not (indexes := request.list_of("segments", int)):
            return []
        base = self._store.find_by_id(request.peer, request.need("base", str))
        return self._store.reusable(draft, base, indexes)

    # Reading

    def _find(self, request: Request) -> Version:
        key = request.key
        if current := self._store.current.get(key):  # before a refusal can tell its number
            access.require_reader(request.peer, current.record, to_see=True)
        try:
            return self._store.find(
                key, request.optional("version", int), request.optional("min_version", int)
            )
        except NotFoundError as error:
            raise NotYet(key, error) from None

    def _hand_over(self, request: Request, segments: Sequence[Segment]) -> Message:
        fds, sizes, devices = [], [], []
        for segment in segments:
            sizes.append(segment.size)
            devices.append(segment.device)
            if segment.device == "cpu":
                fds.append(self._files.fd(segment))
        self._connection(request).send_handles(request.id, fds)
        return {"handles": len(fds), "sizes": sizes, "devices": devices}

    def _lease(self, request: Request, version: Version, segment: int | None = None) -> Message:
        """With `segment`, the reply has that one handle and no manifest."""
        record = version.record
        access.require_reader(request.peer, record)
        if segment is not None and segment >= len(record.segments):
            raise InvalidRequestError(f"the version has no segment {segment}")
        if self._connection(request).is_congested():
            raise Busy
        describe = request.optional("describe", bool)
        self._store.acquire(request.peer, request.id, version, time.time())
        try:
            if segment is not None:
                return self._hand_over(request, [record.segments[segment]])
            return self._hand_over(request, record.segments) | {
                "version_id": record.id,
                "manifest": record.manifest,
                "writable": record.terms.writable,
                "entry": reports.entry(version) if describe else None,
            }
        except ShmTensorError:
            self._store.release(request.peer, request.id, time.time())
            raise

    def _get(self, request: Request) -> Message:
        return self._lease(request, self._find(request))

    def _get_or_begin(self, request: Request) -> Message:
        key, terms = request.key, request.terms(self._strategy)
        version = self._store.current.get(key)
        if (
            version
            and terms.fingerprint in (None, version.record.terms.fingerprint)
            and all(terms.device in (None, segment.device) for segment in version.record.segments)
            and version.record.number >= (request.optional("min_version", int) or 0)
        ):
            return self._lease(request, version)
        access.require_owner(request.peer, key.owner, "build")
        if (wanted := request.optional("min_version", int) or 0) > self._store.next_number(key):
            raise InvalidRequestError(
                f"building {key.name!r} would give version {self._store.next_number(key)}, "
                f"short of min_version={wanted}; wait for that with get()"
            )
        self._require_no_builder(key)
        return self._begin(request, as_builder=True)

    def _export(self, request: Request) -> Message:
        """A fresh handle, for one lease, to a segment on a GPU."""
        lease = self._store.leases.get(request.need("lease", str))
        if not lease or lease.peer is not request.peer:
            raise DeviceError("the lease has ended, as it does when a GPU's keeper dies")
        segments, index = lease.version.record.segments, request.need("segment", int)
        if index >= len(segments) or segments[index].device == "cpu":
            raise InvalidRequestError(f"the version has no segment {index} on a GPU")
        segment = segments[index]

        def answered(answer: Message) -> None:
            shortfall = answer.pop("shortfall", 0) if lease.id in self._store.leases else 0
            if shortfall and self._store.evict(segment.device, shortfall, lease.version):
                self._host.free_what_ended()
                self._keepers.export(segment, lease.id, answered)
            else:
                self._host.notify(request.peer, answer | {"id": request.id})

        self._keepers.export(segment, lease.id, answered)
        raise Forwarded

    def _transfer(self, request: Request) -> Message:
        version = self._store.find_by_id(request.peer, request.need("version_id", str))
        self._store.acquire(request.peer, request.id, version, time.time(), transfer=True)
        return {}

    def _claim(self, request: Request) -> Message:
        version = self._store.find_by_id(request.peer, request.need("version_id", str))
        transfer_id = request.optional("transfer", str)
        transfer = version.leases.get(transfer_id or "")
        reply = self._lease(request, version, request.optional("segment", int))
        if transfer_id:  # also one that its sender has yet to register again
            self._host.recovery.claims.add(version.record.id, transfer_id)
        if transfer and transfer.transfer:
            self._store.release(transfer.peer, transfer.id, time.time())
            self._host.notify(transfer.peer, {"event": "claimed", "lease": transfer.id})
            if reply.get("entry"):
                reply["entry"] = reports.entry(version)
        return reply

    def _resume(self, request: Request) -> Message:
        """Leases that a client held before a restart. Any on a lost version is passed over."""
        for fields in map(Fields, request.list_of("leases", dict)):
            with contextlib.suppress(ShmTensorError):
                version_id = fields.need("version_id", str)
                lease_id, transfer = fields.need("id", str), bool(fields.optional("transfer", bool))
                if transfer and self._host.recovery.claims.has(version_id, lease_id):
                    self._host.notify(request.peer, {"event": "claimed", "lease": lease_id})
                    continue
                version = self._store.find_by_id(request.peer, version_id)
                self._store.acquire(request.peer, lease_id, version, time.time(), transfer=transfer)
        return {}

    # Looking and managing

    def _info(self, request: Request) -> Message:
        version = self._find(request)
        record = version.record
        access.require_reader(request.peer, record, to_see=True)
        if record.id == request.optional("after", str):
            still = f"{record.terms.name!r} is still at version {record.number}"
            raise NotYet(request.key, NotFoundError(still))
        return {"entry": reports.entry(version), "version_id": record.id}

    def _list(self, request: Request) -> Message:
        pattern, store = request.need("pattern", str), self._store
        versions = (
            store.versions.values() if request.optional("all", bool) else store.current.values()
        )
        entries = [
            reports.entry(version)
            for version in versions
            if access.may_see(request.peer, version.record)
            and fnmatch.fnmatchcase(version.record.terms.name or "", pattern)
        ]
        entries.sort(
            key=lambda e: (e["name"] is None, e["name"] or "", not e["version"], e["version"])
        )
        return {"entries": entries}

    def _stats(self, request: Request) -> Message:
        own = {
            "pid": os.getpid(),
            "num_connections": len(self._host.connections.by_peer),
            "ready": self._host.ready,
        }
        return {"stats": reports.stats(self._store) | own}

    def _delete(self, request: Request) -> Message:
        key, idle = request.key, request.optional("if_idle", float)
        access.require_owner(request.peer, key.owner, "delete")
        version = self._store.find(key)
        if idle is not None and (version.leases or time.time() - version.last_used < idle):
            raise VersionConflictError(f"{key.name!r} has been in use in the last {idle:g} s")
        return {"entry": reports.entry(self._store.delete(key))}

    def _shutdown(self, request: Request) -> Message:
        if not request.peer.admin:
            raise AccessDeniedError("only an admin may stop the daemon")
        if restart := request.optional("restart", bool):
            config.load(sys.argv[1:])  # or a fault in it would leave no one serving
        self._host.stop(EXIT_RESTART if restart else 0)
        return {}
