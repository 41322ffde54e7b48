"""One thin file for each way to share tensors, used as its own documentation advises."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from benchmarks.peers.processes import Remote
from benchmarks.peers.roster import ROSTER
from benchmarks.peers.tensors import Entries


class Started(Protocol):
    def call(self, method: str, *arguments: object) -> Any: ...
    def stop(self) -> None: ...


class Contestant(ABC):
    """The publisher has one of these, and so does each worker."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def serve(self) -> None:
        """In the publisher, before anything else: start the server, if there is one."""
        return

    def connect(self) -> None:
        return

    def start_worker(self, build: Callable[..., object], *arguments: object) -> Started:
        return Remote(build, *arguments)

    @abstractmethod
    def publish(self, entries: Entries) -> list[Any]:
        """Returns what keeps each entry published, or names it."""

    def message(self, published: list[Any]) -> Any:
        """What one worker needs for `get`. Making it counts as part of that worker's time."""
        return published

    @abstractmethod
    def get(self, message: Any) -> Entries: ...

    def delete(self, published: list[Any]) -> None:
        published.clear()


def load(name: str, folder: Path) -> Contestant:
    contestant: Contestant = pkgutil.resolve_name(f"{__name__}.{ROSTER[name].code}")(folder)
    return contestant
