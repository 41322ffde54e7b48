"""`put_many` and `get_many`: a few requests for any number of entries.

Small trees lie together in a *packed* segment, where each has a *window*. A tree's manifest counts
from the start of its window, so trees of one shape have the same manifest, which is handled once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shmtensor._entries.draft import Draft
from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._os.handles import Handle
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import MappedSegment, PackedSegment, Window
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Hold, Ticket
from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.plan import Plan, Planner
from shmtensor._units import MIB
from shmtensor._wire.commands import BatchMember, Begin, GetMany, Open
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import check_batch
from shmtensor._wire.replies import Opened, VersionReply
from shmtensor.errors import InvalidRequestError, ShmTensorError

_LARGEST_PACKED_TREE = 2 * MIB
# A packed segment is freed only when all of its entries are gone, so it must not be very large.
_LARGEST_PACKED_SEGMENT = 32 * MIB
_OPENED_AT_ONCE = 2048


def put(connection: Connection, terms: Begin, named: Mapping[str, Any]) -> list[Entry]:
    """Plan every tree, fill all the segments under one draft, and commit the entries together."""
    if not isinstance(named, Mapping):
        raise InvalidRequestError(
            f"put_many takes a dict of names and trees, not a {type(named).__name__}"
        )
    check_batch(named)
    if not named:
        return []
    segments: list[tuple[str, Plan]] = []
    manifests: dict[bytes, int] = {}
    members = []
    planner = Planner(terms.device)
    flats = []  # they keep alive the memory that the plans point to
    packing = -1  # the index of the segment that is being packed
    for name, tree in named.items():
        try:
            flats.append(trees.flatten(tree))
            plans, packed = planner.plan(flats[-1])
        except ShmTensorError as error:
            raise type(error)(f"in {name!r}: {error}") from None
        manifest = manifests.setdefault(packed, len(manifests))
        plan = plans.get(HOST)
        if plan and len(plans) == 1 and plan.size <= _LARGEST_PACKED_TREE:
            if packing < 0 or segments[packing][1].size + plan.size > _LARGEST_PACKED_SEGMENT:
                packing = len(segments)
                segments.append((HOST, Plan(Manifest())))
            window = segments[packing][1].append(plan)
            members.append(BatchMember(name, manifest, [packing], window))
        else:
            first = len(segments)
            segments += plans.items()
            members.append(BatchMember(name, manifest, list(range(first, len(segments)))))
    terms.name = members[0].name
    with Draft(connection, terms).begin() as draft:
        for device, plan in segments:
            draft.fill({device: plan})
        return draft.commit_many(list(manifests), members)


def get(
    connection: Connection, command: GetMany, wait: float | None, viewing: Viewing
) -> list[Any]:
    """Lease every name with one request, then open the versions a part at a time."""
    viewing.check()
    check_batch(command.names)
    holds = Hold.many(connection, len(command.names))
    command.leases = [hold.id for hold in holds]
    found: list[Any] = []
    try:
        connection.call(command, holds=holds, wait=wait)
        while len(found) < len(holds):
            rest = holds[len(found) : len(found) + _OPENED_AT_ONCE]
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
    """The trees of the versions that the daemon has opened, which may be fewer than `holds`.

    Those with the same manifest are first collected, and then built together, which is faster.
    """
    manifests = [Manifest.decode(packed) for packed in opened.manifests]
    mode = trees.host_mode(viewing.mode, VersionReply()) if manifests else "shared"
    found: list[Any] = [None] * len(opened.versions)
    alike: list[dict[int, MappedSegment]] = [{} for _ in manifests]  # each by its place in `found`
    wholes: dict[int, PackedSegment] = {}
    for place, (hold, version) in enumerate(zip(holds, opened.versions, strict=False)):
        if version is None or viewing.pin:
            found[place], _ = trees.view(Ticket(hold.connection, hold.version_id).claim(), viewing)
            continue
        segment = version.segment
        if segment is None:
            empty = Attachment(hold, mode)
            found[place] = trees.rebuild(manifests[version.manifest], empty, viewing)
        elif version.window is None:
            mapping = MappedSegment(opened.sizes[segment])
            mapping.map(handles[segment].fd, mode)
            mapping.set_hold(hold, 0)
            alike[version.manifest][place] = mapping
        else:
            offset, size = version.window
            whole = wholes.get(segment)
            # A name that is asked for twice must not see the writes to its twin.
            if whole is None or offset in whole.windows:
                whole = PackedSegment(opened.sizes[segment])
                whole.map(handles[segment].fd, mode)
                wholes[segment] = whole
            alike[version.manifest][place] = Window(whole, offset, size, hold)
    for manifest, memories in zip(manifests, alike, strict=True):
        if memories:
            built = trees.rebuild_alike(manifest, [*memories.values()], viewing)
            for place, tree in zip(memories, built, strict=True):
                found[place] = tree
    return found
