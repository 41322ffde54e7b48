"""Hearing of a write to a marked tensor before torch makes it, at no cost to other tensors.

The mark is a key of torch's dispatcher. Views, `.data` and `detach()` inherit it, and results do
not. Each operator that writes to an argument gets a kernel of ours for that key, and all others
pass it by. So it does not matter whether the call comes from Python, TorchScript or C++. A kernel
that is launched with a bare address, as Triton's are, goes unheard.

The key is the one with which `vmap` intercepts random operators. It is the only one that does
nothing by default, and that torch overlooks when it asks for a tensor's type, as `new_tensor` does.
Inside `vmap`, torch's own kernels still run.

torch's copy-on-write storages would not do: they take each `data_ptr()` for a write, so a compiled
model would share nothing.

All of this is private to torch. Its tests fail if torch changes it.
"""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shmtensor._models.torch import views
from shmtensor._models.uncompiled import never_compiled
from shmtensor._os.unpatched import RLock

Listener = Callable[[list[Tensor], str], None]

_C: Any = torch._C
_OPS: Any = torch._ops
_KEY_NAME = "FuncTorchVmapMode"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_MARK = _C.DispatchKeySet(_KEY)
_WORDS = 22  # of a tensor's C++ object, among which are its keys
# By their schemas these write, but they leave the bytes alone.
_NO_WRITES = {"record_stream", "requires_grad_", "set_", "set_data", "retain_grad", "rename_"}
_SET_TO_TENSOR = "aten::set_.source_Tensor"  # it makes a view that does not inherit the mark

writing = RLock()  # is held during each write to a marked tensor

_seen: set[str] = set()  # the names of the operators that we have looked at


def is_possible() -> bool:
    """Whether this torch has all that the barrier needs."""
    return hasattr(torch.library, "get_kernel") and _keys_offset() is not None


def mark(tensor: Tensor) -> None:
    """A subclass is marked inside and out, since torch turns the key off while its code runs."""
    for inner in _inner_tensors(tensor):
        mark(inner)
    offset = _keys_offset()
    assert offset is not None
    ctypes.c_uint64.from_address(tensor._cdata + offset).value |= _MARK.raw_repr()


def install(listener: Listener) -> None:
    """Call `listener` with the marked tensors that an operator is about to write to, and its name.

    Call this before `mark`. A later call adds the operators that have been defined since.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel takes another's place
        for name in set(_C._dispatch_get_all_op_names()) - _seen:
            with contextlib.suppress(RuntimeError):  # it has a kernel, but no schema yet
                _intercept(name, listener)
                _seen.add(name)
    # Such operators as `torch.cond` are dispatched in Python, and refuse a key that is new to them.
    passed_by = _OPS._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    if _KEY not in passed_by:
        passed_by.append(_KEY)
        for operator in _OPS._higher_order_ops.values():
            operator.fallthrough(_KEY)


def _intercept(name: str, listener: Listener) -> None:
    qualified, _, overload = name.partition(".")
    namespace, _, short = qualified.partition("::")
    schema = _C._dispatch_find_schema_or_throw(qualified, overload).schema()
    written = _written_arguments(schema)
    is_for_vmap = _C._dispatch_has_kernel_for_dispatch_key(name, _KEY_NAME)
    # These may call an operator that writes, with a number in a form that Python cannot pass on.
    wraps_a_number = namespace == "aten" and overload.startswith("Scalar")
    if not (written or is_for_vmap or wraps_a_number):
        return
    operator = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    changes_only_the_view = torch.Tag.inplace_view in operator.tags and "resize" not in short
    if (short in _NO_WRITES or changes_only_the_view) and name != _SET_TO_TENSOR:
        return
    in_vmap = torch.library.get_kernel(operator, _KEY) if is_for_vmap else None

    def proceed(keys: Any, args: Any, kwargs: Any) -> Any:
        if in_vmap and _C._dispatch_tls_is_dispatch_key_included(_KEY):
            return in_vmap.call_boxed(keys, *args, **kwargs)
        with _C._ExcludeDispatchKeyGuard(_MARK):
            return operator(*args, **kwargs)

    @never_compiled
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():  # which has had its turn in this call
            if name == _SET_TO_TENSOR:
                if list(_marked_in(args[1])):
                    mark(args[0])
                return proceed(keys, args, kwargs)
            values = [args[at] if at < len(args) else kwargs.get(key) for at, key in written]
            targets = list(_marked_in(values))
            if not targets or (name == "aten::copy_" and views.is_itself(*args[:2])):
                return proceed(keys, args, kwargs)
            with writing:
                listener(targets, short)
                return proceed(keys, args, kwargs)

    _library(namespace).m.impl(name, _KEY_NAME, kernel, True)


def _written_arguments(schema: Any) -> list[tuple[int, str]]:
    """The position and the name of each."""
    arguments = schema.arguments
    if schema.name.startswith("c10d::") and schema.name.endswith("_"):
        return [(0, arguments[0].name)]  # a collective's schema does not say what it writes
    return [
        (position, each.name)
        for position, each in enumerate(arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def _marked_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _marked_in(item)
    elif isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):
            yield from _marked_in(_inner_tensors(value))
        elif _C._dispatch_keys(value).has(_KEY):
            yield value


def _inner_tensors(tensor: Any) -> list[Tensor]:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [each for each in (getattr(tensor, name) for name in names) if isinstance(each, Tensor)]


@functools.cache
def _library(namespace: str) -> Any:
    """Its kernels last for as long as it does."""
    return torch.library.Library(namespace, "IMPL")


@functools.cache
def _keys_offset() -> int | None:
    """Where a tensor's C++ object has its keys, which no Python call can set."""
    tensor = torch.empty(1, device="cpu")
    words = (ctypes.c_uint64 * _WORDS).from_address(tensor._cdata)
    before = list(words)
    _C._set_neg(tensor, True)
    keys = _C._dispatch_keys(tensor).raw_repr()
    found = [index for index in range(_WORDS) if before[index] != words[index] == keys]
    return found[0] * ctypes.sizeof(ctypes.c_uint64) if len(found) == 1 else None
