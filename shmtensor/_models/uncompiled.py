"""Keeping our own functions out of the graphs that `torch.compile` makes of a program."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C


def never_compiled(function: F) -> F:
    """A decorator: `torch.compile` makes no graph of this function, nor of those that it calls.

    Unlike `torch.compiler.disable`, it imports nothing, and causes no graph break.
    """
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:  # torch 2.6
        frames.skip_code(function.__code__)
    return function
