"""What several commands take: a name, `--json`, and the daemon that `--address` chose."""

from dataclasses import dataclass
from typing import Annotated

import typer

import shmtensor
from shmtensor.transport import address as addresses
from shmtensor.transport.connection import Connection, Settings, connection_to

Name = Annotated[str, typer.Argument(metavar="NAME", help="The entry's name.")]
Pattern = Annotated[str, typer.Argument(metavar="[PATTERN]", help="A glob for names.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_PATIENCE = 1.0  # for a daemon that is just starting


@dataclass(frozen=True)
class Daemon:
    address: str | None
    timeout: float

    def connection(self, patience: float = _PATIENCE) -> Connection:
        path = addresses.given(self.address) or addresses.default()
        connection = connection_to(Settings(path, min(self.timeout, 1e6), "shmtensor-ctl"))
        connection.open(patience=patience)
        return connection

    def client(self, patience: float = _PATIENCE) -> shmtensor.Client:
        """Never starts a daemon."""
        return shmtensor.Client(self.connection(patience))


def daemon_of(context: typer.Context) -> Daemon:
    daemon: Daemon = context.obj
    return daemon
