"""The daemon's settings."""

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

from shmtensor.memory import Strategy, headroom


def default_max_bytes() -> int:
    """Four fifths of the machine's memory, or of the daemon's cgroup's limit if that is less."""
    return min(limit.total for limit in headroom.limits()) * 4 // 5


@dataclass(frozen=True)
class Config:
    address: Path
    max_bytes: int
    strategy: Strategy = "file_descriptor"
    shm_dir: Path = Path("/dev/shm")
    exit_when_idle: float = math.inf

    @property
    def shm_folder(self) -> Path:
        """This daemon's own folder under `shm_dir`, the same one after every restart."""
        digest = hashlib.sha256(os.fsencode(self.address.resolve())).hexdigest()[:16]
        return self.shm_dir / f"shmtensor-{os.geteuid()}-{digest}"
