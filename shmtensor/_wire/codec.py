"""Between the typed messages and their bytes. On the wire, each message is one msgpack map.

A reader ignores the fields that it does not know, so one frame can hold several messages, such as
an envelope and a command.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from shmtensor.errors import InvalidRequestError

T = TypeVar("T")

fields_of = msgspec.structs.asdict


def as_plain(value: Any) -> Any:
    """The built-in value that a NumPy scalar, or an instance of a subclass, stands for."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"{value!r:.80} is not plain data (None, bool, number, str, bytes, list, dict)")


_encoder = msgspec.msgpack.Encoder(enc_hook=as_plain)
_decoder_for: Callable[[Any], Any] = functools.cache(msgspec.msgpack.Decoder)


def encode(message: object) -> bytes:
    """Raises `InvalidRequestError` for a value that msgpack cannot hold."""
    try:
        return _encoder.encode(message)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"cannot send this value: {error}") from None


def decode(frame: bytes, kind: type[T]) -> T:
    """Read the fields that `kind` has, and check their types. One frame may be read as several."""
    try:
        message: T = _decoder_for(kind).decode(frame)
    except msgspec.ValidationError as error:
        # The message ends with the field, as in "at `$.idle_ttl`". A command's fields have the
        # names of the arguments that they come from, so it tells a user which one is wrong.
        raise InvalidRequestError(str(error)[:300]) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the message is not valid msgpack: {error!s:.120}") from None
    return message
