"""The wire protocol's messages and limits, with no I/O. `docs/protocol.md` describes it."""

import os
import sys
from typing import Any

import msgpack

from shmtensor import errors
from shmtensor.errors import InvalidRequestError
from shmtensor.sizes import MIB, format_size

VERSION = 1

MAX_MESSAGE_BYTES = 64 * MIB
MAX_METADATA_BYTES = MIB
MAX_METADATA_DEPTH = 32
MAX_NAME_LENGTH = 255
MAX_SEGMENTS = 8192  # of one version

Message = dict[str, Any]


def new_id() -> str:
    """An id for a request, and so for the lease or the version that the request begins."""
    return os.urandom(12).hex()


def segment_size(nbytes: int, device: str) -> int:
    """A GPU's handle exposes a whole allocator block, and torch packs small storages into one."""
    return nbytes if device == "cpu" else max(nbytes + -nbytes % (2 * MIB), 10 * MIB)


def _plain(value: Any) -> Any:
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
        return value.item()
    raise TypeError(f"{value!r:.80} is not plain data (None, bool, number, str, bytes, list, dict)")


def encode(message: Message) -> bytes:
    try:
        frame: bytes = msgpack.packb(message, default=_plain)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"cannot send this value: {error}") from None
    return frame


def decode(frame: bytes) -> Message:
    try:
        message = msgpack.unpackb(frame)
    except (ValueError, TypeError, MemoryError) as error:
        raise InvalidRequestError(f"the message is not valid msgpack: {error!r:.120}") from None
    if not isinstance(message, dict):
        raise InvalidRequestError(f"a message must be a map, not {type(message).__name__}")
    return message


def encode_error(error: errors.ShmTensorError) -> Message:
    return {"error": type(error).__name__, "message": str(error)}


def raise_if_error(reply: Message) -> None:
    if "error" in reply:
        raise errors.BY_NAME.get(reply["error"], errors.ShmTensorError)(reply["message"])


def check_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidRequestError(
            f"a name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}"
        )
    return name


def decode_metadata(packed: bytes) -> dict[str, Any]:
    metadata: dict[str, Any] = msgpack.unpackb(packed, strict_map_key=False)
    return metadata


def check_metadata(packed: bytes) -> bytes:
    """Refuse metadata that would break the listing of every other entry."""
    if len(packed) > MAX_METADATA_BYTES:
        raise InvalidRequestError(
            f"metadata takes {format_size(len(packed))}, over the limit of "
            f"{format_size(MAX_METADATA_BYTES)}; put large values in the tree"
        )
    try:
        metadata = decode_metadata(packed)
    except (ValueError, TypeError):
        metadata = None
    if not (isinstance(metadata, dict) and _is_plain(metadata, MAX_METADATA_DEPTH)):
        raise InvalidRequestError(
            "metadata must be a dict of plain data with str or int keys, "
            f"at most {MAX_METADATA_DEPTH} levels deep"
        )
    return packed


def _is_plain(value: object, depth: int) -> bool:
    if isinstance(value, dict):
        return all(type(key) in (str, int) for key in value) and _is_plain([*value.values()], depth)
    if isinstance(value, list):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(value, int | float | str | bytes)
