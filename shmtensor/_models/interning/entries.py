"""Find the entry that has the same bytes as some storages, or publish one, and move onto it.

Storages go in *batches*, with an entry for each, so that only one batch exists twice at a time. The
entry is named `interned/DIGEST/N`. The digest covers the GPU, if any, and the size and a sample of
each weight. N tells apart the entries whose weights differ only elsewhere. None is ever replaced.

A batch moves onto an entry only if all its *weights* are equal. Buffers and other tensors ride
along as *extras*. Those that differ get an entry of their own, so that a counter or a cache in each
process does not keep the weights apart.
"""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shmtensor._entries import publish, read
from shmtensor._entries.draft import Draft
from shmtensor._models.interning import gpu_moves, moves, pause, report
from shmtensor._models.interning.moves import Exchange, Move
from shmtensor._models.interning.regions import EntryRegion
from shmtensor._models.interning.report import ByteTally
from shmtensor._os import libc
from shmtensor._segments import cuda
from shmtensor._segments.host import HostWriter
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._tree.devices import ALIGNMENT, HOST
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._units import MIB
from shmtensor._wire.commands import Begin, Get, ListEntries
from shmtensor.errors import NotFoundError, VersionConflictError

BATCH_BYTES = 768 * MIB

# To wait for another process that is publishing the same batch: seconds, and bytes for one more.
_MOMENT = 1.0
_SLOW_COPY = 512 * MIB
_LOCKS = 3


class _MoveBatch(NamedTuple):
    weights: list[Move]
    extras: list[Move]

    @property
    def moves(self) -> list[Move]:
        return self.weights + self.extras

    @property
    def is_on_gpu(self) -> bool:
        return self.weights[0].storage.device.type == "cuda"

    @property
    def prefix(self) -> str:
        digest = hashlib.sha256()
        if self.is_on_gpu:
            digest.update(cuda.name_of(self.weights[0].storage.device).encode())
        for move in self.weights:
            digest.update(b"%d:%d:%b" % _likeness(move))
        return f"interned/{digest.hexdigest()[:16]}/"


def move_all(connection: Connection, movable: list[Move], tally: ByteTally) -> None:
    """Make the moves, and count each in the tally."""
    by_device: dict[torch.device, list[Move]] = defaultdict(list)
    for move in movable:
        by_device[move.storage.device].append(move)
    reason = report.CHANGING
    unguarded: set[Move] = set()
    try:
        for device, some in by_device.items():
            if device.type == "cpu":
                pause.run(move.take_sample() for move in some)
                _move_in_batches(connection, some)
            else:
                with gpu_moves.keeping_still(some) as still:
                    unguarded.update(set(some) - set(still))
                    if still:
                        gpu_moves.take_samples(still)
                        _move_in_batches(connection, still)
    except pause.BusyError:
        reason = report.BUSY
    for move in movable:
        if move.is_done:
            tally.moved += move.nbytes
        else:
            tally.private[report.UNGUARDED if move in unguarded else reason] += move.nbytes


def _move_in_batches(connection: Connection, movable: list[Move]) -> None:
    # This order does not depend on the tensors' names, or on their order in the model.
    ordered = sorted(movable, key=_likeness)
    weights = [move for move in ordered if move.used.is_weight]
    extras = [move for move in ordered if not move.used.is_weight]
    batches = list(_batches(weights))
    if batches and _size(batches[-1].weights + extras) <= BATCH_BYTES:
        batches[-1].extras.extend(extras)
    for batch in batches:
        _move_batch(connection, batch)
    for batch in _batches([move for move in extras if not move.is_done]):
        _move_batch(connection, batch)


def _likeness(move: Move) -> tuple[int, int, bytes]:
    return move.nbytes, move.padding, move.sample.raw


def _size(some: list[Move]) -> int:
    return sum(move.nbytes for move in some)


def _batches(weights: list[Move]) -> Iterator[_MoveBatch]:
    batch: list[Move] = []
    size = 0
    for move in weights:
        if batch and size + move.nbytes > BATCH_BYTES:
            yield _MoveBatch(batch, [])
            batch = []
            size = 0
        batch.append(move)
        size += move.nbytes
    if batch:
        yield _MoveBatch(batch, [])


def _move_batch(connection: Connection, batch: _MoveBatch) -> None:
    prefix = batch.prefix
    unequal: dict[str, str] = {}  # the id of each version that we have compared, by name
    while not _join_any(connection, batch, prefix, unequal):
        with _turn_to_publish(connection, prefix, _MOMENT + _size(batch.moves) / _SLOW_COPY):
            if any(_candidates(connection, prefix, unequal)):
                continue
            names = (f"{prefix}{number}" for number in itertools.count())
            name = next(name for name in names if name not in unequal)
            with contextlib.suppress(VersionConflictError):  # another process was quicker
                _publish(connection, batch, name)
                break
    libc.return_free_memory()


