"""What becomes of an item that its reader cannot decode."""

import contextlib
import re
import traceback
from types import CodeType

import numpy as np

from shmtensor._items import messages, records
from shmtensor._items.codecs import Coder
from shmtensor._items.items import HEAD
from shmtensor._items.receiver import Use
from shmtensor._os import limits
from shmtensor.errors import OutOfSpaceError, ShmTensorError

# Errors that tell of the reader and not of the item, which another may well decode.
_READERS_FAULTS = (messages.WrongCodecError, ImportError, MemoryError, OutOfSpaceError)
_NO_SUCH_CLASS = re.compile(r"Can't get attribute |module '.*' has no attribute ")  # from pickle


def takes_item(error: Exception, use: Use, coder: Coder | None) -> bool:
    """Whether the item must leave with this error, since it would block all later ones for ever.

    If so, the error gets all that can be read of it, as `item`.
    """
    limits.refuse(error)  # decoding may import a module, or open a file
    lacks_class = isinstance(error, AttributeError) and _NO_SUCH_CLASS.match(str(error))
    if lacks_class or isinstance(error, _READERS_FAULTS) or not _comes_again(error, use, coder):
        return False
    error.add_note("The item cannot be decoded, and the next get will go past it.")
    start, stop = HEAD.unpack_from(use)
    data = np.frombuffer(use, np.uint8)
    with contextlib.suppress(ShmTensorError):  # the record itself is damaged
        vars(error)["item"] = records.decode(data.data[start:stop], data, lambda coded: coded)
        error.add_note("It is this error's `item`, with each coded object as dumps() gave it.")
    return True


def _comes_again(error: Exception, use: Use, coder: Coder | None) -> bool:
    """A signal handler may raise any error. Only the item's own comes again from the same place."""
    try:
        messages.unpack(use, coder)
    except Exception as again:
        return type(again) is type(error) and _places(again) == _places(error)
    return False


def _places(error: Exception) -> list[tuple[CodeType, int]]:
    """The lines that the error has come through, below the function that caught it."""
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][1:]
