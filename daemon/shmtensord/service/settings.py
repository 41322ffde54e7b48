"""Every setting, and how to read it.

A parser takes the text of a flag or a variable, or any TOML value, and raises `ValueError`.
"""

import grp
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from shmtensor._os import headroom
from shmtensor._units import parse_duration, parse_size
from shmtensor._wire.limits import HostStrategy, Strategy

Parser = Callable[[Any], object]

_NUMBER = r"\d+(?:\.\d+)?"
_NO_GID = 2**32 - 1


def size(value: object) -> int:
    """A percentage is of the machine's memory, or of the cgroup's limit if that is less."""
    if not str(value).endswith("%"):
        return parse_size(str(value))
    percent = float(_match(rf"({_NUMBER})\s*%", value, "a percentage; write it like 50%")[1])
    if percent > 100:
        raise ValueError(f"{value!r} is more than all of the memory")
    return int(min(limit.total for limit in headroom.limits()) * percent // 100)


def _disk_size(value: object) -> int | None:
    return None if value == "unlimited" else parse_size(str(value))


def _duration(value: object) -> float:
    return parse_duration(str(value))


def _grace(value: object) -> float:
    seconds = _duration(value)
    if seconds == math.inf:
        raise ValueError("a grace must end, or replaced versions would stay; write it like 5s")
    return seconds


def _count(value: object) -> int:
    return int(_match(r"[1-9](?:_?\d)*", value, "a whole number above 0")[0])


def _text(value: object) -> str:
    if not (isinstance(value, str) and value and "\0" not in value):
        raise ValueError(f"expected some text in quotes, not {value!r}")
    return value


def _folder(value: object) -> Path:
    text = _text(value)
    if "://" in text:
        raise ValueError(f"expected a folder, not {text!r}")
    return Path(os.path.expanduser(text))


def _group(value: object) -> int:
    if str(value).isdecimal() and int(str(value)) < _NO_GID:
        return int(str(value))
    try:
        return grp.getgrnam(str(value)).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {value!r}") from None


def _users(value: object) -> int | Literal["everyone"]:
    return "everyone" if value == "everyone" else _group(value)


def _endpoint(value: object) -> tuple[str, int] | None:
    if value == "off":
        return None
    pattern = r"(?:\[([\w:.%]+)\]:|([\w.-]+):)?(\d+)"
    ipv6, host, port = _match(pattern, value, "PORT, HOST:PORT, [IPV6]:PORT or off").groups()
    if not 0 < int(port) < 65536:
        raise ValueError(f"a port is from 1 to 65535, not {port}")
    return ipv6 or host or "127.0.0.1", int(port)


def _strategy(value: object, choices: tuple[str, ...] = get_args(HostStrategy)) -> str:
    return _match("|".join(choices), value, " or ".join(choices))[0]


def _log_level(value: object) -> str:
    return _match("(?i)debug|info|warning|error", value, "debug, info, warning or error")[0].upper()


def _match(pattern: str, value: object, wanted: str) -> re.Match[str]:
    match = re.fullmatch(pattern, str(value).strip())
    if match:
        return match
    raise ValueError(f"{value!r} is not {wanted}")


def _of_type(wanted: str, *kinds: type) -> Parser:
    """A parser that takes a TOML value as it is, if it has one of these types."""

    def check(value: object) -> object:
        if type(value) not in kinds:
            raise ValueError(f"{value!r} is not {wanted}")
        return value

    return check


class Setting(NamedTuple):
    """How to read a setting, and what `--help` says of it."""

    parse: Parser
    metavar: str
    meaning: str


SETTINGS = {
    "address": Setting(_folder, "DIR", "the runtime folder (default: per user)"),
    "max_bytes": Setting(size, "SIZE", "the quota, like 8GiB or 50% of memory (default: 80%)"),
    "strategy": Setting(_strategy, "NAME", "file_descriptor (the default), file_system or disk"),
    "shm_dir": Setting(_folder, "DIR", "the tmpfs for file_system (default: /dev/shm)"),
    "data_dir": Setting(_folder, "DIR", "the folder for disk (default: under $XDG_STATE_HOME)"),
    "max_disk_bytes": Setting(_disk_size, "SIZE", "the quota on disk (default: unlimited)"),
    "exit_when_idle": Setting(_duration, "TIME", "stop after this long with nothing to serve"),
    "grace": Setting(_grace, "TIME", "how long a restart waits for holders (default: 5s)"),
    "max_connections": Setting(_count, "N", "the most clients at once (default: 4096)"),
    "max_leases": Setting(_count, "N", "the most leases at once (default: 1000000)"),
    "max_entries": Setting(_count, "N", "the most entries at once (default: 100000)"),
    "users": Setting(_users, "GROUP", "who else may connect: a group, or everyone"),
    "admin_group": Setting(_group, "GROUP", "who may delete any entry, and stop the daemon"),
    "metrics": Setting(_endpoint, "[HOST:]PORT", "serve Prometheus metrics (default: off)"),
    "log_level": Setting(_log_level, "LEVEL", "debug, info (the default), warning or error"),
}

# Only their shapes are checked here: `put_checkpoint` judges the rest.
PRELOAD_KEYS: dict[str, Parser] = {
    "name": _text,
    "source": _text,
    "dtype": _text,
    "device": _text,
    "strategy": lambda value: _strategy(value, get_args(Strategy)),
    "subtree": _of_type("a key or a list of keys", str, int, list),
    "strip_prefix": _of_type("a prefix or a list of prefixes", str, list),
    "variant": _text,
    "revision": _text,
    "num_ranks": _count,
    "readers": _of_type("a group or everyone", str, int),
    "owner": _of_type("a user", str, int),
    "metadata": _of_type("a table", dict),
    "idle_ttl": _duration,
    "evictable": _of_type("true or false", bool),
    "keep": _of_type("a number of versions", int),
}
