"""JSON, times and Rich's views, as they are written to a terminal or a pipe."""

import json
import os
import sys
import time
from typing import Any

from rich.console import Console, RenderableType

from shmtensor import Entry
from shmtensor._os.accounts import user_name

_PIPE_WIDTH = 100_000  # so wide that no row wraps in a pipe, where grep needs whole lines


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: bytes become hex, and NaN and the infinities become null."""
    lenient = json.dumps(value, default=bytes.hex)
    strict = json.loads(lenient, parse_constant=lambda _: None)
    return json.dumps(strict, indent=indent, ensure_ascii=indent is not None)


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def show(view: RenderableType) -> None:
    """Print a table or another Rich view, with no spaces at the ends of its lines."""
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(view, crop=False)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def is_mine(entry: Entry) -> bool:
    """Whether the caller owns the entry. An owner who has no name is given by uid."""
    return entry.owner in (user_name(os.geteuid()), str(os.geteuid()))


def duration(seconds: float) -> str:
    """A length of time in its largest whole unit: 150 -> '2m'."""
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def ago(moment: float) -> str:
    return f"{duration(time.time() - moment)} ago"