@contextlib.contextmanager
def _turn_to_publish(connection: Connection, prefix: str, wait: float) -> Iterator[None]:
    """Spare the processes that start together from each making a copy.

    Those that tire of waiting for a stopped one queue for the next lock. If two do publish, only
    the first commit succeeds, and the other process moves onto that entry.
    """
    with contextlib.ExitStack() as stack:
        for number in range(_LOCKS):
            with contextlib.suppress(NotFoundError):
                stack.enter_context(publish.one_at_a_time(connection, f"{prefix}{number}", wait))
                break
        yield


def _candidates(connection: Connection, prefix: str, unequal: dict[str, str]) -> Iterator[Grant]:
    """A lease on each entry with this prefix that we have not compared yet."""
    for entry in connection.call(ListEntries(prefix + "*")).reply.entries:
        name = entry.unpacked().name
        assert name
        try:
            grant = read.acquire(connection, Get(name, describe=True))
        except NotFoundError:  # it has just gone, or is another user's
            continue
        if unequal.get(name) != grant.reply.version_id:
            yield grant


def _join_any(
    connection: Connection, batch: _MoveBatch, prefix: str, unequal: dict[str, str]
) -> bool:
    """Move onto an entry with equal weights. Returns whether there is one."""
    for grant in _candidates(connection, prefix, unequal):
        if _join(batch, grant):
            return True
        unequal[str(grant.entry().name)] = grant.reply.version_id
    return False


def _join(batch: _MoveBatch, grant: Grant) -> bool:
    if batch.is_on_gpu:
        return gpu_moves.join(batch.weights, grant)
    hold, reply, handles = grant
    if reply.writable or list(reply.devices) != [HOST] or grant.entry().kind != "tree":
        return False
    places = moves.places_by_size(Manifest.decode(reply.manifest), ALIGNMENT)
    offsets = {}
    for move in batch.moves:
        free = places[move.padding + move.nbytes]
        if free:
            offsets[move] = free.popleft() + move.padding
    if not all(move in offsets for move in batch.weights):
        return False
    region = EntryRegion.of_file(handles[0].fd, reply.sizes[0])
    region.mapping.set_hold(hold, 0)
    return _exchange(region, handles[0].fd, offsets, required=batch.weights)


def _exchange(region: EntryRegion, fd: int, offsets: dict[Move, int], required: list[Move]) -> bool:
    """Move each storage that equals its place, if all the required ones do. Returns whether so."""
    exchanges = [Exchange(move, region, offset) for move, offset in offsets.items()]
    compared = set(required)
    all_equal = [move.equals(region.address + offsets[move]) for move in required]
    were_equal: list[bool] = []
    steps = [pause.feeding(were_equal.append, bool)]
    for exchange in exchanges:
        move = exchange.move
        conditions = [] if move in compared else [move.equals(exchange.part.address)]
        steps.append(pause.when([*conditions, move.has_no_new_viewer()], exchange.steps()))
    others_compute = pause.run([pause.when(all_equal, steps)])
    made = [exchange for exchange in exchanges if exchange.finish()]
    for exchange in made:
        exchange.move.is_done = True
    if made and others_compute:
        moves.settle(made, fd, region.size)
    for exchange in made:
        exchange.free_written_pages()
    return bool(were_equal)


def _publish(connection: Connection, batch: _MoveBatch, name: str) -> None:
    """Publish a copy of the batch, and move onto it. Raises if the name is taken."""
    terms = Begin(name=name, strategy="file_descriptor", if_version=0, idle_ttl=0, origin="built")
    if batch.is_on_gpu:
        gpu_moves.publish(connection, batch.weights, terms)
        return
    layouts = [Layout.contiguous("uint8", [move.padding + move.nbytes]) for move in batch.moves]
    manifest = Manifest.of_views(("list", list(range(len(layouts)))), layouts)
    offsets = {}
    size = 0
    for index, move in enumerate(batch.moves):
        start = size + -size % ALIGNMENT
        offsets[move] = start + move.padding
        size = offsets[move] + move.nbytes
        manifest.place(index, manifest.add_storage(0, start, size - start), 0)
    with Draft(connection, terms).begin() as draft:
        (writer,) = draft.allocate([size])
        region = EntryRegion.of_file(writer.handle.fd, size)
        is_drained = batch.weights[0].nbytes > BATCH_BYTES and _drain(
            batch.weights[0], writer, region
        )
        if not is_drained:
            writer.fill()
            pause.run(move.copy_to(writer.mapping.address + offsets[move]) for move in offsets)
        writer.seal()
        draft.commit(manifest, stay_leased=True)
        region.mapping.set_hold(draft.hold, 0)
        if is_drained:
            batch.weights[0].is_done = True
        else:
            _exchange(region, writer.handle.fd, offsets, required=[])


def _drain(move: Move, writer: HostWriter, region: EntryRegion) -> bool:
    """Move a storage that is larger than a batch into a draft, without ever having it twice.

    If the commit then fails, the region is private memory with the right values. Returns False,
    having done nothing, if an operation that is asleep might still read the old memory.
    """
    if pause.computing_threads():
        return False
    exchange = Exchange(move, region, move.padding)
    steps = [*move.drain_to(writer.mapping.address), *exchange.steps()]
    pause.run([pause.when([move.is_in_place(), move.has_no_new_viewer()], steps)])
    return exchange.finish()
