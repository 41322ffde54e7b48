"""Damage the notes on a published model. A skeleton must be mended from them, or be refused."""

import base64
import collections
import contextlib
import json
import re
import types
import zlib

import msgpack
import numpy as np
import torch

from shmtensor._models import weights
from shmtensor._models.torch import adapter_settings, precision, proofs
from tests.fuzz import mutate
from tests.fuzz.runner import check_message, may_refuse

WORDS = [*mutate.TEXTS, "same", "object", "keyed", "list", "code", "tensor", "array", "atom"]
WORDS += ["module", "weight", "enum", "pattern", "flat list", "[]", '["weight"]', "{}", "null"]
NOTES = {
    "habits": {"training": [""], "requires_grad": ["weight"]},
    precision.NOTE: {"scales": ["weight"], "float16": ["bias"], "bfloat16": []},
    adapter_settings.NOTE: {"layer.": {"active adapters": ["a"], "scaling of 'a'": 2.0}},
}


def _skeleton():
    return torch.nn.Linear(2, 2)


@contextlib.contextmanager
def target(folder):
    torch.set_num_threads(1)  # a forked child would wait for the parent's pool
    loaded = _skeleton()
    loaded.settings = loaded.again = types.SimpleNamespace(a=[1, {"b": (2,)}], c=re.compile("x"))
    loaded.tables = [torch.eye(2), np.ones(2), b"x", collections.defaultdict(list), torch.half]
    note = proofs.note_on(loaded, proofs.Skeleton(_skeleton))
    proof = msgpack.unpackb(zlib.decompress(base64.b64decode(note)))
    assert not proof["obstacle"]
    yield lambda random: _mend(random, proof) if random.random() < 0.8 else _read_note(random)


def _mend(random, proof):
    match random.randrange(10):
        case 0:
            packed = mutate.compressed(random, msgpack.packb(proof))
        case 1 | 2 | 3:
            packed = zlib.compress(msgpack.packb(_with_damaged_text(random, proof)))
        case _:
            packed = zlib.compress(mutate.packed(random, proof, WORDS))
    notes = {proofs.NOTE: base64.b64encode(packed).decode()}
    try:
        proofs.complete(_skeleton(), notes, exactly=random.random() < 0.5)
    except proofs.Mismatch as error:
        check_message(str(error))
        return False
    return True


def _with_damaged_text(random, node):
    """Some of a portrait's texts are JSON, such as a tensor's shape."""
    if type(node) is dict:
        return {key: _with_damaged_text(random, child) for key, child in node.items()}
    if type(node) is list:
        return [_with_damaged_text(random, child) for child in node]
    if type(node) is str and node.startswith("[") and random.random() < 0.2:
        return mutate.json_text(random, json.loads(node), WORDS).decode(errors="replace")
    return node


def _read_note(random):
    notes = {
        name: mutate.json_text(random, note).decode(errors="replace")
        for name, note in NOTES.items()
    }
    with may_refuse():
        choice = random.randrange(3)
        if choice == 0:
            weights.from_skeleton(_skeleton, notes, is_deployed=random.random() < 0.5)
        elif choice == 1:
            precision.spared(_skeleton().state_dict(), notes, torch.float16)
        else:
            for prefix, recorded in adapter_settings.in_notes(notes).items():
                adapter_settings.difference(prefix, {"scaling of 'a'": 1.0}, recorded)
        return True
    return False
