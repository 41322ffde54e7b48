"""Reading the real dataset, and refusing one that would not give the same sample again."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from shmtensor import _identity
from shmtensor._identity.generators import state_of
from shmtensor._items.dataset import bundles, state
from shmtensor._items.dataset.job_notes import JobNotes
from shmtensor._items.dataset.likeness import are_same
from shmtensor._items.dataset.views import Index
from shmtensor._items.dataset.watch import ChangeWatch
from shmtensor._tree.node_types import imported
from shmtensor.errors import InvalidRequestError

_MOST_REREAD = 4  # of a job's first misses
_REREAD_EVERY = 64  # of the later ones
_TRIES = 3  # since another thread may draw from a global generator while we read
_MOST_SHARED_STAMPS = 512  # bytes
_MOST_LASTING_STAMPS = 4
_MOST_RECENT_STAMPS = 16

_CURE = (
    "so a cache would repeat one outcome for ever; keep only the fixed steps in the dataset, and "
    "pass the random ones to CachedDataset as transform="
)

Stamps = list[bytes]


class RemoteRead(Exception):
    """A read has used a server, whose data no identity covers. The text names the server."""


class SourceDataset:
    """One dataset that has samples of its own."""

    def __init__(self, dataset: Any, notes: JobNotes, number: int) -> None:
        self.dataset = dataset
        self.watch = ChangeWatch(dataset)
        self.length = len(dataset) if hasattr(dataset, "__len__") else 0
        self.start = 0  # the key of its first sample
        self.label = str(number)  # tells it from the cache's other sources, in any job
        self.minds_servers = False  # whether a read that uses one raises `RemoteRead`
        self._was_only_a_table = bundles.is_only_a_table(dataset)
        self._notes = notes
        self._misses = 0
        self._reads_batches = callable(getattr(dataset, "__getitems__", None))
        # Of the files that it read on first use. Every later sample may depend on them.
        self._lasting: Stamps = []
        # A sample that reads no file may come from one that an earlier read has left in memory.
        self._recent: deque[bytes] = deque(maxlen=_MOST_RECENT_STAMPS)
        self._reads_apart = False
        self._has_read = False
        self._latest_size = 0  # of the stamps of what the latest call read

    @property
    def is_only_a_table(self) -> bool:
        """If so it can draw no random numbers, and to check would cost as much as to read it."""
        return self._was_only_a_table and self.watch.salt == ""

    @property
    def has_two_forms(self) -> bool:
        """In its NumPy format, Hugging Face gives a lone row's floats in another precision."""
        is_arrow = isinstance(self.dataset, imported("datasets", "Dataset"))
        return is_arrow and self.dataset.format["type"] not in (None, "torch", "custom")

    def read(
        self, indices: Sequence[Index], as_batch: bool, copy: Callable[[Any], Any]
    ) -> list[tuple[Any, Stamps]]:
        """Samples for the cache, each with its stamps. `copy` gives one as a hit would."""
        as_batch = as_batch and self._reads_batches
        found = self.read_once(indices, as_batch)
        if self.is_only_a_table:
            return found
        topic = ("reread", self.label, self.watch.round)
        wanted = max(2, min(self.length // 16, _MOST_REREAD))
        count = 0
        if self.watch.inventory.takes_entropy:
            count = len(indices)
        elif self._misses < wanted and self._notes.count(topic) < wanted:
            count = min(wanted - self._notes.count(topic), len(indices))
        elif self._misses % _REREAD_EVERY + len(indices) >= _REREAD_EVERY:
            # One more call for a single row may cost as much as the whole batch did.
            every = _REREAD_EVERY * len(indices) // 4 if as_batch else _REREAD_EVERY
            count = int(self._misses % max(every, 1) + len(indices) >= every)
        if count:
            first = [copy(sample) for sample, _ in found[:count]]
            self.require_again(indices[:count], as_batch, first, copy)
            if as_batch and not self._misses and not self.has_two_forms:
                self._require_alone(indices[0], first[0], copy)
            self._notes.add(topic, count)
        self._misses += len(indices)
        return found

    def read_once(self, indices: Sequence[Index], as_batch: bool) -> list[tuple[Any, Stamps]]:
        """It is read again only if a random number generator has moved."""
        as_batch = as_batch and self._reads_batches
        if self.is_only_a_table:
            return self._fetch(indices, as_batch)
        before = self._random_state()
        found = self._fetch(indices, as_batch)
        after = self._random_state()
        if state.are_equal(before[: len(after)], after[: len(before)]):
            return found
        # One that seeds a generator from the index leaves that in the same state each time.
        for _ in range(_TRIES):
            before = after
            again = self._fetch(indices, as_batch)
            after = self._random_state()
            if state.are_equal(before, after[: len(before)]):
                if all(are_same(a[0], b[0]) for a, b in zip(found, again, strict=True)):
                    return again
                break
        raise InvalidRequestError(f"{self._name} draws random numbers for its samples, {_CURE}")

    def require_again(
        self,
        indices: Sequence[Index],
        as_batch: bool,
        first: list[Any],
        copy: Callable[[Any], Any],
    ) -> None:
        """Read them again, and refuse the dataset unless that gives `first`."""
        again = self.read_once(indices, as_batch)
        for index, sample, (other, _) in zip(indices, first, again, strict=True):
            if not are_same(sample, copy(other)):
                raise InvalidRequestError(
                    f"{self._name} gave two different samples for the index {index!r:.80}. They "
                    f"are random, or depend on what else is read, {_CURE}"
                )

    def _require_alone(self, index: Index, sample: Any, copy: Callable[[Any], Any]) -> None:
        """A sample is cached once, for both ways of asking for it."""
        try:
            alone = self.read_once([index], as_batch=False)[0][0]
        except NotImplementedError:
            return
        if not are_same(sample, copy(alone)):
            raise self._not_samples()

    def _not_samples(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"the __getitems__ of {self._name} does not return a list of what its __getitem__ "
            "does; have it do so, and leave the rest to transform= or the loader's collate_fn"
        )

    @property
    def _name(self) -> str:
        return f"the dataset {type(self.dataset).__name__}"

    def _fetch(self, indices: Sequence[Index], as_batch: bool) -> list[tuple[Any, Stamps]]:
        if not as_batch:
            return [self._call(self.dataset.__getitem__, index, [index]) for index in indices]
        if self._reads_apart and len(indices) > 1:
            return [each for index in indices for each in self._fetch([index], as_batch)]
        if not self._has_read and len(indices) > 1:  # to tell the files of its first use apart
            return self._fetch(indices[:1], as_batch) + self._fetch(indices[1:], as_batch)
        samples, stamps = self._call(self.dataset.__getitems__, list(indices), indices)
        is_sequence = isinstance(samples, Sequence) or hasattr(samples, "shape")
        if not is_sequence or len(samples) != len(indices):
            raise self._not_samples()
        if len(indices) > 1 and self._latest_size > _MOST_SHARED_STAMPS:
            # It reads a file for each sample, and a hit must not have to check a whole batch's.
            self._reads_apart = True
            self._recent.clear()
            return self._fetch(indices, as_batch)
        return [(sample, stamps) for sample in samples]

    def _call(
        self, method: Callable[[Any], Any], argument: object, indices: Sequence[Index]
    ) -> tuple[Any, Stamps]:
        try:
            with self.watch.reading(indices), _identity.Reads() as reads:
                result = method(argument)
        finally:
            has_made = self.watch.note_read()
        if reads.server and self.minds_servers:
            raise RemoteRead(reads.server)
        stamps = reads.stamps
        self._has_read = True
        self._latest_size = len(stamps)
        if not stamps:
            return result, [*self._lasting, *self._recent]
        if has_made and len(self._lasting) < _MOST_LASTING_STAMPS:
            self._lasting = [*self._lasting, stamps]
        elif stamps not in self._recent:
            self._recent.append(stamps)
        return result, list(dict.fromkeys([*self._lasting, stamps]))

    def _random_state(self) -> list[object]:
        return [_identity.random_state(), *map(state_of, self.watch.inventory.generators)]
