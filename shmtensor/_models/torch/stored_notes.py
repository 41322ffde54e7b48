"""Reading the JSON that a model's publisher has noted in the manifest."""

import json
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from shmtensor.errors import InvalidRequestError

_T = TypeVar("_T")


def read_note(notes: Mapping[str, str], name: str, kind: type[_T]) -> _T:
    """A missing note counts as empty. A damaged one raises, since ignoring it may be unsafe."""
    try:
        return msgspec.convert(json.loads(notes.get(name, "{}")), kind)
    except (msgspec.ValidationError, ValueError, RecursionError):
        raise InvalidRequestError(
            f"the entry's record of {name} is damaged; publish the model again with put_module()"
        ) from None
