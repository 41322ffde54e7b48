"""Stand-ins for the calls that look at files or the environment, but raise no audit event.

They are in place only while a `Reads` is active, so the rest of a program pays nothing for them.
"""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

# Each call is reported as an event, with its first argument that is not `self`.
_FUNCTIONS = {
    "os": {
        "stat": "look",
        "lstat": "look",
        "access": "look",
        "readlink": "link",
        "getcwd": "working directory",
    },
    "cv2": {"imread": "load", "imreadmulti": "load"},
    "pyarrow": {"memory_map": "load", "input_stream": "load"},
    "pyarrow.csv": {"read_csv": "load", "open_csv": "load"},
    "pyarrow.feather": {"read_table": "load", "read_feather": "load"},
    "pyarrow.json": {"read_json": "load"},
    "pyarrow.parquet": {"read_table": "load"},
    "tokenizers": {"Tokenizer.from_file": "load"},
    "torch": {"from_file": "load", "UntypedStorage.from_file": "load"},
}
_METHODS = {
    "os": {"_Environ.__getitem__": "variable", "_Environ.__iter__": "variable names"},
    "threading": {"Thread.start": "thread"},
    "h5py": {"File.__init__": "load"},
    "pyarrow.parquet": {"ParquetFile.__init__": "load"},
    "safetensors": {"safe_open.__init__": "load"},
}
_MODULES = list(_FUNCTIONS | _METHODS)
_INHERITED = object()

Report = Callable[[str, object], None]


class Spy:
    """Reports a call, and makes it. It equals the real function, as `os.supports_fd` needs."""

    def __init__(self, real: Any, event: str, report: Report) -> None:
        self.__wrapped__ = real
        self._event = event
        self._report = report

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            self._report(self._event, _first(arguments, options))
        return self.__wrapped__(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__qualname__)


class _MethodSpy(Spy):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, instance: Any, /, *arguments: Any, **options: Any) -> Any:
        subject = instance if self._event == "thread" else _first(arguments, options)
        self._report(self._event, subject)
        if self.__wrapped__ is object.__init__:  # a native class, which `__new__` has set up
            return None
        return self.__wrapped__(instance, *arguments, **options)


def _first(arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
    if arguments:
        return arguments[0]
    names = ("path", "filename", "name", "source", "input_file")
    return next((options[name] for name in names if name in options), None)


class Spies:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._placed: dict[tuple[Any, str], tuple[Spy, object]] = {}
        self._spy_on: Callable[..., Spy] = functools.lru_cache(maxsize=256)(self._new_spy)

    def _new_spy(self, kind: type[Spy], real: Any, event: str) -> Spy:
        return kind(real, event, self._report)

    def place(self) -> None:
        """Put a spy on each call, of the libraries imported so far, that has none yet."""
        for kind, table in ((Spy, _FUNCTIONS), (_MethodSpy, _METHODS)):
            for module_name, calls in table.items():
                module = sys.modules.get(module_name)
                if module is not None:
                    for call, event in calls.items():
                        self._place(kind, module, call, event)

    def _place(self, kind: type[Spy], module: object, call: str, event: str) -> None:
        class_name, _, name = call.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        real = getattr(owner, name, None)
        if owner is None or real is None or (owner, name) in self._placed:
            return
        spy = self._spy_on(kind, real, event)
        original = vars(owner).get(name, _INHERITED)
        try:
            setattr(owner, name, spy)
        except TypeError:  # a class that cannot be changed
            return
        self._placed[owner, name] = (spy, original)

    def remove(self) -> None:
        while self._placed:
            (owner, name), (spy, original) = self._placed.popitem()
            if vars(owner).get(name) is not spy:
                continue  # someone else has replaced it since
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def import_early(name: str) -> bool:
    """Carry out an import that is about to begin, if it brings calls that need a spy.

    No event marks the end of an import, and the very next line may load a file.
    """
    wanted = [each for each in _MODULES if f"{name}.".startswith(f"{each}.")]
    missing = [each for each in wanted if each not in sys.modules]
    for each in missing:
        importlib.import_module(each)
    return bool(missing)
