"""The daemon's settings: flags over the environment over a file over the defaults."""

import argparse
import dataclasses
import difflib
import json
import math
import os
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shmtensor import __version__
from shmtensor._wire import address as addresses
from shmtensor._wire.limits import DEFAULT_GRACE, HostStrategy, check_name
from shmtensor.errors import ShmTensorError
from shmtensord.service.settings import PRELOAD_KEYS, SETTINGS, size


@dataclass(frozen=True)
class Preload:
    """The arguments of one call to `put_checkpoint`."""

    name: str
    source: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Config:
    """Every setting, with its default. `daemon/shmtensord.toml` says what each means."""

    address: Path = field(default_factory=addresses.default)
    max_bytes: int = field(default_factory=lambda: size("80%"))
    strategy: HostStrategy = "file_descriptor"
    shm_dir: Path = Path("/dev/shm")
    data_dir: Path | None = None  # None for a folder under $XDG_STATE_HOME
    max_disk_bytes: int | None = None
    exit_when_idle: float = math.inf
    grace: float = DEFAULT_GRACE
    max_connections: int = 4096
    max_leases: int = 1_000_000
    max_entries: int = 100_000
    users: int | Literal["everyone"] | None = None  # a gid, or None for the daemon's user alone
    admin_group: int | None = None
    metrics: tuple[str, int] | None = None
    log_level: str = "INFO"  # as `logging` spells it
    preload: tuple[Preload, ...] = ()
    detach: bool = False
    unless_running: bool = False


def load(argv: Sequence[str]) -> Config:
    """A bad flag exits with status 2. A bad variable or file raises `ShmTensorError`."""
    flags = vars(_parser().parse_args(argv))
    file = flags.pop("config", os.environ.get("SHMTENSOR_CONFIG"))
    values = _from_file(Path(file)) if file else {}
    for key, setting in SETTINGS.items():
        variable = f"SHMTENSOR_{key.upper()}"
        text = os.environ.get(variable)
        if text and key not in flags:
            with _blaming(variable):
                values[key] = setting.parse(text)
    config = Config(**values | flags)
    return dataclasses.replace(
        config,
        address=config.address.absolute(),
        shm_dir=config.shm_dir.absolute(),
        data_dir=config.data_dir and config.data_dir.absolute(),
    )


def _from_file(path: Path) -> dict[str, Any]:
    """The settings that a file gives. Its relative paths start at its own folder."""
    with _blaming(str(path)):
        table = tomllib.loads(_read(path))
        _refuse_unknown(table, [*SETTINGS, "preload"])
        folder = path.absolute().parent
        values: dict[str, Any] = {"preload": _preloads(table.pop("preload", []), folder)}
        for key, written in table.items():
            with _blaming(key):
                value = SETTINGS[key].parse(written)
            values[key] = folder / value if isinstance(value, Path) else value
    return values


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    # Notepad may begin with a byte order mark, and PowerShell's `>` writes UTF-16.
    return data.decode(json.detect_encoding(data))


def _preloads(tables: Any, folder: Path) -> tuple[Preload, ...]:
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise ValueError("preload: write each checkpoint as a [[preload]] table")
    found: dict[str, Preload] = {}
    for number, table in enumerate(tables, 1):
        with _blaming(f"[[preload]] number {number}"):
            preload = _preload(table, folder)
            if found.setdefault(preload.name, preload) is not preload:
                raise ValueError(f"name: an earlier table is also named {preload.name!r}")
    return tuple(found.values())


def _preload(table: dict[str, Any], folder: Path) -> Preload:
    # In TOML, a key below a table's heading belongs to that table, which is easily overlooked.
    stray = sorted(table.keys() & SETTINGS.keys() - PRELOAD_KEYS.keys())
    if stray:
        raise ValueError(f"{stray[0]}: move this key above the first [[preload]] line")
    _refuse_unknown(table, PRELOAD_KEYS)
    options: dict[str, Any] = {}
    for key, parse in PRELOAD_KEYS.items():
        with _blaming(key):
            if key in table:
                options[key] = parse(table[key])
            elif key in ("name", "source"):
                raise ValueError("this key is missing")
    with _blaming("name"):
        name = check_name(options.pop("name"))
    source = options.pop("source")
    beside = folder / os.path.expanduser(source)
    is_path = source.startswith((".", "~")) or os.path.exists(beside)  # else it may be a model id
    return Preload(name, str(beside) if is_path else source, options)


def _refuse_unknown(table: dict[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            cure = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}; {cure}")


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    """Put `place` before the message of any error in the block."""
    try:
        yield
    except (ValueError, ShmTensorError) as error:
        raise ShmTensorError(f"{place}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shmtensord",
        description="The shared-memory tensor daemon.",
        epilog="A flag such as --max-bytes overrides the variable SHMTENSOR_MAX_BYTES, "
        "which overrides the key max_bytes in the file.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--config", metavar="FILE", help="a TOML file of settings (default: none)")
    for key, (parse, metavar, meaning) in SETTINGS.items():
        flag = "--" + key.replace("_", "-")
        add(flag, type=_for_argparse(parse), metavar=metavar, help=meaning.replace("%", "%%"))
    add("--detach", action="store_true", help="return once listening, and log to DIR/daemon.log")
    add("--unless-running", action="store_true", help="succeed if a daemon already serves DIR")
    add("--version", action="version", version=__version__)
    return parser


def _for_argparse(parse: Callable[[str], object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:  # whose message argparse would replace with its own
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
