"""Which files a piece of code reads."""

import marshal
import os
import sys
from typing import Any, Self

from shmtensor._identity.stamps import stamp

_active: list["Reads"] = []
_IGNORED = ("/proc/", "/sys/", "/dev/", sys.prefix, sys.base_prefix)


class Reads:
    stamps = b""
    _is_hooked = False

    def __enter__(self) -> Self:
        if not Reads._is_hooked:
            Reads._is_hooked = True
            sys.addaudithook(_audit)
        self._files: dict[str, tuple[int, ...]] = {}
        _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.remove(self)
        self.stamps = marshal.dumps(self._files) if self._files else b""


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or event != "open" or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0])
    if arguments[2] & os.O_WRONLY or path.startswith(_IGNORED) or ".pyc" in path:
        return
    for reads in _active:
        reads._files.setdefault(path, stamp(path))
