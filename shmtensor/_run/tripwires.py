"""Tripwires, which tell us that a module is computing, and leave no trace once they are off.

A forward hook would not do. It misses `model.forward(x)`, is pickled with the module, and becomes
part of a compiled graph. But every `forward` reads its weights from the module's own tables. So a
wire takes the place of each table, passes everything on to it, and reports each read. Taking the
wire off puts the same table back.

Two kinds of model read their weights without Python, and are watched at their entrance instead,
for as long as any module has a wire: TorchScript, and functions under `torch.compile`.
"""

import os
import weakref
from collections import OrderedDict, UserDict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import torch
from torch.nn import Module

from shmtensor._models.uncompiled import never_compiled
from shmtensor._os.unpatched import get_ident
from shmtensor._run import private_torch
from shmtensor._run.private_torch import WEIGHT_TABLES

Excuse = Callable[[], bool]  # true for as long as a wire should let reads pass


def no_excuse() -> bool:
    return False


class Listener(Protocol):
    def on_read(self, module: Module) -> None:
        """Something has read one of the module's weights."""

    def on_script_call(self, module: Module) -> None:
        """A method of this TorchScript module is about to run."""

    def on_compiled_call(self) -> None:
        """A compiled function is about to run. Whichever modules it uses must have no wires."""


class Wiring:
    """What the wires of one module have in common."""

    def __init__(self, module: Module, listener: Listener) -> None:
        self.module = weakref.ref(module, partial(wirings.pop, id(module)))
        self.listener = listener
        self.thread = get_ident()  # the one that made or changed the module
        self.pid = os.getpid()
        self.excuse: Excuse = no_excuse


wirings: dict[int, Wiring] = {}  # by the module's id
_scripts: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class _Tripwire(UserDict[str, Any]):
    """Stands in for a table of weights. A copy or a pickle of it is a plain table."""

    # Each use of a module's attribute asks this. A slot lets the table answer, at the speed of C.
    __slots__ = ("__contains__",)

    def __init__(self, table: dict[str, Any], wiring: Wiring) -> None:
        self.data = table
        self.wiring = wiring
        self.__contains__ = table.__contains__  # type: ignore[method-assign]

    @never_compiled
    def __getitem__(self, name: str) -> Any:
        weight = self.data[name]
        if weight is not None and not torch.compiler.is_compiling() and not self.wiring.excuse():
            module = self.wiring.module()
            if module is not None and wirings.get(id(module)) is self.wiring:
                self.wiring.listener.on_read(module)
        return weight

    def keys(self) -> Any:
        return self.data.keys()

    def values(self) -> Any:
        return self.data.values()

    def items(self) -> Any:
        return self.data.items()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For code that asks whether the table is a dict."""
        return type(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.data, memo)

    def __reduce_ex__(self, protocol: object) -> Any:
        return OrderedDict, (), None, None, iter(self.data.items())


def plain(table: Any) -> Any:
    """The table behind a wire. Anything else is returned as it is."""
    return table.data if type(table) is _Tripwire else table


def put_on(module: Module, listener: Listener) -> None:
    """Wire one module, without its children."""
    wiring = Wiring(module, listener)
    wirings[id(module)] = wiring
    script_id = private_torch.script_id(module)
    if script_id is None:
        attributes = vars(module)
        for name in WEIGHT_TABLES:
            table = plain(attributes.get(name))
            if type(table) in (dict, OrderedDict):
                attributes[name] = _Tripwire(table, wiring)
    else:
        _scripts[script_id] = module
        private_torch.watch_script_calls(_on_script_call)
    private_torch.watch_compiled_calls(listener.on_compiled_call)


def take_off(module: Module) -> None:
    wirings.pop(id(module), None)
    attributes = vars(module)
    for name in WEIGHT_TABLES:
        table = attributes.get(name)
        if type(table) is _Tripwire:
            attributes[name] = table.data
    script_id = private_torch.script_id(module)
    if script_id is not None:
        _scripts.pop(script_id, None)
        if not _scripts:
            private_torch.watch_script_calls(None)


def wired() -> list[tuple[Module, Wiring]]:
    found = [(wiring.module(), wiring) for wiring in list(wirings.values())]
    return [(module, wiring) for module, wiring in found if module is not None]


def _on_script_call(script_id: int) -> None:
    module = _scripts.get(script_id)
    wiring = wirings.get(id(module))
    if module is not None and wiring and not wiring.excuse():
        wiring.listener.on_script_call(module)
    elif not _scripts:  # the last of them was collected before it had run
        private_torch.watch_script_calls(None)
