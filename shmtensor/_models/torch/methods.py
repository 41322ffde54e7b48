"""The methods of a module's class: finding each below its decorators, and reading its source."""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class ClassMember(NamedTuple):
    """A method, with the name that its class has for it."""

    name: str
    layers: list[Any]  # what each decorator has made, from the outermost, and then the function
    code: CodeType


def of_class(kind: type) -> list[ClassMember]:
    """All but torch's own. Those that are overridden come first."""
    found = []
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("torch."):
            continue
        for name, value in vars(base).items():
            layers = _layers(value, name, set()) if hasattr(type(value), "__get__") else []
            if layers:
                function = layers[-1]
                # For a module in a zip file, this tells `linecache` how to find the source.
                linecache.lazycache(function.__code__.co_filename, function.__globals__)
                found.append(ClassMember(name, layers, function.__code__))
    return found


def _layers(member: Any, name: str, seen: set[int]) -> list[Any]:
    """The way from `member` to the function that it wraps. Empty if there is none."""
    if id(member) in seen:
        return []
    seen.add(id(member))
    wrapped = _declared_inside(member)
    if wrapped is not None:
        inner = _layers(wrapped, name, seen)
        return [member, *inner] if inner else []
    if _is_named(member, name):
        return [member]
    for held in _held_by(member):  # a decorator need not use `functools.wraps`
        inner = _layers(held, name, seen) if hasattr(type(held), "__get__") else []
        if inner and _is_named(inner[-1], name):
            return [member, *inner]
    return [member] if isinstance(member, FunctionType) else []


def _declared_inside(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return getattr(member, "__dict__", {}).get("__wrapped__")


def _is_named(member: object, name: str) -> bool:
    if not isinstance(member, FunctionType):
        return False
    return _mangled(member.__code__.co_name, member.__code__) == name


def _held_by(member: object) -> Iterator[object]:
    if not isinstance(member, FunctionType):
        yield from getattr(member, "__dict__", {}).values()
        return
    for cell in member.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def syntax_tree(code: CodeType) -> ast.AST:
    """Each attribute in it has the name that it has at run time."""
    # `inspect.getsource` would visit every module, which makes a forked worker copy them all.
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    source = "".join(inspect.getblock(lines))
    # Dedenting would fail on a comment or a string that starts further left than the method.
    tree = ast.parse(f"class _:\n{source}" if source[0].isspace() else source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            node.attr = _mangled(node.attr, code)
    return tree


def _mangled(name: str, code: CodeType) -> str:
    """Python turns `__x` in a method of the class `A` into `_A__x`."""
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2].lstrip("_")
    is_private = name.startswith("__") and not name.endswith("__")
    return f"_{owner}{name}" if is_private and owner.isidentifier() else name
