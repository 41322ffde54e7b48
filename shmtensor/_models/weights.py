"""Whole models: publish their tensors, and bind them to an entry's."""

import contextlib
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks import Framework, trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._os import libc
from shmtensor._segments.mapping import Mode
from shmtensor._session.holds import Grant
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.nodes import Flat
from shmtensor.errors import InvalidRequestError, ShmTensorError

M = TypeVar("M")

# torchao saves a quantized weight to safetensors as several tensors. Whatever the weight's class,
# one of them has this in its key.
_SAVED_BY_TORCHAO = "_qdata"


def framework_of(model: object) -> Framework:
    """Anything but a Paddle layer counts as torch's, whose code refuses what is no model."""
    layer = getattr(sys.modules.get("paddle.nn"), "Layer", ())
    return "paddle" if isinstance(model, layer) else "torch"


def binder_of(model: object) -> Any:
    """The module that has `named_tensors`, `match` and `bind` for this kind of model."""
    if framework_of(model) == "paddle":
        from shmtensor._models import paddle

        return paddle
    from shmtensor._models.torch import binding

    return binding


def check_shareable(model: Any, keep_private: bool) -> None:
    """Raise if torch has repacked some weights, unless the caller lets those stay private."""
    if framework_of(model) == "torch" and not keep_private:
        from shmtensor._models.torch import modules

        modules.refuse_repacked(model)


def flatten(model: Any, dtype: object, keep_private: bool) -> Flat:
    """The model's weights, ready to be published.

    A torch model adds two notes to the manifest: "habits", which a skeleton copies, and with
    `keep_private`, "private", the digests of the weights that were left out.
    """
    check_shareable(model, keep_private)
    flat = trees.flatten(binder_of(model).named_tensors(model))
    if framework_of(model) != "torch":
        if dtype is not None:
            raise InvalidRequestError("dtype= casts torch modules; cast this one before publishing")
        return flat
    from shmtensor._frameworks.torch import casting
    from shmtensor._models.torch import modules, skeletons

    modules.refuse_flat_shards(model)
    flat.notes["habits"] = json.dumps(skeletons.habits(model))
    if keep_private:
        flat.notes["private"] = json.dumps(modules.repacked_digests(model))
    if dtype is not None:
        casting.cast_floats(flat, casting.floating_dtype(dtype))
    return flat


def before_each_request(model: object) -> Callable[[], object]:
    """What a thread must call before it computes with a model that another thread has bound."""
    if framework_of(model) != "torch":
        return lambda: None
    from shmtensor._models.torch import derived

    return derived.forget_casts


def viewing(
    model: object, keys: object, framework: Framework | None, mode: Mode | None, pin: bool
) -> Viewing:
    """The options of `get`, checked for use with this model."""
    own = framework_of(model)
    if keys is not None or framework not in (None, own):
        raise InvalidRequestError(
            "a module is bound whole and in its own framework; omit keys= and framework="
        )
    view = Viewing(None, own, mode, pin)
    view.check()
    return view


