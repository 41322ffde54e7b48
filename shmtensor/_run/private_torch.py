"""The private parts of torch that `run` relies on. Its tests fail if torch changes one."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from shmtensor._models.uncompiled import never_compiled

WEIGHT_TABLES = ("_parameters", "_buffers")  # where `Module.__getattr__` finds a module's weights

_C: Any = torch._C
_SCRIPT_METHOD: Any = getattr(_C, "ScriptMethod", None)
_script_call: Any = _SCRIPT_METHOD and vars(_SCRIPT_METHOD)["__call__"]


def is_tracing() -> bool:
    """Whether torch is recording or transforming this thread's operations, as it would ours."""
    return bool(
        torch.compiler.is_compiling()
        or _C._get_tracing_state()
        or _C._len_torch_dispatch_stack()
        or _C._functorch.peek_interpreter_stack()
    )


def children(module: Module) -> list[Module]:
    """Unlike `module.children()`, this is safe on a module that another thread is building."""
    attributes = vars(module)
    traced = attributes.get("_actual_script_module")  # a traced module only wraps this one
    found = [*attributes.get("_modules", {}).values(), traced]
    return [child for child in found if child is not None]


def own_parameters(module: Module) -> Any:
    """The module's table of parameters, without those of its children."""
    return vars(module).get("_parameters", {})


def script_id(module: Module) -> int | None:
    """For a TorchScript module, the number that `watch_script_calls` gives for its methods."""
    is_script = _SCRIPT_METHOD and isinstance(module, torch.jit.ScriptModule)
    return hash(vars(module)["_c"]) if is_script and "_c" in vars(module) else None


def watch_script_calls(notify: Callable[[int], None] | None) -> None:
    """Call `notify` before each TorchScript method, with its module's id. None ends that."""
    if notify is None:
        _SCRIPT_METHOD.__call__ = _script_call
        return

    @never_compiled
    def __call__(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        notify(hash(method.owner))
        return _script_call(method, *args, **kwargs)

    _SCRIPT_METHOD.__call__ = __call__


def watch_compiled_calls(notify: Callable[[], None] | None) -> None:
    """Call `notify` before each compiled function checks its guards. None ends that.

    It does nothing until the program has imported torch's compiler.
    """
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    current = getattr(frames, "_callback_from_stance", None)
    if current is None:
        return
    original = getattr(current, "unwatched", current)
    if notify is None:
        frames._callback_from_stance = original
    elif current is original:

        @never_compiled
        def callback_from_stance(callback: object) -> object:
            if callback is not None:  # None is for a function that must not be compiled
                notify()
            return original(callback)

        vars(callback_from_stance)["unwatched"] = original
        frames._callback_from_stance = callback_from_stance


def watch_compilations(notify: Callable[[], None]) -> None:
    """Call `notify` before each trace by torch's compiler, which the program must have imported.

    That includes those of `torch.export`, which are not part of any compiled call.
    """
    graph = sys.modules["torch._dynamo.output_graph"].OutputGraph
    original = graph.__init__

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        notify()
        original(*args, **kwargs)

    graph.__init__ = __init__
