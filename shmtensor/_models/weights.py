"""Whole models: publish their tensors, and bind them to an entry's."""

import contextlib
import json
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, ValuesView
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from shmtensor import _frameworks as frameworks
from shmtensor._entries import options
from shmtensor._entries import publish as publishing
from shmtensor._entries.draft import Draft
from shmtensor._entries.options import PutAndGetOptions, Viewing
from shmtensor._frameworks import trees as reading
from shmtensor._os import libc
from shmtensor._segments import mapping
from shmtensor._session.channel import Call
from shmtensor._session.connection import Connection, Hold
from shmtensor._tree import nodes as tree
from shmtensor._tree.leaves import Composite, Source
from shmtensor._tree.manifest import Manifest
from shmtensor.errors import InvalidRequestError, ShmTensorError

M = TypeVar("M")


def framework_of(model: object) -> frameworks.Framework:
    layer = getattr(sys.modules.get("paddle.nn"), "Layer", ())
    return "paddle" if isinstance(model, layer) else "torch"


def _binder(model: object) -> Any:
    """The module that has `named_tensors`, `match` and `bind` for this kind of model."""
    if framework_of(model) == "paddle":
        return frameworks.adapter("paddle")
    from shmtensor._frameworks.torch import modules

    return modules


def check_shareable(model: Any, keep_private: bool) -> None:
    if framework_of(model) == "torch" and not keep_private:
        _binder(model).refuse_repacked(model)


def flatten(model: Any, dtype: object, keep_private: bool) -> tree.Flat:
    check_shareable(model, keep_private)
    flat = tree.flatten(_binder(model).named_tensors(model))
    if framework_of(model) == "torch":
        flat.notes["habits"] = json.dumps(_binder(model).habits(model))
    if dtype is not None:
        if framework_of(model) != "torch":
            raise InvalidRequestError("dtype= casts torch modules; cast this one before publishing")
        from shmtensor._frameworks.torch import casting

        casting.cast_floats(flat, casting.floating_dtype(dtype))
    return flat


def viewing(model: object, given: options.FollowOptions) -> Viewing:
    own = framework_of(model)
    if given.get("keys") is not None or given.get("framework", own) != own:
        raise InvalidRequestError(
            "a module is bound whole and in its own framework; omit keys= and framework="
        )
    return Viewing.of({"mode": given.get("mode"), "framework": own})


class Weights:
    """A version's tensors, ready for a model. If any step fails, the lease ends at once."""

    def __init__(self, name: str, hold: Hold, call: Call, view: Viewing) -> None:
        self._name, self._hold, self._view = name, hold, view
        with self._binding():
            self._tensors, attachment = reading.attach(hold, call, view)
            self._on_gpu = bool(attachment.devices)
            if not isinstance(self._tensors, dict) or not all(
                map(frameworks.adapter_of, self._tensors.values())
            ):
                raise InvalidRequestError(
                    "the entry is not a flat dict of tensors; publish it with put_module()"
                )

    def same_dtypes(self, earlier: Mapping[str, object]) -> dict[str, object]:
        """Its dtypes, unless one differs from an `earlier` version's, which would fail requests."""
        dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        with self._binding():
            for name, dtype in dtypes.items():
                if earlier.get(name, dtype) != dtype:
                    raise InvalidRequestError(
                        f"{name} was {earlier[name]} and is now {dtype}; publish it with dtype="
                    )
        return dtypes

    def check(self, model: Any) -> None:
        """Raise what `bind` would."""
        with self._binding():
            _binder(model).match(model, self._tensors)

    def bind(self, model: M) -> M:
        with self._binding():
            _binder(model).bind(model, self._tensors)
            if self._on_gpu:
                _binder(model).before_each_forward(model, _LossCheck(self._hold))
        return model

    def bind_twin(self, model: M) -> M | None:
        """A second model beside one that is in use, unless no faithful one can be made."""
        if framework_of(model) != "torch":
            return None
        from shmtensor._frameworks.torch import twins

        with self._binding():
            twin: M | None = twins.twin_of(model)
        return None if twin is None else self.bind(twin)

    @contextlib.contextmanager
    def _binding(self) -> Iterator[None]:
        try:
            with _outside_inference_mode(self._view):
                yield
        except ShmTensorError as error:
            self._hold.end()
            raise type(error)(f"cannot bind {self._name!r}: {error}") from None


