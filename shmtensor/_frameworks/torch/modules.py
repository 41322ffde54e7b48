"""A module's parameters and buffers by name, and pointing them at other tensors."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shmtensor._frameworks.torch import private
from shmtensor.errors import DeviceError, InvalidRequestError

Model = nn.Module | Mapping[str, Any]

_MAX_NAMED = 5


class TensorSlot(NamedTuple):
    owner: nn.Module
    attribute: str
    tensor: Tensor
    is_parameter: bool


def submodules(model: Model) -> dict[str, nn.Module]:
    """Every module, by its tensors' prefix. DDP and torch.compile add nothing to the names."""
    found = dict(pair for prefix, root in _roots("", model) for pair in _descend(prefix, root))
    if not found:
        raise InvalidRequestError(
            f"expected a torch module, or a dict with some in it, not this {type(model).__name__}"
        )
    return found


def _roots(prefix: str, value: object) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules in a value. Other things, such as a tokenizer, are passed over."""
    if isinstance(value, nn.Module):
        yield prefix, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _roots(f"{prefix}{key}.", item)


def _descend(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if (inner := private.wrapped_module(module)) is not None:
        yield from _descend(prefix, inner)
        return
    yield prefix, module
    for name, child in private.children(module):
        yield from _descend(f"{prefix}{name}.", child)


def slots(model: Model) -> dict[str, TensorSlot]:
    """Every parameter and buffer by name, even the buffers that `state_dict()` leaves out."""
    return _slots(submodules(model))


def _slots(parts: dict[str, nn.Module]) -> dict[str, TensorSlot]:
    found = {}
    for prefix, module in parts.items():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found[prefix + name] = TensorSlot(module, name, parameter, True)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            found[prefix + name] = TensorSlot(module, name, buffer, False)
    return found


def named_tensors(model: Model) -> dict[str, Tensor]:
    return {name: slot.tensor for name, slot in slots(model).items()}


def repacked(model: Model) -> list[str]:
    """Weights that torch keeps in a form of its own, in neither parameters nor buffers."""
    names = []
    for prefix, module in submodules(model).items():
        names += [prefix + name for name in private.packed_attributes(module)]
        if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
            names.append(f"{prefix}<the constants of a frozen module>")
    return names


def refuse_repacked(model: Model) -> None:
    if names := repacked(model):
        raise InvalidRequestError(
            f"torch keeps {_listing(names)} in a private form, which cannot be shared; pass "
            "keep_private=True to leave a copy of those in each process, and share the rest"
        )


def match(
    model: Model, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, nn.Module], dict[str, TensorSlot]]:
    """The submodules and their slots, if every slot has a tensor that fits."""
    found = _slots(parts := submodules(model))
    if problems := _mismatches(parts, found, tensors):
        raise InvalidRequestError("; ".join(problems))
    return parts, found


def bind(model: Model, tensors: Mapping[str, Tensor]) -> None:
    """Point every parameter and buffer at its tensor. If any cannot be, change none."""
    parts, found = match(model, tensors)
    parameters: dict[int, Tensor] = {}  # by their tensor's id, since tied names have one tensor
    reused: set[int] = set()
    replaced: dict[int, Tensor] = {}  # by the old tensor's id
    for name, slot in found.items():
        tensor, old = tensors[name], slot.tensor
        if slot.is_parameter and id(tensor) not in parameters:
            # Keep the same Parameter object if possible, since optimizers, hooks and compiled code
            # may refer to it.
            if id(old) not in reused and _can_repoint(old, tensor):
                reused.add(id(old))
                old.data, old.grad = tensor, old.grad if old.dtype == tensor.dtype else None
                parameters[id(tensor)] = old
            else:
                parameters[id(tensor)] = parameter_like(old, tensor)
        replaced[id(old)] = parameters[id(tensor)] if slot.is_parameter else tensor
        if replaced[id(old)] is not old:
            with empty_parameters(False):
                setattr(slot.owner, slot.attribute, replaced[id(old)])
    for module in parts.values():
        for name, value in private.plain_attributes(module).items():
            vars(module)[name] = _with_replaced(value, replaced)
        private.accept_rnn_weights(module)


def _with_replaced(value: Any, replaced: dict[int, Tensor]) -> Any:
    """A module may also keep a parameter or a buffer in a plain list, which must follow it."""
    if isinstance(value, Tensor):
        return replaced.get(id(value), replaced.get(id(_emptied.get(value)), value))
    if type(value) is tuple and any(isinstance(item, Tensor) for item in value):
        return tuple(_with_replaced(list(value), replaced))
    if type(value) in (list, dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, Tensor):
                value[key] = _with_replaced(item, replaced)
    return value


def _can_repoint(old: Tensor, new: Tensor) -> bool:
    return all(
        each.device == new.device
        and each.layout == torch.strided
        and not (each.is_quantized or each.is_inference())
        for each in (old, new)
    )


def parameter_like(old: Tensor, tensor: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(tensor, old.requires_grad)
    vars(parameter).update(vars(old))
    return parameter


def _mismatches(
    parts: dict[str, nn.Module], found: dict[str, TensorSlot], tensors: Mapping[str, Tensor]
) -> list[str]:
    problems: dict[str, list[str]] = {
        "the entry lacks {}": [name for name in found if name not in tensors],
        "the module lacks {}": [str(name) for name in tensors if name not in found],
        "{} would stay on the meta device; register it as a buffer or a submodule, or build the "
        "module with its data": list(_meta_attributes(parts, found)),
    }
    first_names: dict[tuple[int, str], str] = {}
    for name, slot in found.items():
        if name in tensors:
            first = first_names.setdefault((id(slot.owner), slot.attribute), name)
            if tensors[first] is not tensors[name]:
                problem = f"{name} (the same module as {first}, but another tensor in the entry)"
                problems.setdefault("they differ in {}", []).append(problem)
            elif difference := _difference(name, slot.tensor, tensors[name]):
                problems.setdefault("they differ in {}", []).append(f"{name} ({difference})")
    return [text.format(_listing(names)) for text, names in problems.items() if names]


def _difference(name: str, old: Tensor, new: Tensor) -> str | None:
    if type(old) not in (Tensor, nn.Parameter):
        return f"a {type(old).__name__} in the module, whose own state the entry lacks"
    if old.device.type not in ("cpu", "meta") and old.device != new.device:
        raise DeviceError(f"{name} is on {old.device} in the module, and {new.device} in the entry")
    if old.shape != new.shape:
        return f"{tuple(old.shape)} in the module, {tuple(new.shape)} in the entry"
    if old.dtype != new.dtype and not (old.is_floating_point() and new.is_floating_point()):
        return f"{old.dtype} in the module, {new.dtype} in the entry"
    return None


def _meta_attributes(parts: dict[str, nn.Module], found: dict[str, TensorSlot]) -> Iterator[str]:
    """The plain attributes that hold a tensor on the meta device.

    Binding would leave them without data, and the model could give wrong outputs with no error.
    """
    registered = {id(slot.tensor) for slot in found.values()}

    def is_left(item: object) -> bool:
        if isinstance(item, nn.Module):
            return any(map(is_left, [*item.parameters(), *item.buffers()]))
        return isinstance(item, Tensor) and item.is_meta and id(item) not in registered

    for prefix, module in parts.items():
        for name, value in private.plain_attributes(module).items():
            items = value.values() if type(value) is dict else value
            if any(map(is_left, items if type(value) in (list, tuple, dict) else [value])) and not (
                # weight_norm, spectral_norm and pruning work these out again before each forward.
                hasattr(module, f"{name}_g") or hasattr(module, f"{name}_orig")
            ):
                yield prefix + name


def before_each_forward(model: Model, check: Callable[..., None]) -> None:
    """Add a hook, replacing any earlier one of its type. A ScriptModule cannot take hooks."""
    for _, root in _roots("", model):
        if not isinstance(root, torch.jit.ScriptModule):
            private.remove_pre_hooks(root, type(check))
            root.register_forward_pre_hook(check)


def habits(model: Model) -> dict[str, list[str]]:
    """Which modules are in training mode and which tensors need gradients, for a skeleton."""
    training = [key for key, each in submodules(model).items() if getattr(each, "training", False)]
    learning = [name for name, slot in slots(model).items() if slot.tensor.requires_grad]
    return {"training": training, "requires_grad": learning}


def take_habits(model: Model, taken: dict[str, list[str]]) -> None:
    training, learning = set(taken["training"]), set(taken["requires_grad"])
    for key, module in submodules(model).items():
        module.training = key in training
    for name, slot in slots(model).items():
        if slot.is_parameter:
            slot.tensor.requires_grad_(name in learning)


def refuse_extra_state(model: Model) -> None:
    stateful = [
        f"{prefix}_extra_state"
        for prefix, module in submodules(model).items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    ]
    if stateful:
        raise InvalidRequestError(
            f"a skeleton would lack {_listing(stateful)}, which an entry does not hold; use "
            "get_or_create_module() without skeleton=, so that each caller loads its own"
        )


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


_emptying = threading.local()
_emptied = WeakIdKeyDictionary()  # each parameter's stand-in on meta, so that ties hold


@contextlib.contextmanager
def empty_parameters(on: bool = True) -> Iterator[None]:
    outer, _emptying.on = getattr(_emptying, "on", False), on
    try:
        yield
    finally:
        _emptying.on = outer


def _on_new_parameter(module: nn.Module, name: str, parameter: Tensor) -> Tensor | None:
    if (
        not getattr(_emptying, "on", False)
        or type(parameter) is not nn.Parameter
        or parameter.is_meta
    ):
        return None
    if parameter not in _emptied:
        _emptied[parameter] = parameter_like(parameter, parameter.detach().to("meta"))
    replacement: Tensor = _emptied[parameter]
    return replacement


# The hook stays registered for good, and a thread-local flag turns it on. Adding or removing it
# each time would break another thread that is running torch's hooks just then.
nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)  # type: ignore[arg-type]
