"""Whole models: publish their tensors, and bind them to an entry's."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks import Framework, trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._os import libc
from shmtensor._segments.mapping import Mode
from shmtensor._session.holds import Grant
from shmtensor._tree import needs, nodes
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.needs import Needs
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
    """The model's weights and extra state, ready to be published.

    A torch model adds notes to the manifest: "habits", which a skeleton copies; "precise", the
    tensors that no cast may round; and with `keep_private`, "private", the digests of the weights
    that were left out.
    """
    check_shareable(model, keep_private)
    if framework_of(model) != "torch":
        if dtype is not None:
            raise InvalidRequestError("dtype= casts torch modules; cast this one before publishing")
        return trees.flatten(binder_of(model).named_tensors(model))
    from shmtensor._models.torch import adapter_settings, extra_state, modules, precision, skeletons

    states = extra_state.to_publish(model)
    flat = flatten_tensors(modules.named_tensors(model), states, dtype, precision.notes(model))
    modules.refuse_flat_shards(model)
    flat.notes["habits"] = json.dumps(skeletons.habits(model))
    flat.notes |= adapter_settings.notes(model)
    if keep_private:
        flat.notes["private"] = json.dumps(modules.repacked_digests(model))
    return flat


def flatten_tensors(
    tensors: Mapping[str, Any], states: Mapping[str, Any], dtype: object, notes: dict[str, str]
) -> Flat:
    """One dict of both. The extra state is not cast, nor is what needs its precision."""
    from shmtensor._frameworks.torch import casting
    from shmtensor._models.torch import precision

    flat = trees.flatten(tensors)
    flat.notes |= notes
    if dtype is not None:
        floating = casting.floating_dtype(dtype)
        spared = precision.spared(tensors, notes, floating)
        uncast = list(flat.leaves)
        casting.cast_floats(flat, floating)
        for path, node in nodes.walk(flat.root):
            if type(node) is int and path[0] in spared:
                flat.leaves[node] = uncast[node]
    _, keys, added = nodes.node_of(dict(states), (), flat)
    flat.root = ("dict", [*flat.root[1], *keys], [*flat.root[2], *added])
    return flat


def watch_holders(model: object) -> Callable[[], bool]:
    """A function that says whether anything but its follower may hold a part of the model."""
    if framework_of(model) != "torch":
        return lambda: True
    from shmtensor._models.torch.holders import Holders

    return Holders(model).exist


def empty_twin(twin: object) -> None:
    from shmtensor._models.torch import twins

    twins.empty(twin)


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
        self._notes = notes_of(grant)
        with self._binding():
            self._tensors, attachment = trees.view(grant, view)
            self._on_gpu = bool(attachment.devices)
            if not isinstance(self._tensors, dict) or not all(
                frameworks.adapter_of(value) or needs.is_extra_state(key)
                for key, value in self._tensors.items()
            ):
                raise InvalidRequestError(needs.NOT_FLAT)
            if view.framework == "torch" and any(
                _SAVED_BY_TORCHAO in str(k) for k in self._tensors
            ):
                from shmtensor._frameworks.torch.subclasses import join_saved_by_torchao

                saved = self._notes.get("torchao")
                if saved:
                    self._tensors = join_saved_by_torchao(self._tensors, json.loads(saved))

    def needs_of(self, model: Any) -> Needs:
        """What a model that is bound to this version needs of the next ones."""
        if framework_of(model) == "torch":
            found: Needs = binder_of(model).needs_of(model)
        else:
            found = _needs_of_layer(model)
        return found._replace(private=json.loads(self._notes.get("private", "{}")))

    def check_followable(self, wanted: Needs) -> None:
        """Raise if a follower must refuse this version, even though `bind` would take it."""
        with self._binding():
            manifest = Manifest.decode(self._grant.reply.manifest)
            problem = needs.unfollowable(wanted, manifest)
            if problem:
                raise InvalidRequestError(problem)

    def check(self, model: Any) -> None:
        """Raise what `bind` would, but for what the model's own loading code raises."""
        with self._binding():
            self._check_adapters(model)
            binder_of(model).match(model, self._tensors)

    def _check_adapters(self, model: Any) -> None:
        if framework_of(model) == "torch":
            from shmtensor._models.torch import adapter_settings

            adapter_settings.check(model, self._notes)

    def bind(self, model: M) -> M:
        """Point the model at these tensors."""
        with self._binding():
            self._check_adapters(model)
            binder_of(model).bind(model, self._tensors)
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


def bind(name: str, model: M, grant: Grant, view: Viewing, keep_private: bool) -> M:
    """Bind the model to a leased version. If that fails, the lease ends at once."""
    try:
        weights = Weights(name, grant, view)
        with weights._binding():
            check_shareable(model, keep_private)
        weights.bind(model)
    except ShmTensorError:
        grant.hold.end()  # now, even if a traceback keeps the tensors
        raise
    libc.return_free_memory()  # malloc would otherwise hold on to the old weights' memory
    return model


def _needs_of_layer(layer: Any) -> Needs:
    from shmtensor._frameworks.paddle import DTYPE_NAMES

    ties: dict[int, int] = {}
    tensors = {}
    for name, tensor in binder_of(layer).named_tensors(layer).items():
        tie = ties.setdefault(id(tensor), len(ties))  # a layer's ties cannot be undone
        tensors[name] = needs.Need(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tie, tie)
    return Needs(tensors)


def _outside_inference_mode(view: Viewing) -> AbstractContextManager[object]:
    """Leave torch's inference mode, since tensors made in it could never be used outside it."""
    if view.framework != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.inference_mode(False)


def give_up(grant: Grant) -> None:
    """End a lease at once, and close its fds, even if a traceback keeps the grant."""
    grant.handles.clear()
    grant.hold.end()


def notes_of(grant: Grant) -> dict[str, str]:
    """What the publisher recorded beside the tensors."""
    return Manifest.decode(grant.reply.manifest).notes


def from_skeleton(
    skeleton: Callable[[], Any], notes: dict[str, str], is_deployed: bool = False
) -> Any:
    """A model with no weights, and with the habits of the one that was published.

    The mode of a trainer that has deployed says nothing of a worker's, which is then `eval`.
    """
    from shmtensor._models.torch import skeletons, stored_notes

    habits = stored_notes.read_note(notes, "habits", dict[str, list[str]])
    if is_deployed:
        habits["training"] = []
    try:
        model = skeletons.build(skeleton, habits)
    except Exception as error:
        error.add_note(
            "This was raised while building a model with its parameters on the meta device. "
            "If it cannot be built so, use get_or_create_module() without skeleton=."
        )
        raise
    skeletons.refuse_extra_state(model)
    return model
