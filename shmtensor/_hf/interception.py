"""Catches the libraries' `from_pretrained`, without importing them before the program does."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

_BASE_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


class Load(NamedTuple):
    """One call of `from_pretrained`."""

    library: str
    model_class: Any
    source: Any
    positional: tuple[Any, ...]
    kwargs: dict[str, Any]
    original: Callable[..., Any]

    def run(self, **more: Any) -> Any:
        """As if we were not there."""
        return self.original(self.model_class, self.source, *self.positional, **self.kwargs | more)


Handler = Callable[[Load], Any]

everywhere: list[Handler] = []  # the last one handles every thread's loads
_here: ContextVar[Handler | None] = ContextVar("handler")


@contextlib.contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    """For this thread's loads. With None, they run as usual."""
    token = _here.set(handler)
    try:
        yield
    finally:
        _here.reset(token)


def install() -> None:
    """Wrap the base classes: now if they are imported, and otherwise when they are.

    The wrappers stay for good, and do nothing while there is no handler.
    """
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    for name in _BASE_CLASSES.keys() & sys.modules.keys():
        _wrap(sys.modules[name])


def _wrap(module: ModuleType) -> None:
    """Wrap `from_pretrained` of the module's base class, unless that has been done."""
    base: Any = getattr(module, _BASE_CLASSES[module.__name__], None)
    if base is None or hasattr(base.from_pretrained, "_shmtensor"):
        return
    original = base.from_pretrained.__func__
    library = module.__name__.partition(".")[0]

    @functools.wraps(original)
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *more: Any, **kw: Any
    ) -> Any:
        load = Load(library, cls, pretrained_model_name_or_path, more, kw, original)
        handler = _here.get(next(reversed(everywhere), None))  # this thread's comes first
        if handler is None:
            return load.run()
        with handled_by(None):  # a model that loads another as its part is shared as one
            return handler(load)

    vars(from_pretrained)["_shmtensor"] = True
    base.from_pretrained = classmethod(from_pretrained)


class _ImportWatcher:
    """A finder on `sys.meta_path`, which wraps each base class once its module has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name not in _BASE_CLASSES or name in self._finding:
            return None
        self._finding.add(name)  # so that the search below goes on to the other finders
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in _BASE_CLASSES:  # a zip file has one loader for all
                    _wrap(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


_WATCHER = _ImportWatcher()
