"""Whether the weights that a caller has loaded are those of an entry."""

import hashlib
import json
from collections.abc import Collection, Iterator
from itertools import filterfalse
from typing import Any

import numpy as np
import torch

from shmtensor._frameworks import trees
from shmtensor._frameworks.torch import casting, tensors
from shmtensor._frameworks.trees import Viewing
from shmtensor._models.torch import modules, precision
from shmtensor._models.weights import notes_of
from shmtensor._session.holds import Grant
from shmtensor._tree.leaves import Buffer, Source
from shmtensor._tree.needs import is_extra_state


def differences(model: Any, grant: Grant, dtype: torch.dtype | None) -> set[str] | None:
    """The names of the weights whose values differ, once the model's are cast to `dtype`.

    None if the two differ in more than values: in their names, shapes or dtypes.
    """
    own = modules.named_tensors(model)
    # Viewing a grant uses up its handles, and the caller needs those to bind.
    shared, _ = trees.view(grant.hold.ticket().claim(), Viewing())
    if not isinstance(shared, dict) or own.keys() != set(filterfalse(is_extra_state, shared)):
        return None
    private = json.loads(notes_of(grant).get("private", "{}"))
    digests = modules.repacked_digests(model)
    found = {name for name, digest in digests.items() if private.get(name) != digest}
    uncast = _uncast(own, precision.notes(model), dtype)
    for name, tensor in own.items():
        if tensor.is_meta:  # nothing was loaded into it
            continue
        theirs = shared[name]
        ours = _as_published(tensor, None if name in uncast else dtype)
        if not torch.is_tensor(theirs) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return None
        if not all(map(np.array_equal, _contents(ours), _contents(theirs))):
            found.add(name)
    return found


def digests_of(model: Any, names: Collection[str]) -> dict[str, str]:
    """A digest of each of these weights, by which to compare them once the model is gone."""
    found = modules.repacked_digests(model)
    for name, tensor in modules.named_tensors(model).items():
        if name in names:
            digest = hashlib.sha256()
            for part in _contents(tensor):
                digest.update(part.data)
            found[name] = digest.hexdigest()
    return {name: found[name] for name in found.keys() & names}


def needs_cast(tree: dict[Any, Any], notes: dict[str, str], dtype: torch.dtype) -> bool:
    """Whether the option `dtype` would change any tensor of a flat dict."""
    values = [tree[key] for key in tree.keys() - _uncast(tree, notes, dtype)]
    return any(torch.is_tensor(each) and _is_cast_by(each, dtype) for each in values)


def _uncast(named: dict[Any, Any], notes: dict[str, str], dtype: torch.dtype | None) -> set[Any]:
    """The names of the floating tensors that the option `dtype` leaves as they are."""
    return casting.scaled_keys(named) | (precision.spared(named, notes, dtype) if dtype else set())


def _is_cast_by(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    is_dense = tensor.layout == torch.strided
    return is_dense and casting.is_castable(tensor.dtype) and tensor.dtype != dtype


def _as_published(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.detach().to(dtype) if dtype and _is_cast_by(tensor, dtype) else tensor


def _contents(tensor: torch.Tensor) -> Iterator[Buffer]:
    """Its description, with any scale, and then the bytes of each plain tensor in it."""
    flat = trees.flatten(tensor)
    yield np.frombuffer(ascii(flat.root).encode(), np.uint8)
    for leaf in flat.leaves:
        assert isinstance(leaf, Source)
        yield tensors.dense_bytes(leaf.owner)[1]
