"""What decides a load's weights apart from its arguments and its files."""

import contextlib
import functools
import importlib.metadata
import inspect
import sys

# These read, cast, quantize or merge weights on behalf of transformers and diffusers.
_CONVERTERS = ("accelerate", "safetensors", "torchao", "optimum-quanto", "gguf", "kernels", "peft")
_ATOMS = (type(None), bool, int, float, str)
_NOT_PLAIN = object()


def releases(library: str) -> list[object]:
    """The versions of the library, of torch, and of what they call to convert weights."""
    running = [str(sys.modules[name].__version__) for name in (library, "torch")]
    return [*running, *map(_installed, _CONVERTERS)]


@functools.cache
def _installed(distribution: str) -> str | None:
    """This imports nothing, so it is the same whether or not the process has used the library."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None


def of_class(model_class: type, base: type) -> dict[str, object]:
    """The class's values for the settings that its library's base class declares.

    One is `_keep_in_fp32_modules`. A program may assign to any of them before it loads.
    """
    declared = {name for each in base.__mro__ for name in vars(each) if not name.startswith("__")}
    found = {name: _plain(inspect.getattr_static(model_class, name)) for name in sorted(declared)}
    found.pop("_auto_class", None)  # an Auto class sets it on remote code, as it loads
    return {name: value for name, value in found.items() if value is not _NOT_PLAIN}


def _plain(value: object) -> object:
    """In a form that is the same in every process."""
    if isinstance(value, _ATOMS):
        return value
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return _NOT_PLAIN
    items = [_plain(each) for each in (value.items() if isinstance(value, dict) else value)]
    if any(each is _NOT_PLAIN for each in items):
        return _NOT_PLAIN
    return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
