"""The files that a keeper's exports make in /dev/shm, and that nothing else removes.

With each handle, torch makes a counter in a file of its own, and an interprocess event, for which
CUDA makes another. Both files are named by the process's pid.
"""

import contextlib
import os
from pathlib import Path

_FOLDER = Path("/dev/shm")


class KeeperFiles:
    """Make this as the keeper starts, and `remove` them before another can have its pid."""

    def __init__(self, pid: int) -> None:
        self._patterns = [f"torch_{pid}_*", f"cuda.shm.{os.geteuid():x}.{pid:x}.*"]
        # A process in another container may have the same pid, and share the folder.
        self._of_others = self._find()

    def _find(self) -> set[Path]:
        return {file for pattern in self._patterns for file in _FOLDER.glob(pattern)}

    def remove(self) -> None:
        for file in self._find() - self._of_others:
            with contextlib.suppress(OSError):
                file.unlink()
