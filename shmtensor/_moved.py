"""Lets the pickles of earlier releases load.

A pickle names each class and function in it by module, and some of those modules have moved.
Each old module name gets a stand-in here, which looks a name up in its new home when asked.
"""

import importlib
import sys
from types import ModuleType

# For each old module, the names that pickles took from it, and the module that has each now.
_HOMES = {
    "transport.connection": {
        "_unpickle": "_session.connection",
        "Settings": "_session.dialer",
        "Ticket": "_session.holds",
    },
    "data.slots": {"Pool": "_items.slots"},
    "options": {"Viewing": "_frameworks.trees"},
    "manifest": {"Layout": "_tree.manifest"},
    "models": {"_LossCheck": "_frameworks.torch.losses"},
    "frameworks.torch.composites": {"compose": "_frameworks.torch.composites"},
    "frameworks.torch.reducers": dict.fromkeys(
        ["_receive_segment", "_rebuild_storage", "_rebuild_from_file", "_rebuild_tensor", "_same"],
        "_frameworks.torch.reducers",
    ),
    # These held no pickled name, but Python imports a module's parents before the module.
    "transport": {},
    "frameworks": {},
    "frameworks.torch": {},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if home := _HOMES[self.__name__.removeprefix("shmtensor.")].get(name):
            return getattr(importlib.import_module(f"shmtensor.{home}"), name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install() -> None:
    for name in (f"shmtensor.{old}" for old in _HOMES):
        sys.modules[name] = module = _MovedModule(name)
        module.__path__ = []
