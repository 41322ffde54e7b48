"""Reading a shared list, and its three kinds of pickle.

- multiprocessing pickles in order to send, so its pickle holds the list until it has arrived.
- A plain pickle may be made only for a hash, and never be loaded. It holds nothing, and instead the
  list lingers for a moment after its sender drops it.
- `torch.save` makes a file that must outlast the list, so it gets the records themselves.
"""

import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar, overload

from shmtensor._entries.lease import Lease
from shmtensor._frameworks.trees import Viewing
from shmtensor._items import records
from shmtensor._items.codecs import Codec
from shmtensor._items.shared_list import packing
from shmtensor._os import unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session.holds import Grant, Hold
from shmtensor._session.pickles import LINGER
from shmtensor._wire.entry import Entry
from shmtensor.errors import NotFoundError

T = TypeVar("T")

_AS_ARRAYS = Viewing(framework="numpy")


class PackedList(Sequence[T]):
    """All of a `SharedList` but its constructors. As a base class, it adds no call to a read."""

    _lingers = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)  # which goes by the exact class

    def _attach(self, grant: Grant, codec: Codec | None) -> None:
        self.__setstate__((Lease(grant, _AS_ARRAYS), codec and codec.loads))

    def __getstate__(self) -> tuple[Lease, Any]:
        return self._lease, self._loads

    def __setstate__(self, state: tuple[Lease, Any]) -> None:
        self._lease, self._loads = state
        self._data, self._bounds = packing.data_and_bounds(self._lease)
        self._bytes = self._data.data

    def __reduce__(self) -> tuple[Any, ...]:
        if _is_in_torch_save():
            return list, ([*self],)
        if not self._lingers:
            self._lingers = True
            weakref.finalize(self, start_thread, _linger, (self._lease,)).atexit = False
        return _unpickle, (type(self), *self._lease._reduce(Hold.ticket), self._loads)

    @property
    def entry(self) -> Entry:
        """The entry that holds the records."""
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
            start = self._bounds[at]
            stop = self._bounds[at + 1]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} records") from None
        return records.decode(self._bytes[start:stop], self._data, self._loads)

    def __iter__(self) -> Iterator[T]:
        # The inherited method would mistake an IndexError from a codec for the end of the list.
        return (self[index] for index in range(len(self)))


def _is_in_torch_save() -> bool:
    """Only the stack can tell `torch.save` from a plain pickle.

    `__reduce__` is not told who is pickling. torch's pickler has no table of reducers that we could
    join, sets no flag while it runs, and takes over only its own storages. Nor does the protocol
    tell: torch's default is 2, but with `pickle_protocol=4` a checkpoint would silently get a
    handle in place of its records. And replacing `torch.save` would miss code that has imported it
    by name.
    """
    return any(
        frame.f_code.co_name == "save" and frame.f_globals["__name__"] == "torch.serialization"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _linger(lease: Lease) -> None:
    """Hold a list that was pickled and then dropped, since its pickle may be on its way."""
    unpatched.sleep(LINGER)


def _unpickle(
    kind: Any, claim: Callable[..., Lease], arguments: tuple[Any, ...], loads: Any
) -> Any:
    """Load a plain pickle. We claim its lease ourselves, to explain if the list is gone."""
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


def _send(shared: PackedList[Any]) -> tuple[Any, ...]:
    """For multiprocessing. This pickle holds the list until it is loaded."""
    return _unpickle, (type(shared), *shared._lease._reduce(Hold.transfer), shared._loads)