def bind(name: str, model: M, hold: Hold, call: Call, view: Viewing, keep_private: bool) -> M:
    """Bind `model` to the version that `call` leased."""
    weights = Weights(name, hold, call, view)
    with weights._binding():
        check_shareable(model, keep_private)
    weights.bind(model)
    libc.return_free_memory()
    return model


class _LossCheck:
    """Makes a model raise once its weights on a GPU are gone. A copy of it checks nothing."""

    def __init__(self, hold: Hold | None = None) -> None:
        self._hold = hold and weakref.ref(hold)

    def __call__(self, *_: object) -> None:
        if self._hold and (hold := self._hold()):
            hold.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return _LossCheck, ()


def _outside_inference_mode(view: Viewing) -> AbstractContextManager[object]:
    """Tensors made in inference mode could never be used outside it."""
    if view.framework != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.inference_mode(False)


def notes_of(call: Call) -> dict[str, str]:
    return Manifest.decode(call.reply["manifest"]).notes


def from_skeleton(skeleton: Callable[[], Any], notes: dict[str, str]) -> Any:
    """A model with no weights, in the training mode of the one that was published."""
    from shmtensor._frameworks.torch import modules

    try:
        with modules.empty_parameters():
            model = skeleton()
    except Exception as error:
        error.add_note(
            "This was raised while building a model with its parameters on the meta device. "
            "If it cannot be built so, use get_or_create_module() without skeleton=."
        )
        raise
    modules.refuse_extra_state(model)
    if "habits" in notes:
        modules.take_habits(model, json.loads(notes["habits"]))
    return model


def get_or_create(
    connection: Connection,
    name: str,
    build: Callable[[], M],
    skeleton: Callable[[], M] | None,
    fingerprint: object,
    dtype: object,
    keep_private: bool,
    given: PutAndGetOptions,
) -> M:
    from shmtensor._frameworks.torch import casting, modules

    if skeleton and keep_private:
        raise InvalidRequestError(
            "a skeleton has no values for the weights that keep_private leaves; omit skeleton="
        )
    if dtype is not None:
        fingerprint = (fingerprint, str(casting.floating_dtype(dtype)))
    view = viewing(None, given)
    loaded: list[M] = []

    def load() -> Any:
        if not loaded:
            with modules.empty_parameters(False):
                loaded.append(build())
            if framework_of(loaded[0]) != "torch":
                raise InvalidRequestError("for a Paddle layer, use put_module() and bind()")
        return loaded[0]

    def publish(draft: Draft) -> None:
        if skeleton:
            modules.refuse_extra_state(load())
        draft.write(flatten(load(), dtype, keep_private), keep=True)

    with contextlib.ExitStack() as stack:
        if skeleton is None:
            wait = options.waiting(given, default=None)
            stack.enter_context(publishing.one_at_a_time(connection, name, wait))
            load()
        hold, call = publishing.get_or_build(connection, name, publish, fingerprint, given)
        model: M = from_skeleton(skeleton, notes_of(call)) if skeleton and not loaded else load()
        return bind(name, model, hold, call, view, keep_private)


def unshared(value: Any, prefix: str = "") -> list[str]:
    if not prefix and isinstance(value, Iterator | ValuesView):
        value = list(value)
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [name for key, item in items for name in unshared(item, f"{prefix}{key}.")]
    if framework_of(value) == "paddle":
        return unshared(_binder(value).named_tensors(value), prefix)
    if isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ())):
        packed = [prefix + name for name in _binder(value).repacked(value)]
        return unshared(_binder(value).named_tensors(value), prefix) + packed
    if not prefix and frameworks.adapter_of(value) is None:
        raise InvalidRequestError(
            f"cannot look inside a {type(value).__name__}; pass its modules, such as a "
            "pipeline's .model or .components"
        )
    return [] if _is_shared(value) else [prefix.removesuffix(".")]


def _is_shared(value: Any) -> bool:
    """Anything that is not a tensor, or has no bytes, is no private copy either."""
    if (adapter := frameworks.adapter_of(value)) is None:
        return True
    try:
        leaf = adapter.describe(value)
    except ShmTensorError:
        return False
    if isinstance(leaf, Composite):
        return all(map(_is_shared, leaf.parts))
    if not leaf.layout.extent:
        return True
    if hasattr(value, "untyped_storage"):
        from shmtensor._frameworks.torch import storages

        return storages.locate(value.untyped_storage()) is not None
    address = leaf.address if isinstance(leaf, Source) else np.asarray(value).ctypes.data
    return mapping.find(address) is not None
