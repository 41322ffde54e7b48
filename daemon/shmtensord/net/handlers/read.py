"""Finding a version, and taking or passing a lease on it."""

import contextlib
import time

from shmtensor._wire.protocol import Message
from shmtensor.errors import DeviceError, InvalidRequestError, NotFoundError, ShmTensorError
from shmtensord.net.context import Busy, Forwarded, Host, NotYet, connection_of, hand_over
from shmtensord.net.request import Fields, Request
from shmtensord.state import access, reports
from shmtensord.state.model import Version


def find(host: Host, request: Request) -> Version:
    key = request.key
    if current := host.store.current.get(key):  # before a refusal can tell its number
        access.require_reader(request.peer, current.record, to_see=True)
    try:
        return host.store.find(
            key, request.optional("version", int), request.optional("min_version", int)
        )
    except NotFoundError as error:
        raise NotYet(key, error) from None


def grant(host: Host, request: Request, version: Version, segment: int | None = None) -> Message:
    """With `segment`, the reply has that one handle and no manifest."""
    record = version.record
    access.require_reader(request.peer, record)
    if segment is not None and segment >= len(record.segments):
        raise InvalidRequestError(f"the version has no segment {segment}")
    if connection_of(host, request).is_congested():
        raise Busy
    describe = request.optional("describe", bool)
    host.store.acquire(request.peer, request.id, version, time.time())
    try:
        if segment is not None:
            return hand_over(host, request, [record.segments[segment]])
        return hand_over(host, request, record.segments) | {
            "version_id": record.id,
            "manifest": record.manifest,
            "writable": record.terms.writable,
            "entry": reports.entry(version) if describe else None,
        }
    except ShmTensorError:
        host.store.release(request.peer, request.id, time.time())
        raise


def get(host: Host, request: Request) -> Message:
    return grant(host, request, find(host, request))


def export(host: Host, request: Request) -> Message:
    """A fresh handle, for one lease, to a segment on a GPU."""
    lease = host.store.leases.get(request.need("lease", str))
    if not lease or lease.peer is not request.peer:
        raise DeviceError("the lease has ended, as it does when a GPU's keeper dies")
    segments, index = lease.version.record.segments, request.need("segment", int)
    if index >= len(segments) or segments[index].device == "cpu":
        raise InvalidRequestError(f"the version has no segment {index} on a GPU")
    segment = segments[index]

    def answered(answer: Message) -> None:
        shortfall = answer.pop("shortfall", 0) if lease.id in host.store.leases else 0
        if shortfall and host.store.evict(segment.device, shortfall, lease.version):
            host.free_what_ended()
            host.keepers.export(segment, lease.id, answered)
        else:
            host.notify(request.peer, answer | {"id": request.id})

    host.keepers.export(segment, lease.id, answered)
    raise Forwarded


def transfer(host: Host, request: Request) -> Message:
    version = host.store.find_by_id(request.peer, request.need("version_id", str))
    host.store.acquire(request.peer, request.id, version, time.time(), transfer=True)
    return {}


def claim(host: Host, request: Request) -> Message:
    version = host.store.find_by_id(request.peer, request.need("version_id", str))
    transfer_id = request.optional("transfer", str)
    transfer = version.leases.get(transfer_id or "")
    reply = grant(host, request, version, request.optional("segment", int))
    if transfer_id:  # also one that its sender has yet to register again
        host.recovery.claims.add(version.record.id, transfer_id)
    if transfer and transfer.transfer:
        host.store.release(transfer.peer, transfer.id, time.time())
        host.notify(transfer.peer, {"event": "claimed", "lease": transfer.id})
        if reply.get("entry"):
            reply["entry"] = reports.entry(version)
    return reply


def resume(host: Host, request: Request) -> Message:
    """Leases that a client held before a restart. Any on a lost version is passed over."""
    for fields in map(Fields, request.list_of("leases", dict)):
        with contextlib.suppress(ShmTensorError):
            version_id = fields.need("version_id", str)
            lease_id, transfer = fields.need("id", str), bool(fields.optional("transfer", bool))
            if transfer and host.recovery.claims.has(version_id, lease_id):
                host.notify(request.peer, {"event": "claimed", "lease": lease_id})
                continue
            version = host.store.find_by_id(request.peer, version_id)
            host.store.acquire(request.peer, lease_id, version, time.time(), transfer=transfer)
    return {}
