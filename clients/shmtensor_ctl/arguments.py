"""What several commands take: a name, `--owner`, `--json`, and the daemon at `--address`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import shmtensor
from shmtensor._session.connection import Connection, connection_to
from shmtensor._session.dialer import Settings
from shmtensor._wire import address as addresses
from shmtensor._wire.greeting import OPERATOR_LABEL
from shmtensor_ctl.output import is_mine

_PATIENCE = 1.0  # seconds to keep trying to connect, in case the daemon is just starting
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Daemon:
    address: str | None
    timeout: float

    @property
    def path(self) -> Path:
        return addresses.given(self.address) or addresses.find()

    def connection(self, patience: float = _PATIENCE) -> Connection:
        connection = connection_to(Settings(self.path, min(self.timeout, 1e6), OPERATOR_LABEL))
        connection.open(patience=patience)
        return connection

    def client(self, patience: float = _PATIENCE) -> shmtensor.Client:
        """A client of the running daemon. Unlike `shmtensor.connect`, this never starts one."""
        return shmtensor.Client(self.connection(patience))


def daemon_of(context: typer.Context) -> Daemon:
    daemon: Daemon = context.obj
    return daemon


def parse_age(text: str) -> float:
    """A duration such as '12h', in seconds.

    The unit is required. If a bare '12' meant seconds, someone who meant hours would prune entries
    that they wanted to keep.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd])", text.strip())
    if match:
        return float(match[1]) * _SECONDS_IN[match[2]]
    raise typer.BadParameter(f"{text!r} is not a duration; write it like 90s, 10m, 12h or 7d")


def pairs(texts: list[str] | None) -> dict[str, str] | None:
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
