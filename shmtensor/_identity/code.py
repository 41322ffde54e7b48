"""Descriptions of functions, classes and modules: the user's in full, a library's by name."""

import collections
import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from shmtensor._identity import bytecode, libraries, stamps
from shmtensor._identity.findings import Description, Findings, Underivable, fact

_MISSING = object()
# What Python and common base classes note in a class, some of it only once the class is used.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__signature__"),
    *("__orig_bases__", "__parameters__", "__abstractmethods__", "__subclasshook__"),
    *("__protocol_attrs__", "_abc_impl", "_value2member_map_"),
}
_COLLECTIONS = (list, set, dict, collections.deque, collections.Counter, collections.defaultdict)


@dataclass(frozen=True)
class Unimported:
    """A module of the user's that a function will import when it runs."""

    spec: importlib.machinery.ModuleSpec


def stable_name(module_name: object) -> object:
    """A spawned process imports the script under another name."""
    return "__main__" if module_name == "__mp_main__" else module_name


def _is_found_by_name(thing: Any) -> bool:
    found: Any = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is thing


def describe_function(function: FunctionType, findings: Findings) -> Description:
    code = function.__code__
    cells = {
        name: _contents(cell)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    }
    if libraries.is_library_file(code.co_filename) and _is_of_library(function.__globals__):
        yield findings.library(function.__globals__["__name__"], code.co_qualname)
        if libraries.is_library(function.__module__) and _is_found_by_name(function):
            yield findings.library(function.__module__, function.__qualname__)
            return
        # A library made it at run time, and it may wrap a function or a value of the user's.
        if code.co_qualname.startswith("singledispatch."):
            yield "", vars(function)["registry"]
            return
        for name, value in cells.items():
            yield name, None if value is _MISSING else value
    else:
        yield fact(function.__name__)
        yield "", code
        yield from _surroundings(code, function.__globals__, cells, findings)
    defaults = function.__defaults__ or ()
    names = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(names, reversed(defaults), strict=False)
    yield "", function.__kwdefaults__
    yield from attributes(vars(function))


def _is_of_library(namespace: dict[str, Any]) -> bool:
    return libraries.is_library(namespace.get("__name__"))


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def attributes(namespace: Any) -> Description:
    items = list(namespace.items())
    yield fact([name for name, _ in items])
    for name, value in items:
        yield f".{name}", value


