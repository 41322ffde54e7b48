"""Our uses of private parts of torch's modules and compilers. Tests fail if torch changes one."""

import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import TorchDispatchMode

from shmtensor._tree.needs import CHECKPOINTED, WRAPPED
from shmtensor._tree.needs import unwrapped_name as unwrapped_name

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_INERT = {bool, int, float, str, set, type(None)}  # most of a module's attributes


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children` would give a module that has two names only once."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What DistributedDataParallel, DataParallel, torch.compile or a checkpoint wrapper wraps."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return cast(nn.Module, module.module)
    return next((module._modules[name] for name in WRAPPED if name in module._modules), None)


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return CHECKPOINTED in module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the buffer is in the module's state dict."""
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def saving_code(root: nn.Module) -> Iterator[object]:
    """The functions that `state_dict` may run."""
    registries = ("_state_dict_pre_hooks", "_state_dict_hooks")
    return _code(root, ("state_dict", "_save_to_state_dict"), registries)


def loading_code(root: nn.Module) -> Iterator[object]:
    """The functions that `load_state_dict` may run."""
    registries = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    return _code(root, ("load_state_dict", "_load_from_state_dict"), registries)


def _code(root: nn.Module, methods: Sequence[str], registries: Sequence[str]) -> Iterator[object]:
    parts = list(root.modules())
    classes = {base for kind in set(map(type, parts)) for base in kind.__mro__}
    for owner in (*classes, *parts):
        yield from (vars(owner)[name] for name in methods if name in vars(owner))
    for part in parts:
        for registry in registries:
            for hook in vars(part).get(registry, {}).values():
                yield hook.hook if type(hook).__name__ == "_WrappedHook" else hook


def dropped_keys(module: nn.Module) -> Collection[str]:
    """Patterns of the keys in old checkpoints that a transformers or diffusers model ignores."""
    name = "_keys_to_ignore_on_load_unexpected"
    return vars(module).get(name) or getattr(type(module), name, None) or ()


class InterceptedWrites(TorchDispatchMode):
    """Inside, this thread's operations go to `intercept(written, run, is_copy_of)`.

    `written` has the tensors that the operation writes to. `run()` carries it out, and
    `run(old, new)` does so with one of those replaced. `is_copy_of` is the source of a `copy_`.
    """

    def __init__(self, intercept: Callable[[list[Tensor], Callable[..., Any], object], Any]):
        super().__init__()  # type: ignore[no-untyped-call]
        self._intercept = intercept

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would otherwise import its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = func._schema.arguments
        options = kwargs or {}
        given = dict(zip((each.name for each in declared), args, strict=False)) | options
        written: list[Any] = []
        for each in declared:
            if each.alias_info and each.alias_info.is_write:
                value = given.get(each.name)
                written += value if isinstance(value, list | tuple) else [value]

        def run(old: object = None, new: object = None) -> Any:
            def swapped(value: object) -> object:
                if isinstance(value, list):
                    return list(map(swapped, value))
                return new if value is old else value

            return func(*map(swapped, args), **{k: swapped(v) for k, v in options.items()})

        source = args[1] if func is torch.ops.aten.copy_.default else None
        return self._intercept([each for each in written if each is not None], run, source)


def packed_attributes(module: nn.Module) -> list[str]:
    """Where quantized layers keep their weights."""
    names = dict.fromkeys([*vars(module), "_packed_params", "_packed_weight", "param"])
    return [name for name in names if type(getattr(module, name, None)) is torch.ScriptObject]


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that may lead to a tensor, outside the module's registries of them."""
    if isinstance(module, torch.jit.ScriptModule):
        listed = cast(Any, torch._C)._jit_debug_module_iterators(module._c)["named_attributes"]
        return {
            name: value
            for name, value in listed
            if isinstance(value, Tensor | list | tuple | dict)
            and not (name in module._parameters or name in module._buffers)
        }
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) not in _INERT
        and name not in _REGISTRIES
        and (not isinstance(value, dict) or len(value))
    }


def set_plain_attribute(module: nn.Module, name: str, value: Any) -> None:
    """Unlike `setattr`, this does not register a Parameter."""
    if isinstance(module, torch.jit.ScriptModule):
        cast(Any, module._c).setattr(name, value)
    else:
        vars(module)[name] = value


def is_frozen(module: nn.Module) -> bool:
    """Whether `torch.jit.freeze` has turned its weights into constants of its code."""
    script = isinstance(module, torch.jit.ScriptModule)
    return script and not cast(Any, module._c).hasattr("training")


def script_constants(module: nn.Module) -> Iterator[Tensor]:
    """The tensors that tracing or freezing has written into a ScriptModule's code."""
    if isinstance(module, torch.jit.ScriptModule):
        compiled: Any = module._c
        for name in compiled._method_names():
            for node in compiled._get_method(name).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "TensorType":
                    yield node.output().toIValue()


def remove_pre_hooks(module: nn.Module, kind: type) -> None:
    """Remove the forward pre-hooks of one class, for which we have no handles."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, kind):
            del module._forward_pre_hooks[key]


def weight_hooks(module: nn.Module) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Each attribute that one of torch's hooks computes before a forward, and how it does so."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            yield hook.name, partial(hook.compute_weight, module)
        elif isinstance(hook, SpectralNorm):
            yield hook.name, partial(hook.compute_weight, module, do_power_iteration=False)
        elif isinstance(hook, prune.BasePruningMethod):
            yield hook._tensor_name, partial(hook.apply_mask, module)


def is_rnn_weight_list(module: nn.Module, attribute: str) -> bool:
    """Whether this is the list in which an RNN has its parameters a second time."""
    return attribute == "_flat_weights" and isinstance(module, nn.RNNBase)


def accept_rnn_weights(module: nn.RNNBase) -> None:
    """List an RNN's new weights, and tell it that they are the ones that it had.

    Otherwise its next forward notices the change, and cuDNN flattens them into a private copy.
    """
    weights = [getattr(module, name, None) for name in module._flat_weights_names]
    module._flat_weights = weights
    module._flat_weight_refs = [None if each is None else weakref.ref(each) for each in weights]


def clear_parametrization_cache() -> None:
    parametrize._cache.clear()


def unfreeze(weights: Collection[Tensor]) -> bool:
    """Whether Inductor may have made constants of these weights. Takes its marks off them."""
    if "torch._inductor.freezing" not in sys.modules:
        return False
    marks = [vars(weight).pop("_is_frozen_param", False) for weight in weights]
    return any(marks) or "torch._inductor.freezing_utils" not in sys.modules  # 2.6 leaves no mark


def drop_frozen_constants() -> None:
    """Inductor keeps each module that it has generated, with the constants as its globals."""
    sys.modules["torch._inductor.codecache"].PyCodeCache.cache_clear()
    for name in list(sys.modules):
        if name.startswith("torch._inductor.runtime.compile_tasks."):
            del sys.modules[name]


def breaking_the_graph(function: Callable[..., None]) -> Callable[..., None]:
    """As `torch.compiler.disable`, but the compiler is imported only at the first call."""
    return cast(Callable[..., None], cast(Any, torch)._disable_dynamo(function))
