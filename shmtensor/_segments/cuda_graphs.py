"""Living beside CUDA graphs, which torch gives us no hook for.

While any thread captures a graph, waiting for the GPU would ruin the capture, so memory cannot be
closed. And a graph goes on reading the addresses that it captured, so those weights must not move.
Nothing shows which other tensors it reads, so it keeps all memory that was open during its capture.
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
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shmtensor._os.finalizer import Finalized
from shmtensor._os.unpatched import RLock, get_ident, sleep
from shmtensor._os.weak_registry import WeakRegistry

_CAPTURE_SECONDS = 10  # no longer, as the thread that captures may be waiting for ours


class _Capture(NamedTuple):
    """What a graph may read, and therefore keeps."""

    weights: dict[int, Tensor]  # of the modules that ran in it, by address
    memories: set["ClosedWhenSafe"]


_lock = RLock()  # no capture begins while we open or close memory
_open: WeakRegistry["ClosedWhenSafe"] = WeakRegistry()
_capturing: dict[int, _Capture] = {}  # by the id of the thread
_captured: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()  # by the graph
_unseen: weakref.WeakSet[Any] = weakref.WeakSet()  # the graphs that are older than `watch`


class Closing(NamedTuple):
    """How to close some memory. Only the process `pid`, which opened it, may do so."""

    pid: int
    wait: Callable[[], object]  # for the GPU's work that may still use the memory
    close: Callable[[], object]  # a second call must do nothing


# torch aborts the process if closing a handle fails, as it does after a fork or a CUDA error. So
# what cannot be closed stays here, and the extra reference keeps Python from freeing it at exit.
_unclosed: deque[Closing] = deque()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unclosed))


class ClosedWhenSafe(Finalized):
    """Its memory is closed when it dies, or as soon after that as CUDA allows."""

    def keep_for_graphs(self) -> None:
        """Have the captures that are under way, and all later ones, keep this object."""
        _open.add(self)
        for capture in [*_capturing.values()]:
            capture.memories.add(self)

    def close_with(self, closing: Closing) -> None:
        # An interrupt may cut the second step short. The memory is then closed with the next.
        self.finalize_with([partial(_unclosed.append, closing), _close_all])


def _close_all(is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    """Close what is waiting, oldest first, for as long as that is safe.

    `is_exiting` is an argument since the module's own names may be gone as Python exits.
    """
    if is_exiting() or any(each.pid != os.getpid() for each in _unclosed.copy()):
        return
    with _lock:
        while _unclosed and not _capturing:
            closing = _unclosed[0]
            try:
                closing.wait()
            except RuntimeError:  # after a CUDA error, or in a capture that is not torch's
                return
            closing.close()
            with contextlib.suppress(ValueError):  # a finalizer has run this function meanwhile
                _unclosed.remove(closing)


@contextlib.contextmanager
def between_captures() -> Iterator[None]:
    """For calls that CUDA may refuse, or hold against the graph, while another thread captures."""
    deadline = time.monotonic() + _CAPTURE_SECONDS
    while True:
        with _lock:
            if _capturing.keys() <= {get_ident()} or time.monotonic() > deadline:
                yield
                return
        sleep(0.005)


def is_captured(weight: Tensor) -> bool:
    """Whether a graph that still exists may read this weight."""
    address = address_of(weight)
    if any(address in capture.weights for capture in [*_captured.values()]):
        return True
    # A graph that we did not see can read only memory that is older than ours: this process's own.
    return bool(_unseen) and any(
        0 <= address - block["address"] < block["total_size"]
        for block in torch.cuda.memory_snapshot()
    )


def any_exists(may_be_capturing: Callable[[], object]) -> bool:
    """Whether any graph has captured work. The argument tells whether another thread may be at it.

    A graph that is older than `watch` may still be empty: programs often make it before a warm-up.
    """
    watch()
    for graph in [*_unseen]:
        with contextlib.suppress(RuntimeError):  # no capture has ended
            graph.pool()
            return True
    if _captured or not _unseen:
        return bool(_captured)
    return torch.cuda.is_current_stream_capturing() or bool(may_be_capturing())


def address_of(weight: Tensor) -> int:
    """For a subclass, that of its first inner tensor."""
    while hasattr(weight, "__tensor_flatten__"):
        weight = getattr(weight, weight.__tensor_flatten__()[0][0])
    return weight.data_ptr()


def _note_weights(module: nn.Module) -> None:
    """If this thread is capturing a graph, note that the graph reads this module's weights."""
    capture = _capturing.get(get_ident())
    if capture:
        for each in (*module.parameters(), *module.buffers()):
            if each.is_cuda and each.numel() and each.layout is torch.strided:
                capture.weights[address_of(each)] = each.detach()


def _noting(call: Callable[..., Any]) -> Any:
    """Wrap `Module.__call__`. A global hook would make compiled code recompile, in the capture."""
    note: Any = _note_weights

    def noting_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        note(module)
        return call(module, *args, **kwargs)

    if "torch._dynamo" not in sys.modules:
        return noting_call
    note = torch.compiler.disable(note)
    return torch.compiler.disable(noting_call, recursive=False)


@functools.cache
def watch() -> None:
    """From now on, notice each capture. Only a process that has our memory on a GPU calls this."""
    kind: Any = torch.cuda.CUDAGraph
    _unseen.update(each for each in gc.get_objects() if kind in type(each).__mro__)
    begin = kind.capture_begin
    end = kind.capture_end
    reset = kind.reset

    module: Any = nn.Module
    plain_call = module.__call__

    def finish(graph: Any) -> None:
        with _lock:
            for thread, capture in [*_capturing.items()]:  # it may have begun on another
                if capture is _captured.get(graph):
                    del _capturing[thread]
                    if not _capturing:
                        module.__call__ = plain_call
        _close_all()

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal plain_call
        with _lock:
            begin(graph, *args, **kwargs)
            if not _capturing:
                plain_call = module.__call__
                module.__call__ = _noting(plain_call)
            capture = _captured.setdefault(graph, _Capture({}, set()))
            _capturing[get_ident()] = capture
            capture.memories.update(_open)
            _unseen.discard(graph)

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

    kind.capture_begin = capture_begin
    kind.capture_end = capture_end
    kind.reset = reset_and_forget
