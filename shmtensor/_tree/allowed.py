"""The classes that this process may rebuild from a manifest.

A manifest names a class, but a reader never imports it. The name is only looked up among the
classes that the program has allowed, and those that it has put in torch's safe globals.
"""

import dataclasses
import enum
import functools
import sys

from shmtensor.errors import InvalidRequestError

_by_name: dict[str, type] = {}


def allow(*classes: type) -> None:
    """Let this process publish and rebuild these classes. If one is refused, none is allowed."""
    for each in classes:
        if not (_can_rebuild(each) or (isinstance(each, type) and is_named_tuple(each))):
            raise InvalidRequestError(
                "allow_types takes named tuples, enums, dataclasses and tensor subclasses that "
                f"have __tensor_flatten__, and {each!r:.120} is none of those classes"
            )
    _by_name.update({name_of(each): each for each in classes})


def name_of(kind: type) -> str:
    # The script that was `__main__` in a parent is `__mp_main__` in a child that it spawns.
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}.{kind.__qualname__}"


def find(name: str) -> type | None:
    """The allowed class of this name, if there is one."""
    serialization = sys.modules.get("torch.serialization")
    if name in _by_name or serialization is None:
        return _by_name.get(name)
    return _classes_among(*serialization.get_safe_globals()).get(name)


def require(name: str) -> type:
    kind = find(name)
    if kind is None:
        cure = "import it, and pass it to shmtensor.allow_types()"
        if name.startswith("torchao."):
            module = name.rpartition(".")[0]
            cure = f"import {module!r:.200}, which allows it (in shmtensor-ctl, --import)"
        raise InvalidRequestError(f"this process does not allow the class {name!r:.200}; {cure}")
    return kind


def checked_name(value: object) -> str:
    """The name to publish a value's class under. A publisher must allow the class too."""
    name = name_of(type(value))
    require(name)
    return name


def is_named_tuple(kind: type) -> bool:
    """Also true of those written in C, such as what `torch.max` returns."""
    return issubclass(kind, tuple) and hasattr(kind, "__match_args__")


def _can_rebuild(kind: object) -> bool:
    return isinstance(kind, type) and (
        hasattr(kind, "__tensor_unflatten__")
        or issubclass(kind, enum.Enum)
        or dataclasses.is_dataclass(kind)
    )


@functools.lru_cache(1)
def _classes_among(*safe_globals: object) -> dict[str, type]:
    """torch's list also holds functions, and pairs of a class and another name for it."""
    items = [each[0] if isinstance(each, tuple) else each for each in safe_globals]
    return {name_of(each): each for each in items if isinstance(each, type) and _can_rebuild(each)}
