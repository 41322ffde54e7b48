"""Slots for a loader that a library rebuilds from the attributes of ours, as Accelerate does.

Accelerate has no hook for a subclass, so one of the attributes that it copies must carry the slots.
Three reach the workers, and only the last will do:

- A `collate_fn` that returns parcels would break code that calls it within its own `collate_fn`.
- A `worker_init_fn` would turn off Lightning's seeding of workers, which is added only if that
  attribute is None.
- The `multiprocessing_context` starts each worker, and so can wrap whichever `collate_fn` the new
  loader has in the end.
"""

import inspect
import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

from shmtensor._items.loader.sender import Sender, watch_trainer

Collate = Callable[..., Any]


class WorkerContext(BaseContext):
    """As `given`, or as the default context if that is None, but it wraps a worker's `collate_fn`.

    The inherited methods, such as `Lock`, get the real context from `get_context`.
    """

    def __init__(self, given: Any, wrap: Callable[[Collate], Collate]) -> None:
        self._given: Any = given._given if isinstance(given, WorkerContext) else given
        self._wrap = wrap

    @property
    def _real(self) -> Any:
        return self._given or multiprocessing  # which is not stored, as a module has no pickle

    def get_context(self, method: str | None = None) -> Any:
        return self._real.get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._real.get_start_method(allow_none)

    def Queue(self, maxsize: int = 0) -> Any:
        return self._real.Queue(maxsize)  # a context of another library may have its own kind

    def Process(self, *arguments: Any, **options: Any) -> Any:
        """A loader's worker gets its `collate_fn` wrapped, and ends with the trainer."""
        target: Any = options.get("target")
        if getattr(target, "__name__", None) == "_worker_loop":
            call = inspect.signature(target).bind_partial(*options.get("args", ()))
            collate_fn = call.arguments.get("collate_fn")
            # Our own loader's iterator has put a sender there already.
            if collate_fn is not None and not isinstance(collate_fn, Sender):
                call.arguments["collate_fn"] = self._wrap(collate_fn)
                options["args"] = call.args
            options["target"] = partial(_work, target)
        return self._real.Process(*arguments, **options)


def _work(loop: Callable[..., None], *arguments: Any, **options: Any) -> None:
    watch_trainer(os.getpid())  # it may die before it has asked for a batch
    loop(*arguments, **options)
