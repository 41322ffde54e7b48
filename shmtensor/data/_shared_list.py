"""A list of records in shared memory.

A Python list in a forked worker is copied page by page, as reading it touches every refcount.
This one is bytes: the records, one after another, and then where each starts and ends.
"""

import operator
import sys
import traceback
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, TypeVar, overload

import numpy as np

from shmtensor._entries.draft import Draft
from shmtensor._entries.lease import Lease
from shmtensor._entries.publish import get_or_build
from shmtensor._entries.terms import Metadata, terms_of
from shmtensor._frameworks.trees import Viewing
from shmtensor._items import records
from shmtensor._items.codecs import Codec as Codec
from shmtensor._items.codecs import Coder
from shmtensor._os import unpatched
from shmtensor._os.memory import bytes_at
from shmtensor._os.threads import start_thread
from shmtensor._session.holds import Hold
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import Strategy
from shmtensor.client import Client, connect
from shmtensor.data._stream import SegmentStream
from shmtensor.errors import InvalidRequestError, NotFoundError

T = TypeVar("T")

FORMAT = 1
_LINGER = 5  # seconds
_AS_ARRAYS = Viewing(framework="numpy")
_KEYS = ("shared_list_format", "data", "bounds")


class SharedList(Sequence[T]):
    """An immutable sequence of records, packed once and decoded on access.

    It pickles as a small handle. Without a `name`, it goes away with its last holder. The options
    from `metadata` on are those of `Client.put`.
    """

    _lingers = False

    def __init__(
        self,
        items: Iterable[T],
        *,
        name: str | None = None,
        client: Client | None = None,
        codec: Codec | None = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> None:
        options = (
            metadata,
            strategy,
            device,
            if_version,
            idle_ttl,
            evictable,
            readers,
            owner,
            keep,
        )
        terms = terms_of(name, *options, may_be_unnamed=True)
        with Draft((client or connect()).connection, terms).begin() as draft:
            _write(draft, items, codec)
        self.__setstate__((Lease(draft.lease(), _AS_ARRAYS), codec and codec.loads))

    @classmethod
    def get_or_create(
        cls,
        name: str,
        build: Callable[[], Iterable[T]],
        *,
        fingerprint: object = None,
        client: Client | None = None,
        codec: Codec | None = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Self:
        """One process packs `build()` while the others wait. Another `fingerprint` rebuilds it."""
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        connection = (client or connect()).connection
        grant = get_or_build(
            connection, terms, lambda draft: _write(draft, build(), codec), fingerprint
        )
        shared = cls.__new__(cls)
        shared.__setstate__((Lease(grant, _AS_ARRAYS), codec and codec.loads))
        return shared

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)

    def __reduce__(self) -> tuple[Any, ...]:
        """A plain pickle may be only for a hash, so it must not keep the list for good."""
        if _is_in_torch_save():
            return list, ([*self],)
        if not self._lingers:
            self._lingers = True
            weakref.finalize(self, start_thread, _linger, (self._lease,)).atexit = False
        return _unpickle, (type(self), *self._lease._reduce(Hold.ticket), self._loads)

    def __getstate__(self) -> tuple[Lease, Any]:
        return self._lease, self._loads

    def __setstate__(self, state: tuple[Lease, Any]) -> None:
        self._lease, self._loads = state
        tree = self._lease.tensors
        found = tree.get(_KEYS[0]) if isinstance(tree, dict) else None
        if found != FORMAT:
            what = "not a SharedList" if found is None else f"of format {found}, and not {FORMAT}"
            raise InvalidRequestError(f"the entry {self.entry.name!r} is {what}")
        self._data: Buffer = tree["data"]
        self._bytes, self._bounds = self._data.data, tree["bounds"].data

    @property
    def entry(self) -> Entry:
        return self._lease.entry

    def __len__(self) -> int:
        return len(self._bounds) // 2

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        at = 2 * operator.index(index)
        try:
            start, stop = self._bounds[at], self._bounds[at + 1]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} records") from None
        return records.decode(self._bytes[start:stop], self._data, self._loads)

    def __iter__(self) -> Iterator[T]:
        # The inherited method would mistake an IndexError from a codec for the end of the list.
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        name = "" if self.entry.name is None else f" {self.entry.name!r}"
        return f"<SharedList{name} of {len(self)} records>"


def _is_in_torch_save() -> bool:
    return any(
        frame.f_code.co_name == "save" and frame.f_globals["__name__"] == "torch.serialization"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _linger(lease: Lease) -> None:
    """Keep a list that was pickled and then dropped, since its pickle may be on its way."""
    unpatched.sleep(_LINGER)


def _unpickle(
    kind: Any, claim: Callable[..., Lease], arguments: tuple[Any, ...], loads: Any
) -> Any:
    try:
        lease = claim(*arguments)
    except NotFoundError:
        raise NotFoundError(
            "this SharedList is gone, and its pickle is only a handle; keep the list until the "
            "pickle is loaded, or give it a name=, or pickle list(it) to store the records"
        ) from None
    shared = kind.__new__(kind)
    shared.__setstate__((lease, loads))
    return shared


def _send(shared: SharedList[Any]) -> tuple[Any, ...]:
    """multiprocessing pickles in order to send, so the list is kept until it has arrived."""
    return object.__new__, (type(shared),), shared.__getstate__()


ForkingPickler.register(SharedList, _send)


def _write(draft: Draft, items: Iterable[Any], codec: Codec | None) -> None:
    draft.require_host("a SharedList")
    stream, bounds = SegmentStream(draft), array("q")

    coder = Coder.of(codec)
    for index, record in enumerate(items):
        encoder = records.Encoder(stream.size, coder)
        packed = encoder.encode(record, f"cannot share items[{index}]")
        for _, nbytes, source, _ in encoder.pieces:
            if isinstance(source, int):
                source = bytes_at(source, nbytes).data
            elif not isinstance(source, memoryview):
                source(buffer := np.empty(nbytes, np.uint8))
                source = buffer.data
            stream.write(source, records.alignment(nbytes))
        start = stream.write(packed)
        bounds.extend((start, start + len(packed)))
    size = stream.write(np.frombuffer(bounds, np.uint8).data, alignment=64)
    stream.seal()

    layouts = [Layout.contiguous("uint8", [size]), Layout.contiguous("int64", [len(bounds)])]
    manifest = Manifest.of_views(("dict", _KEYS, [("value", FORMAT), 0, 1]), layouts)
    if bounds:
        manifest.place(0, manifest.add_storage(0, 0, size), 0)
        manifest.place(1, manifest.add_storage(0, size, layouts[1].extent), 0)
    draft.commit(manifest, stay_leased=True)
