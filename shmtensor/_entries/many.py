"""`put_many` and `get_many`: a few requests for any number of entries.

Small trees are packed into shared segments, where each has a *window*. Its manifest counts from
the start of that window, so trees of one shape have the same manifest, which is handled once.
"""

from collections.abc import Mapping as AnyMapping
from collections.abc import Sequence
from typing import Any

from shmtensor._entries.draft import Draft
from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._os.handles import Handle
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import Mapping, Mode, Window
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Hold, Ticket
from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.plan import Plan, Plans
from shmtensor._wire.commands import Begin, CommitMany, GetMany, Member, Open
from shmtensor._wire.limits import check_batch
from shmtensor._wire.replies import Grant, Opened
from shmtensor.entry import Entry
from shmtensor.errors import InvalidRequestError, ShmTensorError
from shmtensor.sizes import MIB

# A shared segment returns only when all of its entries are gone, so it is kept fairly small.
_LARGEST_PACKED, _SHARED_SEGMENT = 2 * MIB, 32 * MIB
_OPENED_AT_ONCE = 2048


def put(connection: Connection, terms: Begin, named: AnyMapping[str, Any]) -> list[Entry]:
    if not isinstance(named, AnyMapping):
        raise InvalidRequestError(
            f"put_many takes a dict of names and trees, not a {type(named).__name__}"
        )
    check_batch(named)
    if not named:
        return []
    connection.open().require(CommitMany.op)
    segments: list[tuple[str, Plan]] = []
    manifests: dict[bytes, int] = {}
    members, flats, shared = [], [], -1  # `shared` is the segment that is being packed
    for name, tree in named.items():
        try:
            flats.append(trees.flatten(tree))  # it keeps alive what the plans point to
            plans = Plans(flats[-1], terms.device)
            manifest = manifests.setdefault(plans.manifest.encode(), len(manifests))
        except ShmTensorError as error:
            raise type(error)(f"in {name!r}: {error}") from None
        if len(plans) == 1 and (plan := plans.get(HOST)) and plan.size <= _LARGEST_PACKED:
            if shared < 0 or segments[shared][1].size + plan.size > _SHARED_SEGMENT:
                shared = len(segments)
                segments.append((HOST, Plan(Manifest())))
            members.append(Member(name, manifest, [shared], segments[shared][1].append(plan)))
        else:
            first = len(segments)
            segments += plans.items()
            members.append(Member(name, manifest, list(range(first, len(segments)))))
    terms.name = members[0].name
    with Draft(connection, terms).begin() as draft:
        for device, plan in segments:
            draft.fill({device: plan})
        return draft.commit_many(list(manifests), members)


def get(
    connection: Connection, command: GetMany, wait: float | None, viewing: Viewing
) -> list[Any]:
    viewing.check()
    check_batch(command.names)
    holds = [Hold(connection) for _ in command.names]
    command.leases = [hold.id for hold in holds]
    found: list[Any] = []
    try:
        connection.call(command, holds=holds, wait=wait)
        while rest := holds[len(found) : len(found) + _OPENED_AT_ONCE]:
            opened, handles = connection.call(Open([hold.version_id for hold in rest]))
            try:
                found += _view(opened, handles, rest, viewing)
            finally:
                handles.clear()
    except BaseException:
        for hold in holds:  # even if a traceback keeps this frame
            hold.end()
        raise
    return found


def _view(
    opened: Opened, handles: Sequence[Handle], holds: Sequence[Hold], viewing: Viewing
) -> list[Any]:
    def mapped(segment: int, mode: Mode) -> Mapping:
        mapping = Mapping(opened.sizes[segment])
        mapping.map(handles[segment].fd, mode)
        return mapping

    found, manifests = [], [Manifest.decode(packed) for packed in opened.manifests]
    mode = trees.host_mode(viewing.mode, Grant()) if manifests else "shared"
    wholes: dict[int, Mapping] = {}
    seen = set()  # a name that is asked for twice must not see its twin's writes
    for hold, version in zip(holds, opened.versions, strict=False):
        if version is None:
            found.append(trees.view(Ticket(hold.connection, hold.version_id).claim(), viewing)[0])
            continue
        attachment = Attachment(hold, mode)
        if (segment := version.segment) is not None:
            if version.window is None:
                mapping = mapped(segment, mode)
            else:
                if segment not in wholes or hold.version_id in seen:
                    wholes[segment] = mapped(segment, mode)
                seen.add(hold.version_id)
                mapping = Window(wholes[segment], *version.window)
            mapping.keep_leased(hold, 0)
            attachment.add(0, HOST, mapping)
        found.append(trees.rebuild(manifests[version.manifest], attachment, viewing))
    return found
