"""Damage an entry's records of merges and of drift. A push must go through, or be refused."""

import contextlib
import json

import torch

from shmtensor._models.torch.adapters import Merged
from shmtensor._models.torch.merge_record import MergeRecord
from tests.fuzz import mutate
from tests.fuzz.runner import may_refuse

BASE = torch.arange(16.0).reshape(4, 4)
WORDS = [*mutate.TEXTS, "AAAA", "AAAAAAAAAAA=", "A" * 342 + "==", "/" * 342 + "=="]


@contextlib.contextmanager
def target(folder):
    record = MergeRecord({}, [])
    record.add("merged", Merged(BASE, BASE + 1), BASE, False)
    record.replace({"plain": BASE})
    yield lambda random: attempt(random, record.notes())


def attempt(random, notes):
    name = random.choice(sorted(notes))
    text = mutate.json_text(random, json.loads(notes[name]), WORDS)
    base = BASE + random.randrange(3)
    with may_refuse():
        record = MergeRecord(notes | {name: text.decode(errors="replace")}, [])
        record.add(random.choice(["merged", "plain"]), Merged(base, base + 2), BASE + 1, False)
        record.replace({"plain": BASE, "merged": BASE})
        written = record.notes()
        assert MergeRecord(written, []).notes() == written
        return True
    return False
