"""What a thread is in the middle of, judged by the names of the functions on its stack.

No frame's variables are read: Python would keep a copy of them, and so keep tensors alive.
"""

import dis
import sys
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import CodeType, FrameType

_COMPUTING = {"forward", "_call_impl"}
_LOADING = {"__init__", "__setstate__", "_apply", "load_state_dict", "from_pretrained"}
_READING = {"on_read", "__getitem__", "__getattr__"}  # between a reader of a weight and us
_ITEM_STORES = {dis.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE")}


def is_computing() -> bool:
    """Whether this thread is in a call to a model, and is not making a new one inside that call."""
    for frame in _frames(sys._getframe(1)):
        if frame.f_code.co_name in _COMPUTING:
            return True
        if _is_loading(frame):
            return False
    return False


def is_in_a_method_that_only_reads() -> bool:
    """Whether a weight is being read by a method such as `encode(self, x)`.

    One that loads or merges weights writes in place, or is called by a method that does. And one
    that takes no input, such as a `device` property, computes nothing.
    """
    frames = list(_frames(sys._getframe(1)))
    readers = dropwhile(lambda code: code.co_name in _READING, (each.f_code for each in frames))
    methods = list(takewhile(lambda code: code.co_varnames[:1] == ("self",), readers))
    if not methods or methods[0].co_argcount < 2:
        return False
    return not (any(map(_may_write, methods)) or any(map(_is_loading, frames)))


def _may_write(code: CodeType) -> bool:
    in_place = [name for name in code.co_names if name.endswith("_") and not name.endswith("__")]
    stores_items = not _ITEM_STORES.isdisjoint(code.co_code[::2])
    return bool(in_place) or stores_items or "data" in code.co_names


def is_in_compiled_function() -> bool:
    """Whether this thread is in a part of such a function that the compiler has left to Python."""
    files = (frame.f_code.co_filename for frame in _frames(sys._getframe(1)))
    return "torch._dynamo" in sys.modules and any(map(_is_compiler, files))


def _is_compiler(file: str) -> bool:
    return file.endswith("/torch/_dynamo/eval_frame.py")


def is_loading(thread: int) -> bool:
    """Whether that thread is making a module, or changing its weights."""
    return any(map(_is_loading, _frames(sys._current_frames().get(thread))))


def _is_loading(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name == "__init__":
        return "__init__" in code.co_names  # a module's constructor calls that of its base class
    return code.co_name in _LOADING


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
