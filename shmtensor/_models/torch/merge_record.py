"""Which of an entry's weights have an adapter merged into them, so that none is merged twice.

A trainer that restarts may take its base from the entry, and load its adapter on top. It then
computes with that adapter twice, and nothing in the module shows it. So the entry keeps the record,
in a note that each update passes on and a `put` ends.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping

import msgspec
import torch
from torch import Tensor

from shmtensor._frameworks.torch import storages
from shmtensor._models.torch import comparing
from shmtensor._models.torch.adapters import Merged, Weight
from shmtensor._models.torch.drift_record import DriftRecord
from shmtensor._models.torch.stored_notes import read_note
from shmtensor._session.holds import Ticket
from shmtensor._tree.manifest import Manifest
from shmtensor.errors import InvalidRequestError, ShmTensorError

_NOTE = "merges"
_SAMPLE = 1024  # the elements of a weight that its marks are made of
_MAX_EARLIER = 1024  # marks; a push adds one or two


class _StoredMerges(msgspec.Struct):
    bases: dict[str, list[str]] = {}
    earlier: list[str] = []


class MergeRecord:
    """The record in an entry's `notes`, as a push of these `weights` changes it."""

    def __init__(self, notes: Mapping[str, str], weights: Iterable[Weight]) -> None:
        stored = read_note(notes, _NOTE, _StoredMerges)
        self._is_stored = _NOTE in notes
        # Each key that holds a merge now, with the marks of the base that went into it.
        self._bases = stored.bases
        # The marks of one merged weight from each push, since a trainer's base may be from a
        # version that has been replaced.
        self._earlier = stored.earlier
        self._added: list[str] = []
        self._in_origins = _marks_in_origins(weights)
        self._drift = DriftRecord(notes)

    def add(self, key: str, merged: Merged, old: Tensor, was_unmerged: bool) -> None:
        """Note a merge into `key`, whose value is `old`. Raises if its base holds one already.

        `was_unmerged` tells that the base was worked out by taking the adapter off again.
        """
        base, result = merged
        formats = [torch.finfo(each.dtype) for each in (base, old) if each.is_floating_point()]
        error = max((each.eps for each in formats), default=0) / 2
        scale = base
        if was_unmerged:  # which has rounded it twice more, at the size of the result
            error *= 2
            scale = result
        is_the_entrys = _is_close(base, old, scale, error)
        if _is_close(base, result, scale, 2 * error if was_unmerged else error):
            if not is_the_entrys:  # the adapter leaves this tensor alone, and so it holds no merge
                self._bases.pop(key, None)
            return
        marks = _marks(base, old.dtype)
        is_known = sorted(marks) == self._bases.get(key)
        # A base that the entry has with no record of a merge was published as a base on purpose.
        holds_a_merge = key in self._bases if is_the_entrys else marks & self._in_origins
        is_recorded = (holds_a_merge and not is_known) or not marks.isdisjoint(self._earlier)
        # A known base has passed this test, and its own adapter may by now have grown to any size.
        shows = not is_known and self._drift.shows_in_base(key, merged, at_any_size=is_the_entrys)
        if is_recorded or shows:
            raise InvalidRequestError(
                f"the trainer's base already holds an adapter that an update brought into {key}, "
                "so an adapter would be merged twice; load the base from the original weights, "
                "such as their checkpoint or a name that is never updated, and not from this "
                "entry. To train a new adapter on top of the merged one, first publish that base "
                "with put_module()"
            )
        self._bases[key] = sorted(marks)
        if not self._added:
            self._added = sorted(_marks(result, old.dtype) - marks)
            self._drift.add({key: base})  # the trainer's last push may be merged and unloaded

    def replace(self, old: Mapping[str, Tensor]) -> None:
        """These keys, whose values are `old`, get values into which this push merges nothing."""
        for key in old:
            self._bases.pop(key, None)
        self._drift.add(old)

    def notes(self) -> dict[str, str]:
        earlier = list(dict.fromkeys(self._earlier + self._added))[-_MAX_EARLIER:]
        notes = self._drift.notes()
        if self._is_stored or self._bases:
            notes[_NOTE] = json.dumps({"bases": self._bases, "earlier": earlier})
        return notes


def _marks_in_origins(weights: Iterable[Weight]) -> set[str]:
    """The merges in the versions that a trainer's base is bound to.

    After a rollback, the entry's own record ends before the version that the base is from.
    """
    tensors = [
        each.tensor
        for each in weights
        if each.layer is not None and comparing.is_plain(each.tensor)
    ]
    places = filter(None, (storages.locate(tensor.untyped_storage()) for tensor in tensors))
    found = set()
    for hold in {id(place.hold): place.hold for place in places}.values():
        with contextlib.suppress(ShmTensorError):  # its daemon may be gone
            grant = Ticket(hold.connection, hold.version_id).claim()
            grant.hold.end()
            notes = Manifest.decode(grant.reply.manifest).notes
            found.update(read_note(notes, _NOTE, _StoredMerges).earlier)
    return found


def _marks(tensor: Tensor, dtype: torch.dtype) -> set[str]:
    """Digests of a sample, as an entry in `dtype` has it, and as a bf16 trainer would load that."""
    flat = tensor.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE | 1].to(dtype).cpu()
    forms = (sample.float(), sample.bfloat16().float())
    return {hashlib.sha256(form.numpy().tobytes()).hexdigest()[:12] for form in forms}


def _is_close(first: Tensor, second: Tensor, scale: Tensor, error: float) -> bool:
    """Whether two tensors differ by at most `error`, relative to `first` and `scale`."""
    for piece in comparing.pieces(first, second, scale):
        ours, theirs, size = (each.to(first.device, torch.float32) for each in piece)
        # The floor is for fp16, which rounds small numbers more coarsely.
        allowed = error * (ours.abs() + size.abs()).clamp(min=2 * torch.finfo(torch.float16).tiny)
        if ((ours - theirs).abs() > allowed).any():
            return False
    return True
