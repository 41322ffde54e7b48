"""Proving that a skeleton becomes the model that a load gives.

The caller that loads builds a skeleton too, binds it to the loaded weights, and compares the two
`portraits`. Its note in the entry has the loaded model's portrait, the places in which the skeleton
differed, and the data for `mending` those. If they cannot be mended, the note says so.

Each later caller binds its own skeleton, mends it, and checks the result against the portrait.
"""

import base64
import contextlib
import copy
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from shmtensor._models.torch import (
    binding,
    caches,
    extra_state,
    loading,
    mending,
    modules,
    skeletons,
)
from shmtensor._models.torch.portraits import Mismatch, Place, Portrait, Trait, spelled
from shmtensor.errors import ShmTensorError

__all__ = ["NOTE", "Mismatch", "Skeleton", "complete", "note_on", "refuse_if_disproved"]

NOTE = "proof"
# Every reader gets the note, and makes its own copy of the data in it.
_MAX_CARRIED = 16 << 20
_MAX_UNASKED = 64 << 10  # with no skeleton to show which data a reader will lack
_MAX_BYTES = 200 << 20  # of a whole proof, before it is compressed


class _Proof(msgspec.Struct):
    loaded: Trait | None = None
    changes: list[Place] | None = None  # None if the publisher had no skeleton
    contents: dict[str, bytes] = {}
    obstacle: str = ""  # why every caller must load
    is_cast: bool = False  # whether the entry has the weights in another dtype than the load gave


class Skeleton(NamedTuple):
    """How every caller makes one."""

    build: Callable[[], Any]
    finish: Callable[[Any], None] = lambda _: None  # once it is bound
    per_caller: Collection[str] = ()  # attributes whose values must not pass to other callers


def note_on(loaded: Any, skeleton: Skeleton | None, *, is_cast: bool = False) -> str:
    """The note for the entry of a model that has been loaded. The model stays as it is."""
    rewind = skeletons.generators_now()
    try:
        with torch.inference_mode(False):
            proof = _unchecked(loaded) if skeleton is None else _checked(loaded, skeleton)
    except Mismatch as error:
        proof = _Proof(obstacle=str(error))
    except Exception as error:  # a load has worked, and so it can serve the other callers too
        proof = _Proof(obstacle=f"building and comparing the skeleton raised {error!r:.500}")
    if skeleton:
        rewind()
    elif proof.obstacle:
        proof = _Proof()
    proof.is_cast = is_cast
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(proof), 1)).decode()


def _unchecked(loaded: Any) -> _Proof:
    """For a publisher with no skeleton. Other callers may have one."""
    portrait = Portrait(loaded)
    contents = {}
    room = _MAX_UNASKED
    for text, read in portrait.contents.items():
        data = read()
        if len(data) <= room:
            room -= len(data)
            contents[text] = bytes(data)
    return _Proof(portrait.root, None, contents)


def _checked(loaded: Any, skeleton: Skeleton) -> _Proof:
    model = skeleton.build()
    weights = loading.aliases(modules.named_tensors(loaded))
    binding.bind(model, weights | extra_state.to_publish(loaded))
    skeleton.finish(model)
    wanted = Portrait(loaded)
    present = Portrait(model)
    changes = list(_differences(wanted.root, present.root))
    for place in changes:
        if not set(place).isdisjoint(skeleton.per_caller):
            raise Mismatch(f"a load changes {spelled(place)}, which each caller chooses")
    for place, node in wanted.root.walk():
        if node.kind == "opaque" and wanted.objects[place] is not present.objects.get(place):
            raise Mismatch(f"{spelled(place)} is a {node.text}, which cannot be compared")
    proof = _Proof(wanted.root, changes, _contents(wanted, present, changes))
    _mended(present, wanted.root, proof.contents)
    return proof


def _contents(wanted: Portrait, present: Portrait, changes: list[Place]) -> dict[str, bytes]:
    """The data behind the digests, in the places where a skeleton needs it."""
    had = dict(present.root.walk())
    nodes = dict(wanted.root.walk())
    found = {}
    room = _MAX_CARRIED
    for change in filter(nodes.__contains__, changes):
        for place, node in nodes[change].walk(change):
            if node.text in wanted.contents and node != had.get(place):
                found[node.text] = bytes(wanted.contents[node.text]())
                room -= len(found[node.text])
                if room < 0:
                    raise Mismatch(
                        f"{spelled(place)} is no buffer, and takes what a load sets past the "
                        f"{_MAX_CARRIED >> 20} MiB that an entry carries"
                    )
    return found


