"""A sample's form in the cache: itself, or a list of a mark, its files' stamps and the sample."""

import functools
import pickle
from typing import Any

import msgpack

from shmtensor._items.codecs import Coder
from shmtensor._items.images import Images
from shmtensor._tree import labels
from shmtensor.errors import InvalidRequestError

# These are in stored data, and so can never change.
_STAMPED = b"\0shmtensor sample"
_PACKED = b"\0shmtensor packed"  # the sample is given as msgpack's bytes
_IMAGE = b"\0shmtensor image"

_SCALARS = frozenset([type(None), bool, int, float, str, bytes])
_IMAGES = Images()


def wrap(sample: Any, stamps: list[bytes]) -> Any:
    if _is_mostly_numbers(sample):
        # A record is made by visiting each item in Python, which for a row of tokens takes many
        # times as long as reading the row did.
        try:
            return [_PACKED, stamps, msgpack.packb(sample, strict_types=True)]
        except (TypeError, ValueError, OverflowError):
            pass
    return [_STAMPED, stamps, sample] if stamps or _is_wrapped(sample) else sample


def stamps_of(value: Any) -> list[bytes]:
    return value[1] if _is_wrapped(value) else []


def unwrap(value: Any) -> Any:
    if not _is_wrapped(value):
        return value
    mark, _, sample = value
    try:
        return msgpack.unpackb(sample, strict_map_key=False) if mark == _PACKED else sample
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidRequestError(f"a sample is malformed ({error}); clear its cache") from None


def _is_wrapped(value: Any) -> bool:
    if type(value) is not list or len(value) != 3:
        return False
    return type(value[0]) is bytes and value[0] in (_STAMPED, _PACKED)


def _is_mostly_numbers(sample: Any) -> bool:
    """Whether it is a dict of scalars and of lists that begin with one, and has such a list."""
    if type(sample) is not dict:
        return False
    has_list = False
    for value in sample.values():
        while type(value) is list and value:
            has_list = True
            value = value[0]
        if type(value) not in _SCALARS and type(value) is not list:
            return False
    return has_list


def with_whole_images(coder: Coder) -> Coder:
    """A codec is asked for images too, and pickle keeps only the current frame of one."""
    return Coder(functools.partial(_dumps, coder), functools.partial(_loads, coder))


def _dumps(coder: Coder, value: Any) -> Any:
    is_ours = _IMAGES.matches(value) and type(value).__module__.startswith(("PIL.", "shmtensor."))
    if is_ours and (coder.dumps is pickle.dumps or _IMAGES.count_frames(value) > 1):
        plain, details = _IMAGES.split(value)
        return [_IMAGE, plain, labels.pack(details)]
    return coder.dumps(value)


def _loads(coder: Coder, data: Any) -> Any:
    if type(data) is list and data and type(data[0]) is bytes and data[0] == _IMAGE:
        return _IMAGES.join(data[1], labels.unpack(data[2]))
    return coder.loads(data)
