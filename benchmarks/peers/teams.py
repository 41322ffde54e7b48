"""Each contestant's processes, seen from outside: started when needed, ended on a failure."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import processes
from benchmarks.peers.jobs import Job
from benchmarks.peers.processes import Failure, Remote
from benchmarks.peers.roster import ROSTER
from shmtensor._units import GIB, format_size

START_SECONDS = 180


class Team:
    def __init__(
        self, name: str, scratch: Path, logs: Path, patience: float, with_model: bool = False
    ) -> None:
        self.name = name
        self._scratch = scratch
        self._patience = patience
        self._log = logs / f"{name}.log"
        self._model_folder = scratch / "model" if with_model else None
        self._publisher: Remote | None = None
        # Remembered, since the children of a publisher that crashed are no longer its children.
        self._seen: set[psutil.Process] = set()

    def launch(self) -> None:
        """Start the publisher, unless it is running, and do not wait for it."""
        if missing := ROSTER[self.name].missing():
            raise Failure(f"not installed: {', '.join(missing)}")
        if not self._publisher:
            # A short name, since Ray's sockets lie deep below it and a path holds 107 bytes.
            self.folder = Path(tempfile.mkdtemp(prefix="", dir=self._scratch))
            arguments = (self.name, self.folder, self._scratch / "noise", self._model_folder)
            self._publisher = Remote(_publisher, self._log, *arguments)
            self._root = psutil.Process(self._publisher.pid)

    def set_workers(self, count: int) -> list[int]:
        self.launch()
        pids: list[int] = self.call("set_workers", count, patience=START_SECONDS)
        self._seen.update(self.processes())
        return pids

    def call(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        assert self._publisher
        try:
            return self._publisher.call(method, *arguments, patience=patience or self._patience)
        except Failure:
            self.close()
            raise

    def processes(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def close(self) -> None:
        if self._publisher:
            processes.end({self._root, *self._seen})
            self._publisher.stop()
            self._publisher = None
            self._seen = set()
            shutil.rmtree(self.folder)


def start_together(teams: Sequence[Team]) -> None:
    """Wait for all, so that no start overlaps with a turn. A failure shows again at first use."""
    for team in teams:
        with contextlib.suppress(Failure):
            team.launch()
    for team in teams:
        with contextlib.suppress(Failure):
            team.set_workers(1)


def require_room(job: Job) -> None:
    """Give up on a row before the kernel has to kill something."""
    if (available := psutil.virtual_memory().available) < job.nbytes + GIB // 2:
        raise Failure(f"not run: only {format_size(available)} of memory was available")


def _publisher(log: Path, *arguments: Any) -> object:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from benchmarks.peers.publisher import Publisher

    return Publisher(*arguments)
