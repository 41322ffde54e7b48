"""A dataset whose samples are read once for the whole machine."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from shmtensor._items.cache.open_cache import CacheKey, CacheTerms
from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.dataset import stored, views
from shmtensor._items.dataset.reader import SampleReader
from shmtensor.client import Client, connect
from shmtensor.data._shared_cache import SharedCache
from shmtensor.errors import InvalidRequestError

_OWN = frozenset(["dataset", "transform", "_terms", "_coder", "_client", "_derives", "_reader"])


class _SampleCache(SharedCache):
    """It shows bare samples, each by its own key, however they are stored."""

    reader: SampleReader

    def __len__(self) -> int:
        tables = self.reader.all_bundles().values()
        return super().__len__() + sum(table.count_rows() - table.count for table in tables)

    def _bundled(self, key: CacheKey) -> list[Any]:
        """A list of the key's row, or an empty one."""
        for start, table in self.reader.all_bundles().items():
            if isinstance(key, int) and table.holds(key - start):
                return table.get([key - start])
        return []

    def __contains__(self, key: CacheKey) -> bool:
        return super().__contains__(key) or bool(self._bundled(key))

    def __getitem__(self, key: CacheKey) -> Any:
        rows = self._bundled(key)
        return rows[0] if rows else stored.unwrap(super().__getitem__(key))

    def get(self, key: CacheKey, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __delitem__(self, key: CacheKey) -> None:
        if self._bundled(key):
            raise InvalidRequestError("this row is stored with its batch; use clear()")
        super().__delitem__(key)


class CachedDataset:
    """A map-style dataset that keeps the samples of `dataset` in a cache called `name`.

    It gives what `dataset` would give, or refuses. The cache is found by the dataset's state, code
    and files, or by `fingerprint` if there is one. Random augmentation belongs in `transform`,
    which gets a copy of the whole sample on every read. If the daemon or the memory is gone, this
    warns once and reads `dataset`.

    While no process holds the cache, it gives way to other entries if it is `evictable`, and is
    deleted after `idle_ttl` seconds. Any attribute but `dataset`, `transform`, `cache` and `clear`
    is the dataset's, to get, to set or to call.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        *,
        max_bytes: int | str,
        fingerprint: object = None,
        transform: Callable[[Any], Any] | None = None,
        codec: Codec | None = None,
        idle_ttl: float | None = None,
        evictable: bool = True,
        client: Client | None = None,
    ) -> None:
        self.transform = transform
        self._terms = CacheTerms.of(name, max_bytes, "keep", fingerprint, idle_ttl, evictable)
        self._coder = Coder.of(codec)
        self._client = client
        self._derives = fingerprint is None
        self._wrap(dataset)

    def _wrap(self, dataset: Any) -> None:
        is_stream = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
        if is_stream or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise InvalidRequestError(
                f"a {type(dataset).__name__} has no samples by index; use a map-style dataset, or "
                "call SharedCache.get_or_create() with keys of your own"
            )
        client = self._client
        self._reader = SampleReader(
            dataset,
            self._terms,
            self._coder,
            lambda: (client or connect()).connection,
            self._derives,
        )
        self._derives = True  # a fingerprint stands only for the dataset that it came with
        self.dataset: Any
        vars(self)["dataset"] = dataset

    @property
    def cache(self) -> SharedCache | None:
        """None if the daemon could not be reached."""
        opened = self._reader.samples.cache
        if opened is None:
            return None
        cache = _SampleCache._over(opened)
        cache.reader = self._reader
        return cache

    def clear(self) -> None:
        """Drop the cached samples, for every process that shares them."""
        self._reader.samples.clear()

    # Samples

    def __len__(self) -> int:
        self._reader.hurry(is_certain=False)  # a sampler asks as each epoch begins
        return len(self.dataset)

    def __add__(self, other: Any) -> Any:
        from torch.utils.data import ConcatDataset

        return ConcatDataset([cast(Any, self), other])

    def __getitem__(self, index: Any) -> Any:
        return self._read([index], as_batch=False)[0]

    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        """torch's loaders ask for each batch with this."""
        return self._read(list(indices), as_batch=True)

    def _read(self, indices: Sequence[Any], as_batch: bool) -> list[Any]:
        reader = self._reader
        transform = self.transform
        source = reader.sources.get(id(self.dataset))
        if source is not None and set(map(type, indices)) == {int}:
            read = reader.read(source, indices, as_batch)
            return read if transform is None else [transform(sample) for sample in read]
        samples: list[Any] = [None] * len(indices)
        wanted: dict[int, dict[int, views.Index]] = {}  # by the source's id, and the position
        for position, index in enumerate(indices):
            found = views.locate(self.dataset, index, reader.sources)
            if found is None or (type(index) is str and self._is_column(index)):
                samples[position] = self._read_uncached(index)
            else:
                wanted.setdefault(id(found[0]), {})[position] = found[1]
        if not wanted.keys() <= reader.sources.keys():  # a view was pointed at another dataset
            self._wrap(self.dataset)
            return self._read(indices, as_batch)
        for source_id, group in wanted.items():
            read = reader.read(reader.sources[source_id], list(group.values()), as_batch)
            for position, sample in zip(group, read, strict=True):
                samples[position] = sample
        if transform is not None:
            for position in sorted(position for group in wanted.values() for position in group):
                samples[position] = transform(samples[position])
        return samples

    def _is_column(self, name: str) -> bool:
        """A Hugging Face dataset takes a column's name as an index."""
        return name in (getattr(self.dataset, "column_names", None) or ())

    def _read_uncached(self, index: Any) -> Any:
        """For a slice, a list of indices and the like, which would seldom be asked for again."""
        result = self.dataset[index]
        if self._is_dataset(result):
            return self._adopt(result)
        if self.transform is None:
            return result
        if isinstance(index, str):
            raise InvalidRequestError(
                f"{index!r} is a column, and the transform is for samples; read it from "
                f".dataset[{index!r}]"
            )
        is_many = isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0
        if is_many and type(result) in (list, range):
            return [self.transform(self._reader.samples.copy(sample)) for sample in result]
        return self.transform(self._reader.samples.copy(result))

    # The dataset's own attributes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OWN:
            raise AttributeError(f"'CachedDataset' object has no attribute {name!r}")
        value = getattr(self.dataset, name)
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            return functools.update_wrapper(functools.partial(self._call, value), value)
        if isinstance(value, list | dict | set) or hasattr(value, "shape"):
            self._reader.hurry(is_certain=False)  # the caller may be about to change it in place
        return value

    def _is_own(self, name: str) -> bool:
        if name in _OWN or "dataset" not in vars(self) or name in vars(self):
            return True
        may_be_ours = type(self) is not CachedDataset or name.startswith("_")
        return (may_be_ours and not hasattr(self.dataset, name)) or hasattr(type(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "dataset" and "dataset" in vars(self):
            self._wrap(value)
        elif self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self.dataset, name, value)
            self._reader.hurry(is_certain=True)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self.dataset, name)
            self._reader.hurry(is_certain=True)

    def _call(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        try:
            result = method(*arguments, **options)
        finally:
            self._reader.hurry(is_certain=True)
        if self._is_dataset(result):
            return self._adopt(result)
        if isinstance(result, dict) and any(map(self._is_dataset, result.values())):
            splits = copy.copy(result)
            splits.update({key: self._adopt(split) for key, split in result.items()})
            return splits
        if isinstance(result, list | tuple) and any(map(self._is_dataset, result)):
            return getattr(type(result), "_make", type(result))(map(self._adopt, result))
        return result

    def _is_dataset(self, value: object) -> bool:
        """A list or an array can stand for a dataset, but is more often a sample or a column."""
        kind = type(value)
        if kind.__module__.partition(".")[0] in ("builtins", "numpy", "pandas"):
            return False
        if any(base.__name__ in ("Dataset", "IterableDataset") for base in kind.__mro__):
            return True
        if hasattr(kind, "shape") or hasattr(kind, "keys") or isinstance(value, tuple):
            return False
        is_library = kind.__module__.partition(".")[0] in ("datasets", "pyarrow", "collections")
        return not is_library and hasattr(kind, "__getitem__") and hasattr(kind, "__len__")

    def _adopt(self, dataset: Any) -> Any:
        """A dataset that ours has made gets the same transform, and a cache on the same terms."""
        if dataset is self.dataset:
            return self
        if not self._is_dataset(dataset):
            return dataset
        adopted = object.__new__(type(self))
        vars(adopted).update(vars(self))
        adopted._wrap(dataset)
        return adopted
