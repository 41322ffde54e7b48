"""Which model a module is part of. torch links a module to its children, but not to its parents."""

import weakref
from collections.abc import Collection, Iterable

from torch.nn import Module

from shmtensor._run.private_torch import children

_known: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def note(module: Module) -> None:
    _known[id(module)] = module


def members(model: Module) -> list[Module]:
    """The model, and each module below it."""
    found = {id(model): model}
    todo = [model]
    while todo:
        for child in children(todo.pop()):
            if id(child) not in found:
                found[id(child)] = child
                todo.append(child)
    return list(found.values())


def models_of(modules: Iterable[Module]) -> list[Module]:
    """The outermost modules that contain any of these, the largest first."""
    parents: dict[int, list[Module]] = {}
    for reference in _known.valuerefs():
        parent = reference()
        if parent is not None:
            for child in children(parent):
                parents.setdefault(id(child), []).append(parent)
    found = {id(module): module for module in modules}
    todo = list(found)
    while todo:
        for parent in parents.get(todo.pop(), ()):
            if id(parent) not in found:
                found[id(parent)] = parent
                todo.append(id(parent))
    return sorted(outermost(found.values()), key=lambda model: -len(members(model)))


def outermost(modules: Collection[Module]) -> list[Module]:
    """Those that are below none of the others. Of modules that contain each other, the first."""
    inner = {id(child) for module in modules for child in children(module)}
    covered: set[int] = set()
    found = []
    for module in sorted(modules, key=lambda each: id(each) in inner):
        if id(module) not in covered:
            covered.update(map(id, members(module)))
            found.append(module)
    return found
