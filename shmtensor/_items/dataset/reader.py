"""Samples from the cache where it has true ones, and otherwise from their sources."""

import functools
import secrets
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from shmtensor import _identity
from shmtensor._items.cache.open_cache import CacheKey, CacheTerms
from shmtensor._items.cache.samples import Samples
from shmtensor._items.codecs import Coder
from shmtensor._items.dataset import bundles, stored, views
from shmtensor._items.dataset.bundles import Bundles
from shmtensor._items.dataset.job_notes import JobNotes, number_of
from shmtensor._items.dataset.likeness import are_same
from shmtensor._items.dataset.source import RemoteRead, SourceDataset, Stamps
from shmtensor._items.dataset.views import Index
from shmtensor._session.connection import Connection
from shmtensor.errors import InvalidRequestError, OutOfSpaceError

_MOST_COMPARED = 8  # hits, in a job
_MOST_SOUGHT = 64  # keys that we try, to find those hits
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, however many are taken
_MOST_DETOURS = 4


class SampleReader:
    """The samples of one `CachedDataset`, before its transform."""

    def __init__(
        self,
        dataset: Any,
        terms: CacheTerms,
        coder: Coder | None,
        connect: Callable[[], Connection],
        derives: bool,
    ) -> None:
        """If it `derives` an identity, the fingerprint in `terms` is only a part of that."""
        self._notes = JobNotes()
        self._own_detour = secrets.randbits(64)  # to a cache that no other job finds
        found = views.sources_of(dataset)
        self._sources = [SourceDataset(each, self._notes, n) for n, each in enumerate(found)]
        if derives:
            terms = self._identify(terms, coder)
        count = self._lay_out()
        self._samples = Samples(terms, coder and stored.with_whole_images(coder), count, connect)
        self._start()

    def _start(self) -> None:
        self.sources = {id(source.dataset): source for source in self._sources}
        self._bundles: dict[int, Bundles] = {}
        self._checked: dict[str, object] = {}  # by the source's label: a topic that is done with

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sources": None, "_bundles": None}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept)
        self._start()

    def _identify(self, terms: CacheTerms, coder: Coder | None) -> CacheTerms:
        minds_servers = terms.fingerprint is None
        try:
            identities = [source.watch.identity(minds_servers) for source in self._sources]
            fingerprint = _identity.of(sorted(set(identities)), coder, terms.fingerprint)
        except (_identity.Underivable, OutOfSpaceError) as error:
            _warn_of_own_cache(terms.name, str(error), stacklevel=6)
            return terms._replace(name=None)
        for source, identity in zip(self._sources, identities, strict=True):
            source.label = identity[:16]
            source.minds_servers = minds_servers
        self._sources.sort(key=lambda source: source.label)
        return terms._replace(fingerprint=f"dataset:{fingerprint}")

    def _lay_out(self) -> int:
        """Give each source a range of keys, and return how many there are."""
        starts: dict[str, int] = {}
        count = 0
        for source in self._sources:
            if source.label not in starts:
                starts[source.label] = count
                count += source.length
            source.start = starts[source.label]
        return count

    @property
    def samples(self) -> Samples:
        """The cache that the job uses now. Any of its workers may have moved it to another."""
        if self._samples.detour != self._notes.detour:
            self._samples.take_detour(self._notes.detour, bool(self._notes.count("remote")))
        return self._samples

    def hurry(self, is_certain: bool) -> None:
        """Have the next read look harder for changes, since the user has or may have made some."""
        for source in self._sources:
            source.watch.is_due |= is_certain
            source.watch.hurry()

    def read(self, source: SourceDataset, indices: Sequence[Index], as_batch: bool) -> list[Any]:
        """Copies of the samples. With `as_batch`, the dataset's `__getitems__` reads the misses."""
        try:
            return self._read(source, indices, as_batch)
        except RemoteRead as server:
            source.minds_servers = False
            if not self._notes.count("remote"):
                _warn_of_own_cache(self._samples.name, f"it reads from {server}", stacklevel=5)
            self._notes.add("remote", 1)
            self._notes.detour = self._own_detour
        return self._read(source, indices, as_batch)

    def _read(self, source: SourceDataset, indices: Sequence[Index], as_batch: bool) -> list[Any]:
        source.watch.poll(indices)
        if source.watch.salt is None:
            first = self._samples.copy(source.read_once(indices[:1], as_batch)[0][0])
            source.require_again(indices[:1], as_batch, [first], self._samples.copy)
            source.watch.settle()
        for _ in range(_MOST_DETOURS):
            samples = self._read_unless_untrue(source, indices, as_batch)
            if samples is not None:
                return samples
        return [self._samples.copy(sample) for sample, _ in source.read_once(indices, as_batch)]

    def _read_unless_untrue(
        self, source: SourceDataset, indices: Sequence[Index], as_batch: bool
    ) -> list[Any] | None:
        """Returns None if the cache disagreed with the source, and we have left it."""
        cache = self.samples
        topic = ("compared", source.label, source.watch.round, cache.detour)
        wanted = (
            0 if self._checked.get(source.label) == topic else self._still_wanted(source, topic)
        )
        if wanted and not self._notes.count((topic, "spread")):
            spread = self._spread_hits(source, wanted - 1, as_batch)
            if not self._agrees(source, spread, as_batch, is_spread=True):
                return None
            self._notes.add((topic, "spread"), 1)
            self._notes.add(topic, len(spread))
            wanted -= len(spread)

        samples, missed = self._read_rows(source, indices, as_batch)
        if wanted:
            hits = [hit for hit in zip(indices, samples, strict=True) if hit[0] not in missed]
            if not self._agrees(source, hits[:wanted], as_batch, is_spread=False):
                return None
            self._notes.add(topic, len(hits[:wanted]))
        return samples

    def bundles_of(self, source: SourceDataset) -> Bundles | None:
        """None if its samples are all stored one by one."""
        cache = self.samples.usable()
        if cache is None or source.watch.salt != "" or not bundles.suits(source.dataset):
            return None
        found = self._bundles.get(source.start)
        if found is None or found.cache is not cache:
            found = Bundles(cache, source.start, source.length)
            self._bundles[source.start] = found
        return found

    def all_bundles(self) -> dict[int, Bundles]:
        """By the key of their source's first sample."""
        found = {source.start: self.bundles_of(source) for source in self._sources}
        return {start: each for start, each in found.items() if each is not None}

    def _read_rows(
        self, source: SourceDataset, indices: Sequence[Any], as_batch: bool
    ) -> tuple[list[Any], Collection[Index]]:
        """The samples, from bundles where they may be in some, and the indices that missed."""
        table = self.bundles_of(source) if as_batch or not source.has_two_forms else None
        is_tabular = table is not None and set(map(type, indices)) == {int}
        if table is None or not is_tabular or min(indices) < 0 or max(indices) >= source.length:
            return self._read_singly(source, indices, as_batch, {})
        samples = table.get(indices)
        positions = [position for position, row in enumerate(samples) if row is None]
        missing = [indices[position] for position in positions]
        if not missing:
            return samples, ()
        found: dict[Index, tuple[Any, Stamps]] = {}
        is_worth_it = as_batch and table.takes_rows and len(missing) >= bundles.FEWEST_ROWS
        if is_worth_it and not table.cache.has(_keys(source, missing[:1], as_batch)[0]):
            read = source.read(missing, as_batch, self._samples.copy)
            found = dict(zip(missing, read, strict=True))
            rows = [row for row, stamps in read if not stamps]  # all new, so they need no copy
            table.takes_rows = len(rows) == len(read)
            put = functools.partial(table.put, missing, rows, source.is_only_a_table)
            if table.takes_rows and self._samples.attempt(put):
                for position, row in zip(positions, rows, strict=True):
                    samples[position] = row
                return samples, found
        rows, missed = self._read_singly(source, missing, as_batch, found)
        for position, row in zip(positions, rows, strict=True):
            samples[position] = row
        return samples, missed

    def _read_singly(
        self,
        source: SourceDataset,
        indices: Sequence[Index],
        as_batch: bool,
        missed: dict[Index, tuple[Any, Stamps]],
    ) -> tuple[list[Any], Collection[Index]]:
        """As `_read_rows`, with a key for each sample. `missed` has those that are read already."""
        cache = self._samples
        keys = _keys(source, indices, as_batch)

        def build(missing: list[CacheKey]) -> list[Any]:
            index_of = dict(zip(keys, indices, strict=True))
            unread = [index_of[key] for key in missing if index_of[key] not in missed]
            if unread:
                missed.update(zip(unread, source.read(unread, as_batch, cache.copy), strict=True))
            return [stored.wrap(*missed[index_of[key]]) for key in missing]

        try:
            values = cache.get_or_create_many(keys, build, _StampChecker())
        except InvalidRequestError:
            for sample, _ in missed.values():
                cache.copy(sample)  # to name the part at fault by its place in the bare sample
            raise
        return [stored.unwrap(value) for value in values], missed

    def _still_wanted(self, source: SourceDataset, topic: object) -> int:
        """How many more of this source's hits the job is to compare."""
        share = min(source.length // 8, _MOST_COMPARED // len(self._sources))
        wanted = max(max(share, 3) - self._notes.count(topic), 0)
        if not wanted:
            self._checked[source.label] = topic
        return wanted

    def _spread_hits(
        self, source: SourceDataset, count: int, as_batch: bool
    ) -> list[tuple[Index, Any]]:
        """Cached samples from all over the source. Every job picks the same ones."""
        hits: list[tuple[Index, Any]] = []
        table = self.bundles_of(source) if as_batch or not source.has_two_forms else None
        for index in dict.fromkeys(_spread(source.length)):
            if len(hits) == count:
                break
            row = table.get([index])[0] if table else None
            if row is not None:
                hits.append((index, row))
                continue
            for value in self._samples.peek(_keys(source, [index], as_batch)[0]):
                if _StampChecker()(value):
                    hits.append((index, stored.unwrap(value)))
        return hits

    def _agrees(
        self, source: SourceDataset, hits: list[tuple[Index, Any]], as_batch: bool, is_spread: bool
    ) -> bool:
        """Compare hits with the source. If one differs, the job leaves this cache."""
        if not hits:
            return True
        cache = self._samples
        found = source.read_once([index for index, _ in hits], as_batch)
        for (index, cached), (sample, _) in zip(hits, found, strict=True):
            real = cache.copy(sample)
            if not are_same(cached, real):
                source.require_again([index], as_batch, [real], cache.copy)
                self._leave(index, real, is_spread)
                return False
        return True

    def _leave(self, index: Index, real: Any, is_spread: bool) -> None:
        """Go to a cache that is named after the true sample.

        The one that we leave may be true for another job, which may go on filling it. The next job
        like this one finds the same difference in the spread, and so follows us.
        """
        cache = self._samples
        if not is_spread or cache.is_unnamed:  # the next job may well miss this difference
            cache.clear()
        if cache.is_unnamed:
            return
        try:
            digest = _identity.of(real)
        except (_identity.Underivable, OutOfSpaceError):
            digest = secrets.token_hex()
        self._notes.detour = number_of((cache.detour, index, digest))


def _warn_of_own_cache(name: str | None, cause: str, stacklevel: int) -> None:
    warnings.warn(
        f"the cache {name!r} serves only this job, since shmtensor cannot tell whether another "
        f"job's dataset is the same: {cause}. Pass a fingerprint= to share it.",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


class _StampChecker:
    """Whether a stored sample's files are unchanged. One call's samples often share their files."""

    def __init__(self) -> None:
        self._verdicts: dict[bytes, bool] = {}

    def __call__(self, value: Any) -> bool:
        all_stamps: Stamps = stored.stamps_of(value)
        for stamps in all_stamps:
            if stamps not in self._verdicts:
                self._verdicts[stamps] = _identity.are_unchanged(stamps)
            if not self._verdicts[stamps]:
                return False
        return True


def _keys(source: SourceDataset, indices: Sequence[Index], as_batch: bool) -> list[CacheKey]:
    salt = source.watch.salt or ""
    if as_batch and source.has_two_forms:
        salt += " in a batch"
    return [_key(source, index, salt) for index in indices]


def _key(source: SourceDataset, index: Index, salt: str) -> CacheKey:
    """A negative index has a key of its own, since only the dataset knows what it means."""
    if not salt:
        if type(index) is int and 0 <= index < source.length:
            return source.start + index
        if type(index) is str and source.start == 0 and source.length:
            return index
    return f"{source.start} {source.length or source.label} {salt} {index!a}".encode()


def _spread(length: int) -> Iterator[int]:
    if length:
        yield length - 1
        for step in range(_MOST_SOUGHT):
            yield int(step * _GOLDEN % 1 * length)
