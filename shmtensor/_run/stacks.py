"""What a thread is in the middle of, judged by the names of the functions on its stack.

No frame's variables are read: Python would keep a copy of them, and so keep tensors alive.
"""

import sys
from collections.abc import Iterator
from types import FrameType

_COMPUTING = {"forward", "_call_impl"}
_LOADING = {"__init__", "__setstate__", "_apply", "load_state_dict", "from_pretrained"}


def is_computing() -> bool:
    """Whether this thread is in a call to a model, and is not making a new one inside that call."""
    for frame in _frames(sys._getframe(1)):
        if frame.f_code.co_name in _COMPUTING:
            return True
        if _is_loading(frame):
            return False
    return False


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
