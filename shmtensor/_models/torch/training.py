"""What must change in an entry for its followers to compute what a trainer's module does.

`adapters` lists the module's weights under the entry's names. Each is then compared with the
entry's by its bytes, since `requires_grad` does not tell what has changed: an average of weights
has none, and neither has a layer that was trained and then frozen.
"""

import json
import re
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shmtensor._frameworks.torch import casting, tensors
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import adapter_settings, comparing, describing, extra_state, modules
from shmtensor._models.torch.adapter_settings import bare_name
from shmtensor._models.torch.adapters import Gather, Merger, Survey, Weight
from shmtensor._models.torch.merge_record import MergeRecord
from shmtensor._models.torch.modules import Model
from shmtensor._os import libc
from shmtensor._segments import cuda
from shmtensor._tree.merge import Noted
from shmtensor._tree.needs import Needs, is_extra_state
from shmtensor.errors import InvalidRequestError

_PUT_IT = "publish all of it with put_module()"


def changes(model: Model, old: Any, notes: dict[str, str], gather: Gather, dtype: object) -> Noted:
    """For an update of the entry whose tree is `old`. Raises if no update would be enough."""
    if not isinstance(old, dict) or not all(
        isinstance(value, Tensor) or is_extra_state(key) for key, value in old.items()
    ):
        raise InvalidRequestError(
            "the entry is not a flat dict of tensors; publish the module with put_module()"
        )
    modules.refuse_flat_shards(model)
    states = extra_state.changes(model, old)
    _refuse_private_changes(model, notes)
    loaders = _loaders(model)
    keys = _keys_by_name(old, loaders)
    survey = Survey.of(model, keys)
    found, lacking = _pair(survey.weights, keys)
    has_base = not survey.has_no_base([weight.name for weight in lacking])
    _refuse_lacking(lacking, has_base)
    settings = survey.agreed_settings(notes, has_base)
    _refuse_left_over(old.keys() - found.keys() - states.keys(), loaders, settings)
    groups = _once_per_tie(found, old)
    scaled = casting.scaled_keys(old)
    for key, weights in groups.items():
        for weight in weights:
            _refuse_misfit(key, weight.tensor, old[key], is_scaled=key in scaled)
    casts = {key: None if key in scaled else dtype for key in groups}
    for index in {each.tensor.device.index for each in survey.weights if each.tensor.is_cuda}:
        cuda.synchronize(index)  # the optimizer's step may still be running, on another stream

    merger = Merger(survey.weights, gather)
    record = MergeRecord(notes, survey.weights)
    changed = _changed(groups, old, merger, record)
    if dtype is not None:
        changed |= {
            key
            for key, (weight, *_) in groups.items()
            if weight.is_persistent and _wanted(old[key], casts[key]) != old[key].dtype
        }
    changed = _with_overlapping(changed, {key: old[key] for key in groups})
    lock = threading.Lock()  # a segment is filled on several threads
    leaves = {
        key: _leaf(key, weight, partial(merger.value, weight), old[key], casts[key], lock)
        for key, (weight, *_) in groups.items()
        if key in changed
    }
    notes = notes | record.notes()
    if settings:
        notes[adapter_settings.NOTE] = json.dumps(settings)
    return Noted(leaves | states, notes)


# Names


def _loaders(model: Model) -> dict[str, Needs]:
    """For each outermost model, by its prefix, the spellings of a checkpoint that `bind` takes."""
    found = {}
    for prefix, root in modules.roots("", model):
        inner: Any = modules.submodules(root)[""]
        if hasattr(type(inner), "get_base_model"):  # a PeftModel
            inner = inner.get_base_model()
        parts = modules.submodules(inner)
        found[prefix] = describing.needs_of(inner, parts, modules.slots_of(parts))
    return found


def _keys_by_name(old: Collection[Any], loaders: Mapping[str, Needs]) -> dict[str, str]:
    """The entry's keys, by the names that they would have with no wrapper around the model."""
    keys = {bare_name(str(key)): key for key in old}
    # An entry made from the state dict of DistributedDataParallel has its prefix.
    respellings = [("module.", "")]
    for root, needs in loaders.items():
        respellings += [(root + saved, root + own) for saved, own in needs.prefixes]
    respelt = {
        own + name.removeprefix(saved): key
        for saved, own in respellings
        for name, key in keys.items()
        if name.startswith(saved)
    }
    return respelt | keys


def _pair(
    weights: Collection[Weight], keys: Mapping[str, str]
) -> tuple[dict[str, list[Weight]], list[Weight]]:
    """The weights that each of the entry's keys stands for, and those that have no key.

    A checkpoint has a tied tensor under just one of its names.
    """
    by_tensor = {id(each.tensor): keys[each.name] for each in weights if each.name in keys}
    found: dict[str, list[Weight]] = {}
    lacking = []
    for weight in weights:
        key = keys.get(weight.name, by_tensor.get(id(weight.tensor)))
        if key is None:
            lacking.append(weight)
        else:
            found.setdefault(key, []).append(weight)
    return found, lacking


def _once_per_tie(
    found: Mapping[str, list[Weight]], old: Mapping[str, Tensor]
) -> dict[str, list[Weight]]:
    """An update of one key also changes those tied to it, so their weights go under one key."""
    first: dict[int, str] = {}
    groups: dict[str, list[Weight]] = {}
    for key, weights in found.items():
        groups.setdefault(first.setdefault(id(old[key]), key), []).extend(weights)
    return groups


# Refusals


