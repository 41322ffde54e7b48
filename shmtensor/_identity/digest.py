"""The digest of what objects are."""

import hashlib
import io
import os
import pickle
import sys
import types
from typing import Any

from shmtensor._identity.stamps import stamp


class Underivable(Exception):
    """No identity can be derived. The text names the attribute in the way."""


def of(*things: object) -> str:
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(things)
    except Exception as error:
        raise Underivable(str(error)) from error
    return hashlib.sha256(stream.getvalue()).hexdigest()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._seen: set[int] = set()

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, str):
            return [thing.encode(errors="replace"), os.path.isfile(thing) and stamp(thing)]
        if isinstance(thing, types.ModuleType):
            return [thing.__name__]
        if isinstance(thing, types.CodeType):
            return [thing.co_code, thing.co_consts, thing.co_names]
        if type(thing).__module__ == "torch" and hasattr(thing, "numpy"):
            return [thing.detach().numpy()]
        if not isinstance(thing, type | types.FunctionType):
            return None
        file = getattr(sys.modules.get(thing.__module__), "__file__", "") or ""
        is_library = file.startswith(sys.base_prefix) or "site-packages" in file
        if is_library or thing.__module__ == "builtins" or id(thing) in self._seen:
            return [thing.__qualname__]
        self._seen.add(id(thing))
        if isinstance(thing, type):
            members = vars(thing).values()
            return [thing.__bases__, [each for each in members if callable(each)]]
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return [thing.__code__, thing.__defaults__, named, cells]
