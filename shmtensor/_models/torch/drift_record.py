"""How plain pushes have moved an entry's weights, which shows a merge that the trainer made itself.

After `merge_and_unload()` a model is like any other, so its push records no merge. But if a later
trainer's base has moved from an earlier value by just what its adapter adds, it holds that adapter.
To tell, the entry keeps *sketches* of a few weights' earlier values. A sketch is a short vector of
sums, so the sketch of a difference is the difference of the sketches.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shmtensor._models.torch import comparing
from shmtensor._models.torch.adapters import Merged
from shmtensor._models.torch.stored_notes import read_note

_NOTE = "sketches"
_SUMS = 64
_SAMPLE = 1024  # the elements of a weight that go into its sums
_KEYS_PER_PUSH = 4
_MAX_KEYS = 16
# How much of the move the adapter may leave unexplained, as it may have been trained on since. An
# unrelated adapter leaves more than all of it.
_UNEXPLAINED = 0.6
# An adapter that has since grown to any size still points the way of the move. The cosine of two
# unrelated sketches has a spread of 1/8, if the weight is large enough to fill all the sums.
_ALIKE = 0.6

_Sketch = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9+/]{342}==\Z")]  # base64 of the sums


class DriftRecord:
    """For some keys, the sketches of the first value that was noted and of the last."""

    def __init__(self, notes: Mapping[str, str]) -> None:
        self._sketches = read_note(notes, _NOTE, dict[str, list[_Sketch]])

    def add(self, earlier: Mapping[str, Tensor]) -> None:
        """Note a few of these values, which a push is moving away from."""
        keys = [key for key, old in earlier.items() if _could_take_an_adapter(old)]
        # The middle of each quarter, since a model's first and last layers are seldom adapted.
        parts = range(_KEYS_PER_PUSH if keys else 0)
        places = {(2 * part + 1) * len(keys) // (2 * _KEYS_PER_PUSH) for part in parts}
        chosen = [keys[place] for place in sorted(places)]
        sketches = _sketches_of([earlier[key] for key in chosen])
        for key, sketch in zip(chosen, sketches, strict=True):
            text = base64.b64encode(sketch.tobytes()).decode()
            self._sketches[key] = [*self._sketches.pop(key, [])[:1], text]
        self._sketches = dict(list(self._sketches.items())[-_MAX_KEYS:])

    def shows_in_base(self, key: str, merged: Merged, *, at_any_size: bool = False) -> bool:
        """Whether the base is an earlier value of `key` plus this very adapter.

        `at_any_size` is not for a base that is being trained, which may move as its adapter does.
        """
        if key not in self._sketches:
            return False
        base, result = _sketches_of([merged.base, merged.result])
        added = result - base
        for text in self._sketches[key]:
            moved = base - np.frombuffer(base64.b64decode(text), np.float32)
            if np.linalg.norm(moved - added) < _UNEXPLAINED * np.linalg.norm(added):
                return True
            is_alike = moved @ added > _ALIKE * np.linalg.norm(moved) * np.linalg.norm(added)
            if at_any_size and is_alike and merged.base.numel() >= _SAMPLE:
                return True
        return False

    def notes(self) -> dict[str, str]:
        return {_NOTE: json.dumps(self._sketches)} if self._sketches else {}


def _could_take_an_adapter(tensor: Tensor) -> bool:
    """Of a weight with few elements, two unrelated moves could be alike by chance."""
    is_matrix = comparing.is_plain(tensor) and tensor.ndim > 1 and tensor.numel() >= 16
    return is_matrix and tensor.is_floating_point() and tensor.element_size() > 1


def _sketches_of(tensors: Sequence[Tensor]) -> list[NDArray[np.float32]]:
    """The samples are fetched together, since each fetch from a GPU waits for that GPU."""
    samples = [_sample(each) for each in tensors]
    if len({each.device for each in samples}) == 1:
        samples = list(torch.cat(samples).cpu().split([len(each) for each in samples]))
    return [
        np.bincount(np.arange(len(each)) % _SUMS, each.cpu().numpy(), _SUMS).astype(np.float32)
        for each in samples
    ]


def _sample(tensor: Tensor) -> Tensor:
    size = tensor.numel()
    places = torch.arange(0, size, size // _SAMPLE | 1, device=tensor.device)
    return tensor.detach().take(places).float()
