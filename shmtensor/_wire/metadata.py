"""An entry's metadata: the user's own dict, which travels and is stored as msgpack bytes."""

from collections.abc import Mapping
from typing import Any

import msgpack

from shmtensor._units import format_size
from shmtensor._wire.codec import as_plain
from shmtensor._wire.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH
from shmtensor.errors import InvalidRequestError

EMPTY = b"\x80"  # {}, packed
_NOT_PLAIN = (
    "metadata must be a dict of plain data with str or int keys, "
    f"at most {MAX_METADATA_DEPTH} levels deep"
)


def pack(metadata: object) -> bytes:
    if not isinstance(metadata, Mapping):
        raise InvalidRequestError(f"metadata must be a dict, not {type(metadata).__name__}")
    _refuse_if_far_too_large(metadata)
    try:
        # Not with msgspec, which would silently turn a set or a date into a list or a text.
        packed: bytes = msgpack.packb(dict(metadata), default=as_plain)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"cannot send this value: {error}") from None
    return packed


def _refuse_if_far_too_large(metadata: Mapping[Any, Any]) -> None:
    """Packing it first could take any amount of time and memory.

    So walk it one level at a time, and count a byte for each item and each character.
    """
    level: list[Any] = [metadata]
    least_bytes = 0
    for _ in range(MAX_METADATA_DEPTH + 1):
        least_bytes += sum(map(len, level))
        _check_size(least_bytes)
        containers = (each for each in level if not isinstance(each, str | bytes))
        level = [
            item
            for each in containers
            for item in (each.values() if isinstance(each, Mapping) else each)
            if isinstance(item, Mapping | list | tuple | str | bytes)
        ]
        if not level:
            return
    raise InvalidRequestError(_NOT_PLAIN)


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_METADATA_BYTES:
        raise InvalidRequestError(
            f"metadata takes at least {nbytes:,} bytes, over the limit of "
            f"{format_size(MAX_METADATA_BYTES)}; put large values in the tree"
        )


def unpack(packed: bytes) -> dict[str, Any]:
    metadata: dict[str, Any] = msgpack.unpackb(packed, strict_map_key=False)
    return metadata


def check(packed: bytes) -> bytes:
    """Refuse metadata that would break the listing of every other entry."""
    _check_size(len(packed))
    try:
        metadata = unpack(packed)
    except (ValueError, TypeError):
        metadata = None
    if not (isinstance(metadata, dict) and _is_plain(metadata, MAX_METADATA_DEPTH)):
        raise InvalidRequestError(_NOT_PLAIN)
    return packed


def _is_plain(value: object, depth: int) -> bool:
    if isinstance(value, dict):
        return all(type(key) in (str, int) for key in value) and _is_plain([*value.values()], depth)
    if isinstance(value, list):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(value, int | float | str | bytes)
