"""Between the typed messages and their bytes. On the wire, each message is one msgpack map.

A reader ignores the fields that it does not know, so a later release may add some.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from shmtensor.errors import InvalidRequestError

T = TypeVar("T")

fields_of = msgspec.structs.asdict


def as_plain(value: Any) -> Any:
    """The built-in value that a NumPy scalar, or an instance of a subclass, stands for."""
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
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
    try:
        return _encoder.encode(message)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"cannot send this value: {error}") from None


def decode(frame: bytes, kind: type[T]) -> T:
    """Read the fields that `kind` has, and check their types. One frame may be read as several."""
    try:
        message: T = _decoder_for(kind).decode(frame)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(_in_plain_words(str(error))) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the message is not valid msgpack: {error!s:.120}") from None
    return message


# What msgspec says, and how we put it to a user, who knows the field as an argument of a call.
_WORDINGS = {
    r"Expected `object`, got `(\w+)`": r"a message must be a map, not \1",
    r"Expected `str`, got `(\w+)` - at `key` in .*": r"a message's keys must be str, not \1",
    r"Object missing required field `(\w+)`.*": r"the request has no '\1'",
    r"Expected `(.+?)(?: \| null)?`, got `(\w+)` - at `\$\.(.+)`": r"\3 must be \1, not \2",
    r"Expected `\w+` [<>].* - at `\$\.(.+)`": r"\1 must be finite and not negative",
    r"Expected `str` of length <= (\d+) - at `\$\.(.+)`": r"\2 must be at most \1 characters long",
}


def _in_plain_words(complaint: str) -> str:
    for pattern, wording in _WORDINGS.items():
        if match := re.fullmatch(pattern, complaint):
            return match.expand(wording)
    return complaint[:300]