def _refuse_private_changes(model: Model, notes: Mapping[str, str]) -> None:
    published = json.loads(notes.get("private", "{}"))
    digests = modules.repacked_digests(model)
    names = [name for name, digest in digests.items() if published.get(name) != digest]
    if names:
        raise InvalidRequestError(
            f"each process has its own copy of {modules.listing(names)}, and the module's is not "
            "the one that was published; publish it with put_module(keep_private=True), and load "
            "the model again in each follower"
        )


def _refuse_lacking(lacking: Collection[Weight], has_base: bool) -> None:
    """Followers compute the buffers that no checkpoint holds, and need no idle adapter."""
    names = [
        weight.name
        for weight in lacking
        if weight.is_persistent
        and not weight.is_idle
        and (has_base or weight.tensor.requires_grad or weight.layer is not None)
    ]
    if names:
        raise InvalidRequestError(
            f"the entry lacks {modules.listing(names)}, which the module has; {_PUT_IT}, or pass "
            "a dict of just the tensors to change"
        )


def _refuse_left_over(
    keys: Collection[str], loaders: Mapping[str, Needs], settings: Mapping[str, Any]
) -> None:
    """Followers would go on computing with these keys, unless they too leave them unused.

    A dict of modules answers only for the parts that it names.
    """
    dropped = [pattern for needs in loaders.values() for pattern in needs.ignored]
    names = []
    for name in sorted(bare_name(str(key)) for key in keys):
        is_dropped = any(re.search(pattern, name) for pattern in dropped)
        is_idle = any(
            adapter_settings.is_idle(layer, step)
            for prefix, layer in settings.items()
            if name.startswith(prefix)
            for step in name.removeprefix(prefix).split(".")[1:]
        )
        if name.startswith(tuple(loaders)) and not (is_dropped or is_idle):
            names.append(name)
    if names:
        raise InvalidRequestError(
            f"the module lacks {modules.listing(names)}, which the entry has; {_PUT_IT}, or, to "
            "update a part of a model, pass a dict such as {'head': model.head}"
        )


def _refuse_misfit(key: str, tensor: Tensor, old: Tensor, *, is_scaled: bool) -> None:
    """`is_scaled` marks FP8 codes and their scales, which a cast would give other values."""
    if tensor.is_meta:
        raise InvalidRequestError(
            f"{key} is a meta tensor in the module, and has no values; load or bind it first"
        )
    if tensor.shape != old.shape:
        raise InvalidRequestError(
            f"{key} has the shape {tuple(old.shape)} in the entry, and {tuple(tensor.shape)} in "
            f"the module; gather the module's shards first, or {_PUT_IT}"
        )
    can_cast = not is_scaled and all(map(casting.is_castable, (tensor.dtype, old.dtype)))
    if tensor.dtype != old.dtype and not can_cast:
        raise InvalidRequestError(
            f"{key} is {old.dtype} in the entry, and {tensor.dtype} in the module; {_PUT_IT}"
        )


# Values


def _changed(
    groups: Mapping[str, list[Weight]],
    old: Mapping[str, Tensor],
    merger: Merger,
    record: MergeRecord,
) -> set[str]:
    """The keys whose bytes would change. This brings `record` up to date too."""
    comparer = comparing.Comparer()
    verdicts = {}
    for key, (weight, *tied) in groups.items():
        value = merger.value(weight)
        if weight.layer is not None:
            record.add(key, merger.merged(weight), old[key], weight.layer.merged)
        for other in tied:
            is_same = other.tensor is weight.tensor and other.layer is weight.layer
            if not is_same and comparer.differs(merger.value(other), value):
                raise InvalidRequestError(
                    f"{weight.name} and {other.name} are tied in the entry, but differ in the "
                    f"module; {_PUT_IT}"
                )
        verdicts[key] = comparer.differs(value, old[key])
    changed = {key for key, differs in comparing.settled(verdicts).items() if differs}
    plain = [key for key, (weight, *_) in groups.items() if weight.layer is None]
    record.replace({key: old[key] for key in plain if key in changed})
    libc.end_openmp_threads()  # comparing runs on torch's threads, and the caller may fork from C
    return changed


def _with_overlapping(changed: set[str], old: Mapping[str, Tensor]) -> set[str]:
    """Views of the same memory in the entry can only be replaced together."""
    plain = [key for key, tensor in old.items() if comparing.is_plain(tensor) and tensor.numel()]
    runs: list[set[str]] = []
    end = 0
    for key in sorted(plain, key=lambda key: old[key].data_ptr()):
        start = old[key].data_ptr()
        if start >= end:
            runs.append(set())
        runs[-1].add(key)
        end = max(end, start + tensors.layout_of(old[key]).extent)
    return changed.union(*(run for run in runs if run & changed))


def _wanted(old: Tensor, dtype: object) -> torch.dtype:
    is_cast = dtype is not None and casting.is_castable(old.dtype)
    return casting.floating_dtype(dtype) if is_cast else old.dtype


def _leaf(
    key: str,
    weight: Weight,
    compute: Callable[[], Tensor],
    old: Tensor,
    dtype: object,
    lock: threading.Lock,
) -> object:
    """A tensor that needs no work, or else one that is computed when its turn comes."""
    tensor = weight.tensor
    wanted = _wanted(old, dtype)
    if type(tensor.data) is type(old) and tensor.dtype == wanted and weight.layer is None:
        return tensor.detach()
    if is_subclass(old):
        raise InvalidRequestError(
            f"{key} is a {type(old).__name__} in the entry, but not in the module; "
            "quantize a copy of the module, and publish that with put_module()"
        )

    def write(target: Tensor) -> None:
        with lock, torch.no_grad():
            target.copy_(compute(), non_blocking=tensor.is_cuda and target.is_cuda)

    leaf = casting.deferred(old, wanted, write, source=tensor.device)
    return replace(leaf, device=cuda.name_of(old.device)) if old.is_cuda else leaf
