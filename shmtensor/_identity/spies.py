"""Stand-ins for the calls that look at files or the environment, but raise no audit event.

They are in place only while a `Reads` is active, so the rest of a program pays nothing for them.
"""

import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
_IMMUTABLE = 1 << 8  # the flag of a class whose attributes cannot be set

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


class _Post(NamedTuple):
    """Where a spy goes, and what it replaces."""

    owner: Any
    name: str
    spy: Spy
    original: object


class Spies:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._posts: list[_Post] = []
        self._module_count = 0  # when the posts were found, which is too slow to do for each sample

    def place(self, *, after_import: bool = False) -> None:
        """Put a spy on each call, of the libraries imported so far, that has none yet."""
        if after_import or self._module_count != len(sys.modules) or not self._fill_posts():
            self._module_count = len(sys.modules)
            self._posts = list(self._find_posts())
            self._fill_posts()

    def _fill_posts(self) -> bool:
        """False if a call has been replaced since the posts were found."""
        for owner, name, spy, original in self._posts:
            found = owner.__dict__.get(name, _INHERITED)
            if found is original:
                setattr(owner, name, spy)
            elif found is not spy:
                return False
        return True

    def _find_posts(self) -> Iterator[_Post]:
        known = {id(post.spy): post for post in self._posts}
        for kind, table in ((Spy, _FUNCTIONS), (_MethodSpy, _METHODS)):
            for module_name, calls in table.items():
                module = sys.modules.get(module_name)
                for call, event in calls.items():
                    class_name, _, name = call.rpartition(".")
                    owner = getattr(module, class_name, None) if class_name else module
                    real = getattr(owner, name, None)
                    if id(real) in known:
                        yield known[id(real)]
                    elif real is not None and _can_change(owner):
                        original = vars(owner).get(name, _INHERITED)
                        yield _Post(owner, name, kind(real, event, self._report), original)

    def remove(self) -> None:
        for owner, name, spy, original in self._posts:
            if owner.__dict__.get(name) is not spy:
                continue  # someone else has replaced it since
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _can_change(owner: object) -> bool:
    if isinstance(owner, type):
        return not owner.__flags__ & _IMMUTABLE
    return isinstance(owner, types.ModuleType)


def import_early(name: str) -> bool:
    """Carry out an import that is about to begin, if it brings calls that need a spy.

    No event marks the end of an import, and the very next line may load a file.
    """
    wanted = [each for each in _MODULES if f"{name}.".startswith(f"{each}.")]
    missing = [each for each in wanted if each not in sys.modules]
    for each in missing:
        importlib.import_module(each)
    return bool(missing)