class Weights:
    """A version's tensors, ready for a model.

    Making one maps the version, and checks that it is a flat dict of tensors. A follower holds on
    to one until its model is idle. Every error names the entry.
    """

    def __init__(self, name: str, grant: Grant, view: Viewing) -> None:
        self._name = name
        self._grant = grant
        self._view = view
        with self._binding():
            self._tensors, attachment = trees.view(grant, view)
            self._on_gpu = bool(attachment.devices)
            if not isinstance(self._tensors, dict) or not all(
                map(frameworks.adapter_of, self._tensors.values())
            ):
                raise InvalidRequestError(
                    "the entry is not a flat dict of tensors; publish it with put_module()"
                )
            if view.framework == "torch" and any(
                _SAVED_BY_TORCHAO in str(k) for k in self._tensors
            ):
                from shmtensor._frameworks.torch.subclasses import join_saved_by_torchao

                saved = notes_of(grant).get("torchao")
                if saved:
                    self._tensors = join_saved_by_torchao(self._tensors, json.loads(saved))

    def same_dtypes(self, earlier: Mapping[str, object]) -> dict[str, object]:
        """The dtype of each tensor. Raises if one differs from that in an `earlier` version.

        A server's inputs would no longer match the weights, and all its requests would fail.
        """
        dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        with self._binding():
            for name, dtype in dtypes.items():
                if earlier.get(name, dtype) != dtype:
                    raise InvalidRequestError(
                        f"{name} was {earlier[name]} and is now {dtype}; publish it with dtype="
                    )
        return dtypes

    def same_private(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """The digests of what `keep_private` left out. Raises if one differs from an `earlier` one.

        The model would otherwise compute with its old private weights beside the new shared ones.
        """
        digests: dict[str, str] = json.loads(notes_of(self._grant).get("private", "{}"))
        with self._binding():
            for name, digest in digests.items():
                if earlier.get(name, digest) != digest:
                    raise InvalidRequestError(
                        f"the publisher has changed {name}, which each process keeps privately; "
                        "load the model again, and follow it anew"
                    )
        return digests

    def check(self, model: Any) -> None:
        """Raise what `bind` would."""
        with self._binding():
            binder_of(model).match(model, self._tensors)

    def bind(self, model: M, own: Collection[str] = ()) -> M:
        """Point the model at these tensors, but for its `own`, which the entry lacks."""
        named = binder_of(model).named_tensors(model) if own else {}
        with self._binding():
            binder_of(model).bind(model, self._tensors | {name: named[name] for name in own})
            if framework_of(model) == "torch":
                from shmtensor._models.torch import losses

                losses.forget(model)
                if self._on_gpu:
                    losses.watch(model, self._grant.hold)
        return model

    def bind_twin(self, model: M) -> M | None:
        """A second model beside one that is in use, unless no faithful one can be made."""
        if framework_of(model) != "torch":
            return None
        from shmtensor._models.torch import twins

        with self._binding():
            twin: M | None = twins.twin_of(model)
        return None if twin is None else self.bind(twin)

    @contextlib.contextmanager
    def _binding(self) -> Iterator[None]:
        """The setting for each step: outside inference mode, with the entry's name in errors."""
        try:
            with _outside_inference_mode(self._view):
                yield
        except ShmTensorError as error:
            raise type(error)(f"cannot bind {self._name!r}: {error}") from None


def bind(
    name: str,
    model: M,
    grant: Grant,
    view: Viewing,
    keep_private: bool,
    own: Collection[str] = (),
) -> M:
    """Bind the model to a leased version. If that fails, the lease ends at once.

    The tensors that are named in `own`, which the entry lacks, stay as they are.
    """
    try:
        weights = Weights(name, grant, view)
        with weights._binding():
            check_shareable(model, keep_private)
        weights.bind(model, own)
    except ShmTensorError:
        grant.hold.end()  # now, even if a traceback keeps the tensors
        raise
    libc.return_free_memory()  # malloc would otherwise hold on to the old weights' memory
    return model


def _outside_inference_mode(view: Viewing) -> AbstractContextManager[object]:
    """Leave torch's inference mode, since tensors made in it could never be used outside it."""
    if view.framework != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.inference_mode(False)


def notes_of(grant: Grant) -> dict[str, str]:
    """What the publisher recorded beside the tensors."""
    return Manifest.decode(grant.reply.manifest).notes


def from_skeleton(skeleton: Callable[[], Any], notes: dict[str, str]) -> Any:
    """A model with no weights, in the training mode of the one that was published."""
    from shmtensor._models.torch import skeletons

    try:
        with skeletons.empty_parameters():
            model = skeleton()
    except Exception as error:
        error.add_note(
            "This was raised while building a model with its parameters on the meta device. "
            "If it cannot be built so, use get_or_create_module() without skeleton=."
        )
        raise
    skeletons.refuse_extra_state(model)
    if "habits" in notes:
        skeletons.take_habits(model, json.loads(notes["habits"]))
    return model
