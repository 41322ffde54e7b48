"""Living beside CUDA graphs, which torch gives us no hook for.

While any thread captures a graph, waiting for the GPU would ruin the capture, so memory cannot be
closed. And a graph goes on reading the addresses that it captured, so those weights must not move.
"""

import contextlib
import ctypes
import functools
import gc
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shmtensor._os.unpatched import RLock, get_ident, sleep

_CAPTURE_SECONDS = 10  # no longer, as the thread that captures may be waiting for ours

_lock = RLock()  # no capture begins while we open or close memory
# For the id of each graph that is being captured: the thread that does it, and our hook.
_capturing: dict[int, tuple[int, RemovableHandle]] = {}
# The weights of the modules that ran in each graph, by address. This also keeps their memory.
_captured: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()
_unseen: weakref.WeakSet[Any] = weakref.WeakSet()  # the graphs that are older than `watch`


class Closing(NamedTuple):
    pid: int
    wait: Callable[[], object]  # for the GPU's work that may still use the memory
    close: Callable[[], object]


# torch aborts the process if closing a handle fails, as it does after a fork or a CUDA error. So
# what cannot be closed stays here, and the extra reference keeps Python from freeing it at exit.
_unclosed: deque[Closing] = deque()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unclosed))


class ClosedWhenSafe:
    """Its `closing` is carried out when it dies, or as soon after that as CUDA allows."""

    closing: Closing | None = None
    # The module's own names may be gone by the time that Python, exiting, frees this object.
    _keep, _is_exiting = _unclosed.append, staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        if self.closing:
            self._keep(self.closing)
            if not self._is_exiting() and self.closing.pid == os.getpid():
                _close_all()


def _close_all() -> None:
    with _lock:
        while _unclosed and not _capturing and _unclosed[0].pid == os.getpid():
            closing = _unclosed.popleft()
            try:
                closing.wait()  # fails after a CUDA error, or in a capture that is not torch's
            except BaseException as error:
                _unclosed.appendleft(closing)
                if isinstance(error, RuntimeError):
                    return
                raise
            closing.close()


@contextlib.contextmanager
def between_captures() -> Iterator[None]:
    """For calls that CUDA may refuse, or hold against the graph, while another thread captures."""
    deadline = time.monotonic() + _CAPTURE_SECONDS
    while True:
        with _lock:
            others = {thread for thread, _ in [*_capturing.values()]} - {get_ident()}
            if not others or time.monotonic() > deadline:
                yield
                return
        sleep(0.005)


def is_captured(weight: Tensor) -> bool:
    """Whether a graph that still exists may read this weight."""
    address = address_of(weight)
    if any(address in weights for weights in [*_captured.values()]):
        return True
    # A graph that we did not see can read only memory that is older than ours: this process's own.
    return bool(_unseen) and any(
        0 <= address - block["address"] < block["total_size"]
        for block in torch.cuda.memory_snapshot()
    )


def address_of(weight: Tensor) -> int:
    """For a subclass, that of its first inner tensor."""
    while hasattr(weight, "__tensor_flatten__"):
        weight = getattr(weight, weight.__tensor_flatten__()[0][0])
    return weight.data_ptr()


def _note_weights(weights: dict[int, Tensor], module: nn.Module, _: object) -> None:
    if torch.cuda.is_current_stream_capturing():  # other threads may be running other models
        for each in (*module.parameters(), *module.buffers()):
            if each.is_cuda and each.numel() and each.layout is torch.strided:
                weights[address_of(each)] = each.detach()


@functools.cache
def watch() -> None:
    """From now on, notice each capture. Only a process that has our memory on a GPU calls this."""
    kind: Any = torch.cuda.CUDAGraph
    _unseen.update(each for each in gc.get_objects() if kind in type(each).__mro__)
    begin, end, reset = kind.capture_begin, kind.capture_end, kind.reset

    def finish(graph: Any) -> None:
        if found := _capturing.pop(id(graph), None):
            found[1].remove()
        _close_all()

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        _unseen.discard(graph)
        note: Any = _note_weights
        if "torch._dynamo" in sys.modules:  # or a compiled module would try to compile the hook
            note = torch.compiler.disable(note)
        note = functools.partial(note, _captured.setdefault(graph, {}))
        with _lock:
            hook = nn.modules.module.register_module_forward_pre_hook(note)
            _capturing[id(graph)] = get_ident(), hook
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            finish(graph)
            raise

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        try:
            end(graph)
        finally:
            finish(graph)

    @functools.wraps(reset)
    def reset_and_forget(graph: Any) -> None:
        reset(graph)
        _captured.pop(graph, None)
        _unseen.discard(graph)

    kind.capture_begin, kind.capture_end, kind.reset = capture_begin, capture_end, reset_and_forget