def describe_code(code: CodeType, findings: Findings) -> Description:
    """Without its file name and line numbers, so that it can move."""
    yield code.co_code
    yield code.co_exceptiontable
    yield fact(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    yield fact(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType | frozenset | tuple):
            yield "", constant
        else:
            yield fact(hex(constant) if type(constant) is int else constant)


def _surroundings(
    code: CodeType, namespace: dict[str, Any], cells: dict[str, object], findings: Findings
) -> Description:
    """The globals, closure variables and modules that `code` refers to."""
    facts = bytecode.facts_of(code)
    findings.has_code = True
    findings.used |= facts.used
    findings.written |= facts.written
    findings.pairs |= facts.pairs
    findings.constants |= facts.strings
    for reference in facts.references:
        value = (namespace if reference.is_global else cells).get(reference.name, _MISSING)
        if value is not _MISSING:
            yield from _follow(reference, value, findings)
        elif reference.name in ("globals", "eval", "exec"):
            yield from _public(namespace)
    for level, name, members in facts.imports:
        try:
            name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
        except ImportError:
            continue
        if ("sys", "path") in facts.pairs and not _is_importable(name):
            raise Underivable(f"it imports {name} after it changes sys.path")
        yield from describe_import(name, members, facts.used, findings)


def _follow(reference: bytecode.Reference, value: Any, findings: Findings) -> Description:
    """Only the part that is used: `args.size` does not depend on `args.learning_rate`."""
    label = reference.name
    if reference.is_counted and type(value) in (int, float, *_COLLECTIONS):
        return  # a tally that this reference cannot read
    if label == "__name__":
        value = stable_name(value)
    for how, name in reference.steps:
        if type(value) in _COLLECTIONS and how == "." and name in ("append", "extend", "add"):
            return
        if isinstance(value, ModuleType) and libraries.is_library(value.__name__):
            if value is sys and name == "modules":
                findings.used.add("import_module")
            break
        part = _step(value, how, name)
        if part is _MISSING:
            break
        value = part
        label += f".{name}" if how == "." else f"[{name!r}]"
    yield fact(label)
    yield label, value


def _step(value: Any, how: str, name: str) -> object:
    """The attribute or item, if no code can have a say in what it is."""
    kind = type(value)
    if how == "[":
        return value.get(name, _MISSING) if kind is dict else _MISSING
    is_plain = not isinstance(kind.__getattribute__, FunctionType) and not issubclass(kind, type)
    is_described = any(hasattr(vars(base).get(name), "__set__") for base in kind.__mro__)
    if is_plain and not is_described and kind.__dictoffset__:
        return vars(value).get(name, _MISSING)
    return _MISSING


def _public(namespace: dict[str, Any]) -> Description:
    for name in sorted(namespace):
        if name == "__getattr__" or not name.startswith("__"):
            yield fact(name)
            yield name, namespace[name]


def describe_module(module: ModuleType, findings: Findings) -> Description:
    if libraries.is_library(module.__name__):
        yield findings.library(module.__name__.partition(".")[0])
        yield fact(module.__name__)
    elif _is_native(vars(module).get("__file__")):
        yield _native(module.__name__, vars(module)["__file__"], findings)
    else:
        yield from _public(vars(module))


def _is_native(file: object) -> bool:
    return isinstance(file, str) and file.endswith(".so")


def _native(name: str, file: str, findings: Findings) -> bytes:
    findings.libraries.add(name)
    return fact(name, stamps.take((stamps.FILE, os.fsencode(file))))


def describe_builtin(function: BuiltinFunctionType, findings: Findings) -> Description:
    yield fact(function.__qualname__)
    owner = function.__self__
    yield "", sys.modules.get(function.__module__ or "") if owner is None else owner


def describe_class(cls: type, findings: Findings) -> Description:
    members = {
        name: value
        for name, value in vars(cls).items()
        if name not in _BOOKKEEPING and not str(name).startswith("__pydantic_")
    }
    if libraries.is_library(cls.__module__):
        yield findings.library(cls.__module__, cls.__qualname__)
        has_functions = any(isinstance(each, FunctionType) for each in members.values())
        if _is_found_by_name(cls) or not has_functions:
            return
    module = sys.modules.get(cls.__module__)
    if _is_native(getattr(module, "__file__", None)):
        yield "", module
        members = {}
    yield fact(stable_name(cls.__module__), cls.__qualname__)
    yield "", (type(cls), *cls.__bases__)
    yield from attributes(members)


def _spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this does not import the packages above the module."""
    parent = name.rpartition(".")[0]
    try:
        if not parent or name in sys.modules:
            return importlib.util.find_spec(name)
        package = _spec(parent)
        if package is None or package.submodule_search_locations is None:
            return None
        # By its last name alone, or a namespace package would look for its parent's module.
        folders = list(package.submodule_search_locations)
        spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], folders)
    except (ImportError, ValueError):
        return None
    if spec is not None:
        if spec.submodule_search_locations is not None:
            within = [os.path.join(folder, spec.name) for folder in folders]
            spec.submodule_search_locations = within
        spec.name = name
    return spec


def _is_importable(name: str) -> bool:
    return name in sys.modules or libraries.is_library(name) or _spec(name) is not None


def describe_import(
    name: str, members: tuple[str, ...], used: set[str], findings: Findings
) -> Description:
    """What an import statement would bring. Nothing is imported, as that would run code."""
    if libraries.is_library(name):
        yield findings.library(name.partition(".")[0])
        return
    parts = name.split(".")
    packages = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    for each in [*packages, *(f"{name}.{member}" for member in members)]:
        module = sys.modules.get(each)
        if module is None:
            spec = _spec(each)
            if spec is not None:
                yield each, findings.sources.setdefault(each, Unimported(spec))
        elif each in packages and (each != name or (members and "*" not in members)):
            wanted = {*(members if each == name else used), "__getattr__"}
            for member in sorted(wanted & vars(module).keys()):
                yield fact(each, member)
                yield f"{each}.{member}", vars(module)[member]
        else:
            yield each, module


def describe_unimported(module: Unimported, findings: Findings) -> Description:
    spec = module.spec
    yield fact(spec.name)
    if spec.origin is None:
        return  # a namespace package
    if not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        archive = getattr(spec.loader, "archive", spec.origin)
        yield _native(spec.name, archive, findings)
        return
    with open(spec.origin, "rb") as source:
        code = compile(source.read(), spec.origin, "exec", dont_inherit=True)
    yield "", code
    namespace = {"__package__": spec.parent, "__file__": spec.origin}
    yield from _surroundings(code, namespace, {}, findings)
