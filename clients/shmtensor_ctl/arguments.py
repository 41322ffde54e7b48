"""What several commands take: a name, `--owner`, `--json`, and the daemon at `--address`."""

import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import shmtensor
from shmtensor._session import launch
from shmtensor._session.connection import Connection, connection_to
from shmtensor._session.dialer import Settings
from shmtensor._units import parse_duration
from shmtensor._wire import address as addresses
from shmtensor._wire.greeting import OPERATOR_LABEL
from shmtensor_ctl.output import is_mine

_PATIENCE = 1.0  # seconds to keep trying to connect, in case the daemon is just starting


@dataclass(frozen=True)
class Daemon:
    """The daemon that a command is for, as `--address` and `--timeout` give it."""

    address: str | None
    timeout: float

    @property
    def path(self) -> Path:
        """The daemon's runtime folder."""
        return addresses.given(self.address) or addresses.find()

    def connection(self, patience: float = _PATIENCE) -> Connection:
        """Connect, and keep trying for `patience` seconds if no daemon is there yet."""
        connection = connection_to(Settings(self.path, self.timeout, OPERATOR_LABEL))
        connection.open(patience=patience)
        return connection

    def client(self, patience: float = _PATIENCE) -> shmtensor.Client:
        """A client of the running daemon. Unlike `shmtensor.connect`, this never starts one."""
        return shmtensor.Client(self.connection(patience))

    def with_entries(self) -> "Daemon":
        """Start the user's own daemon if it has left a data folder, whose entries need one."""
        own = addresses.default()
        is_own = not addresses.given(self.address) and self.path == own
        if is_own and os.path.isdir(addresses.default_data_folder(own)):
            launch.start_daemon(own, self.timeout)
        return self


def daemon_of(context: typer.Context) -> Daemon:
    """The `Daemon` that `cli.options` made before the command began."""
    daemon: Daemon = context.obj
    return daemon


def parse_age(text: str) -> float:
    """The value of `prune --idle`, in seconds."""
    try:
        return parse_duration(text, strict=True)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None  # Typer would drop a ValueError's text


def pairs(texts: list[str] | None) -> dict[str, str] | None:
    """The values of `--metadata`, each KEY=VALUE, as a dict. None if there are none."""
    if not all("=" in text for text in texts or ()):
        raise typer.BadParameter("write it as KEY=VALUE", param_hint="--metadata")
    return dict(text.split("=", 1) for text in texts) if texts else None


def complete_name(context: typer.Context, incomplete: str) -> list[str]:
    """The caller's entry names, for shell completion.

    The shell evaluates what this prints, so a name such as '$(date)' could run a command. Only
    names that need no quoting are offered.
    """
    try:
        entries = Daemon(context.find_root().params.get("address"), 1).client(patience=0).list()
    except shmtensor.ShmTensorError:
        return []
    names = [entry.name for entry in entries if entry.name and is_mine(entry)]
    return [name for name in names if re.fullmatch(r"[\w./@+-]+", name)]


Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The entry's name.", autocompletion=complete_name)
]
Pattern = Annotated[str, typer.Argument(metavar="PATTERN", help="A glob for names.")]
Owner = Annotated[
    str | None,
    typer.Option(metavar="USER", help="Whose entry it is, by name or uid. Default: yours."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Version = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="An earlier version, kept or still held.")
]

# The options of `put`
Metadata = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Metadata. May be repeated.")
]
IfVersion = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Only over this version; 0 for only if absent."),
]
Readers = Annotated[
    str | None, typer.Option(metavar="GROUP", help="Open it to a group, or to everyone.")
]
IdleTtl = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Delete it once unused so long.")
]
Evictable = Annotated[
    bool, typer.Option("--evictable", help="Let the daemon delete it to make room.")
]
Keep = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Keep this many previous versions.")
]


class StrategyChoice(StrEnum):
    """The strategies, as an enum because typer 0.16 does not understand `Literal`."""

    FILE_DESCRIPTOR = "file_descriptor"
    FILE_SYSTEM = "file_system"
    DISK = "disk"
    CUDA_VMM = "cuda_vmm"
    CUDA_IPC = "cuda_ipc"