def refuse_if_disproved(notes: Mapping[str, str]) -> None:
    """Raise `Mismatch` if the publisher has found that a skeleton will not do."""
    _read(notes)


def _read(notes: Mapping[str, str]) -> _Proof:
    if NOTE not in notes:
        return _Proof()
    try:
        unpacker = zlib.decompressobj()
        packed = unpacker.decompress(base64.b64decode(notes[NOTE]), _MAX_BYTES)
        if not unpacker.eof:
            raise ValueError(f"it is cut short, or larger than {_MAX_BYTES >> 20} MiB")
        proof = msgspec.msgpack.decode(packed, type=_Proof)
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise Mismatch(f"the entry's record of the loaded model is unreadable: {error}") from None
    if proof.obstacle:
        raise Mismatch(proof.obstacle)
    return proof


def complete(
    model: Any, notes: Mapping[str, str], *, exactly: bool, has_other_weights: bool = False
) -> Any:
    """Give a bound skeleton what the load has set. Raises `Mismatch` if the caller must load.

    A skeleton may also differ from the publisher's skeleton. That stands, unless it must come out
    `exactly` as the publisher's model. It `has_other_weights` than that model after a cast or an
    update, and then so have the tensors that its own code derives from them.
    """
    proof = _read(notes)
    if proof.loaded is None:
        if exactly and NOTE in notes:
            raise Mismatch("its publisher could not describe the model that it loaded")
        return model
    with torch.inference_mode(False), _else_load():
        present = Portrait(model)
        has_own_code = loading.has_own_code(model)
        may_derive_others = has_own_code and (has_other_weights or proof.is_cast)
        wanted = _merged(present.root, proof.loaded, proof.changes or [], ())
        others = [
            place
            for place in _differences(wanted, proof.loaded)
            if not (may_derive_others and torch.is_tensor(present.objects.get(place)))
        ]
        if others and exactly:
            raise Mismatch(f"{spelled(others[0])} is not as in the model that was loaded")
        if proof.changes is None:
            wanted = _merged(present.root, proof.loaded, others, ())
        if wanted == present.root:
            return model
        states = copy.deepcopy(extra_state.to_publish(model)) if has_own_code else {}
        model = _mended(present, wanted, proof.contents)
        if has_other_weights or proof.is_cast:  # a warm-up in the load may have filled some
            caches.empty_all(model)
        if has_own_code:  # which has yet to see the attributes that the load has set
            binding.bind(model, loading.aliases(modules.named_tensors(model)) | states)
        return model


@contextlib.contextmanager
def _else_load() -> Iterator[None]:
    """A damaged proof can cause any error, and a load needs no proof."""
    try:
        yield
    except (Mismatch, ShmTensorError):
        raise
    except RecursionError:
        raise Mismatch("the entry's record of the model is nested too deeply") from None
    except Exception as error:
        raise Mismatch(f"using the entry's record of the model raised {error!r:.500}") from error


def _mended(present: Portrait, wanted: Trait, contents: Mapping[str, bytes]) -> Any:
    model = mending.mend(present, wanted, contents)
    for place in _differences(wanted, Portrait(model).root):
        raise Mismatch(f"{spelled(place)} cannot be made as it is after a load")
    return model


def _differences(first: Trait | None, second: Trait | None, place: Place = ()) -> Iterator[Place]:
    """The outermost places in which two portraits differ."""
    if not (first and second and (first.kind, first.text) == (second.kind, second.text)):
        yield place
    elif first != second:
        for step in first.parts | second.parts:
            yield from _differences(first.parts.get(step), second.parts.get(step), (*place, step))


def _merged(own: Trait, loaded: Trait, changes: list[Place], place: Place) -> Trait:
    """The portrait `own`, with what `loaded` has in the places that are among the `changes`."""
    if not changes:
        return own
    if place in changes:
        return loaded
    below: dict[str, list[Place]] = {}
    for change in changes:
        below.setdefault(change[len(place)], []).append(change)
    parts = {}
    for step in loaded.parts | own.parts:
        inner = (*place, step)
        if step not in below or inner in below[step]:
            source = loaded if step in below else own
            if step in source.parts:
                parts[step] = source.parts[step]
        elif step in own.parts and step in loaded.parts:
            parts[step] = _merged(own.parts[step], loaded.parts[step], below[step], inner)
        else:
            raise Mismatch(f"the skeleton lacks {spelled(inner)}, which a load changes")
    return Trait(own.kind, own.text, parts)
