"""Leaving torch's random number generator where a plain load would, in a caller that has none.

Most loads draw no numbers, and then a skeleton's draws are undone. Some constructors draw even
during a load, and then a skeleton's draws stand in for those if they are the same. A load also
draws the weights that its files lack, which only the state after it can stand in for.
"""

import base64
import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from shmtensor._hf import revisions
from shmtensor._models.torch.proofs import Mismatch

_UNDO = "skeleton draws"
_START = "generator before"
_END = "generator after"


class Draws:
    """What the first caller's load and skeleton draw. Make it just before the load."""

    def __init__(self) -> None:
        self._start = torch.get_rng_state()
        self._after_load = self._start
        self._after_skeleton = self._start

    def end_load(self) -> None:
        self._after_load = torch.get_rng_state()

    @contextlib.contextmanager
    def of_skeleton(self) -> Iterator[None]:
        """Inside, the generator starts as it did for the load. The caller puts it back."""
        if not torch.equal(self._start, self._after_load):
            torch.set_rng_state(self._start)
        yield
        self._after_skeleton = torch.get_rng_state()

    def notes(self, has_new_weights: bool, *, may_share_them: bool) -> dict[str, str]:
        """For `as_after_a_load`. Raises if every caller has to draw for itself."""
        undo = {} if torch.equal(self._start, self._after_skeleton) else {_UNDO: ""}
        if torch.equal(self._start, self._after_load):
            return undo
        if has_new_weights and may_share_them:
            end = base64.b64encode(self._after_load.numpy().tobytes()).decode()
            return undo | {_START: _digest(self._start), _END: end}
        if has_new_weights or not torch.equal(self._after_load, self._after_skeleton):
            raise Mismatch("a load draws random numbers")
        return {}


@contextlib.contextmanager
def as_after_a_load(
    notes: Mapping[str, str], *, has_loaded: bool, is_deployed: bool
) -> Iterator[None]:
    """Build a skeleton inside this."""
    before = torch.get_rng_state()
    yield
    if not has_loaded and notes.get(_START) == _digest(before):
        state = bytearray(base64.b64decode(notes[_END]))
        torch.set_rng_state(torch.frombuffer(state, dtype=torch.uint8))
    # Putting the generator back also undoes other threads' draws, so do it only if need be.
    elif _UNDO in notes or has_loaded or is_deployed:
        torch.set_rng_state(before)


def _digest(state: Tensor) -> str:
    return revisions.digest(state.numpy().tobytes())
