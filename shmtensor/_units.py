"""Byte counts and durations, as people read and write them."""

import operator
import re
from decimal import Decimal

from shmtensor.errors import InvalidRequestError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b?)|b?)", re.IGNORECASE)
_DURATION = re.compile(r"(?P<number>\d+(?:\.\d+)?|inf)\s*(?P<unit>[smhd]?)", re.IGNORECASE)
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def format_size(nbytes: int) -> str:
    """1536 -> '1.5 KiB'."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def parse_size(text: str) -> int:
    """'8GiB' and '8G' are powers of 1024, '8GB' is a power of 1000, and '8' is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512MiB or 8GiB")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * base**power)


def byte_count(size: int | str, what: str) -> int:
    """The value of the argument `what`, which is a positive int or a size such as '8GiB'."""
    try:
        nbytes = parse_size(size) if isinstance(size, str) else operator.index(size)
    except (TypeError, ValueError):
        nbytes = 0
    if not 0 < nbytes < 1 << 63:
        raise InvalidRequestError(
            f"{what} is a positive int, or a size such as '512MiB' or '8GiB', not {size!r:.80}"
        )
    return nbytes


def parse_duration(text: str, *, strict: bool = False) -> float:
    """A duration in seconds: '30' and '30s' are seconds, '10m' minutes, '12h' hours and '7d' days.

    `strict` is for a duration that decides what is deleted. It refuses the two forms by which
    someone may mean a much longer time: '12' (for hours, say) and '1M' (for a month).
    """
    match = _DURATION.fullmatch(text.strip())
    if not match or (strict and match["unit"] in ("", "M")):
        examples = "90s, 10m, 12h or 7d" if strict else "30, 10m or 12h"
        raise ValueError(f"{text!r} is not a duration; write it like {examples}")
    return float(match["number"]) * _SECONDS_IN[match["unit"].lower()]
