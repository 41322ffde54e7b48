"""The driver's calls for virtual memory, made through NVIDIA's cuda-bindings.

An *allocation* is memory on a GPU that has no address. It is known by a handle within a process,
and by an fd between processes, and is freed when the last handle, fd and mapping of it are gone.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import filterfalse, starmap
from operator import itemgetter
from typing import Any

import torch

from shmtensor._os.finalizer import Step
from shmtensor._os.handles import Handle
from shmtensor.errors import DeviceError

try:
    from cuda.bindings import driver
except ImportError as error:
    _major = (torch.version.cuda or "13").partition(".")[0]
    raise DeviceError(
        f"read-only memory on a GPU needs NVIDIA's cuda-bindings ({error}); run "
        f'"pip install \'cuda-bindings=={_major}.*\'", or publish with strategy="cuda_ipc"'
    ) from None

_AS_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


class DriverError(RuntimeError):
    """Its message has the same words as torch's would, such as "out of memory"."""

    def __init__(self, call: Callable[..., Any], status: Any) -> None:
        words = status.name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        super().__init__(f"{call.__name__}: {words}")
        self.is_out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def _call(call: Callable[..., Any], *arguments: Any) -> Any:
    """Each call returns its status, and then its result if it has one."""
    answer = call(*arguments)
    if answer[0]:
        raise DriverError(call, answer[0])
    return answer[-1]


def _acquire(answers: list[Any], call: Callable[..., Any], *arguments: Any) -> Any:
    """As `_call`, but the answer is put in `answers` before any interrupt can be raised."""
    answers.extend(starmap(call, [arguments]))
    if answers[-1][0]:
        raise DriverError(call, answers[-1][0])
    return answers[-1][-1]


def _for_each(answers: list[Any], call: Callable[..., Any], *more: Any) -> Step:
    """A step that runs no Python, and passes the result of each call that succeeded to `call`."""
    results = map(itemgetter(-1), filterfalse(itemgetter(0), answers))
    return partial(deque, map(call, results, *([each] for each in more)), 0)


@functools.cache
def _device(index: int) -> Any:
    _call(driver.cuInit, 0)
    return _call(driver.cuDeviceGet, index)


@functools.cache
def _context(index: int) -> Any:
    """The one that torch uses. Like torch, we keep it until the process exits."""
    return _call(driver.cuDevicePrimaryCtxRetain, _device(index))


@contextlib.contextmanager
def _on(index: int) -> Iterator[None]:
    """A new thread has no current context, and any other may have that of another GPU."""
    context = _context(index)
    previous = _call(driver.cuCtxGetCurrent)
    try:
        _call(driver.cuCtxSetCurrent, context)
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


def can_export(index: int) -> bool:
    kinds = driver.CUdevice_attribute
    needed = (
        kinds.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        kinds.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    )
    return all(_call(driver.cuDeviceGetAttribute, each, _device(index)) for each in needed)


def _properties(index: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _AS_FD
    properties.location.type = _ON_DEVICE
    properties.location.id = index
    return properties


@functools.cache
def _granularity(index: int) -> int:
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    with _on(index):
        return int(_call(driver.cuMemGetAllocationGranularity, _properties(index), least))


class Allocation:
    """One allocation and its mapping. Call `create` or `open`, and then `map` and `allow`.

    Its owner runs the steps in `undo`, which give back whatever has been acquired by then.
    """

    def __init__(self, index: int, nbytes: int) -> None:
        self.index = index
        self.size = nbytes + -nbytes % _granularity(index)
        self._handles: list[Any] = []
        self._addresses: list[Any] = []
        self.undo: list[Step] = [
            partial(driver.cuCtxPushCurrent, _context(index)),
            _for_each(self._addresses, driver.cuMemUnmap, self.size),
            _for_each(self._addresses, driver.cuMemAddressFree, self.size),
            _for_each(self._handles, driver.cuMemRelease),
            driver.cuCtxPopCurrent,
        ]

    def create(self) -> bool:
        """False if the GPU has no room. The memory holds whatever was there before."""
        try:
            with _on(self.index):
                _acquire(self._handles, driver.cuMemCreate, self.size, _properties(self.index), 0)
        except DriverError as error:
            if not error.is_out_of_memory:
                raise
            return False
        return True

    def open(self, fd: int) -> None:
        """The fd may be closed afterwards."""
        with _on(self.index):
            _acquire(self._handles, driver.cuMemImportFromShareableHandle, fd, _AS_FD)

    def export(self) -> Handle:
        answers: list[Any] = []
        file = Handle.__new__(Handle)
        file.finalize_with([_for_each(answers, os.close)])
        with _on(self.index):
            export = driver.cuMemExportToShareableHandle
            file.fd = int(_acquire(answers, export, self._handle, _AS_FD, 0))
        os.set_inheritable(file.fd, False)
        return file

    def map(self) -> int:
        """Returns the address, which no GPU may use before `allow`."""
        with _on(self.index):
            address = _acquire(self._addresses, driver.cuMemAddressReserve, self.size, 0, 0, 0)
            _call(driver.cuMemMap, address, self.size, 0, self._handle, 0)
        return int(address)

    def allow(self, indexes: Iterable[int], *, writes: bool) -> None:
        """Set what these GPUs may do through the mapping."""
        flags = driver.CUmemAccess_flags
        for index in indexes:
            access = driver.CUmemAccessDesc()
            access.location.type = _ON_DEVICE
            access.location.id = index
            access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READ
            if writes:
                access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            with _on(self.index):
                _call(driver.cuMemSetAccess, self._addresses[-1][-1], self.size, [access], 1)

    @property
    def _handle(self) -> Any:
        return self._handles[-1][-1]
