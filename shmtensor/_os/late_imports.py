"""Slow libraries, each imported when one of its names is first used.

`shmtensor-ctl list` and the daemon import modules that mention NumPy, but never call it. Such a
module takes `np` from here, and begins with `from __future__ import annotations`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["asyncio", "np"]


class _LateModule:
    """Stands for a module, and imports it when an attribute is first asked for."""

    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, name: str) -> object:
        value = getattr(importlib.import_module(self._module_name), name)
        setattr(self, name, value)  # so that the next use does not come here
        return value


if TYPE_CHECKING:
    import asyncio

    import numpy as np
else:
    asyncio = _LateModule("asyncio")
    np = _LateModule("numpy")
