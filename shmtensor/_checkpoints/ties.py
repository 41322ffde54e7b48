"""Tied tensors in safetensors, which has no ties.

An export writes such a tensor under each of its keys, as other libraries expect, and notes in the
metadata which keys are copies. A load ties those again.
"""

import json
from collections.abc import Mapping

from shmtensor._checkpoints.contents import Checkpoint, Stored
from shmtensor._checkpoints.files import blaming
from shmtensor._units import MIB

NOTE = "shmtensor.ties"


def note(tensors: Mapping[str, object]) -> dict[str, str]:
    """The metadata that gives each copy's first key. It is empty if nothing is tied."""
    firsts: dict[int, str] = {}
    copies = {}
    for key, tensor in tensors.items():
        first = firsts.setdefault(id(tensor), key)
        if first != key:
            copies[key] = first
    return {NOTE: json.dumps(copies)} if copies else {}


def restore(checkpoint: Checkpoint) -> None:
    """Tie the copies that are still equal. A program may have edited one, and kept the metadata."""
    if NOTE not in checkpoint.metadata or not checkpoint.format.startswith("safetensors"):
        return
    tree = checkpoint.tree
    with blaming(checkpoint.source):
        for key, first in json.loads(checkpoint.metadata.pop(NOTE)).items():
            if _are_equal(tree.get(key), tree.get(first)):
                tree[key] = tree[first]


def _are_equal(one: object, other: object) -> bool:
    if not (isinstance(one, Stored) and isinstance(other, Stored) and one.layout == other.layout):
        return False
    assert one.storage.open
    assert other.storage.open
    with one.storage.open(one.offset) as ours, other.storage.open(other.offset) as theirs:
        for left in range(one.layout.extent, 0, -MIB):
            if ours.read(min(left, MIB)) != theirs.read(min(left, MIB)):
                return False
    return True
