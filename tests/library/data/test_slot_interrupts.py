"""A worker's filling and a trainer's taking of a slot, interrupted at each line in turn.

One process plays both parts, so that a trace function can reach them.
"""

import itertools
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate

from shmtensor._items.loader import parcels
from shmtensor._items.loader.sender import Sender
from tests.interrupts import interrupted
from tests.library.data.interruptions import at_each_line, strides, with_exception, with_fork

pytestmark = pytest.mark.parametrize("side", ["worker", "trainer"])


def stacked_and_copied(samples):
    stacked = default_collate(samples)
    return stacked, stacked + 1


def number_in(batch):
    stacked, copied = batch
    number = int(stacked[0, 0])
    assert stacked.unique().tolist() == [number]
    assert copied.unique().tolist() == [number + 1]
    return number


class Trial:
    def __init__(self, client, side):
        key, self.receiver = parcels.open_route(client.connection)
        self.sender = Sender(client.connection, key, stacked_and_copied)
        self.side = side
        self.pid = os.getpid()
        self.numbers = itertools.count()
        self.begin()
        self.check()

    def send(self, number, size=8):
        return bytes(ForkingPickler.dumps(self.sender([torch.full((size,), number)] * 2)))

    def begin(self):
        self.number = next(self.numbers)
        self.held = {}
        self.sent = self.send(self.number) if self.side == "trainer" else None

    def call(self):
        try:
            if self.side == "worker":
                self.sent = self.send(self.number)
            else:
                self.receive()
        except RuntimeError as error:
            if os.getpid() == self.pid or "is its parent's" not in str(error):
                raise

    def receive(self):
        sent = self.sent
        self.sent = None
        if sent:
            self.held[self.number] = pickle.loads(sent)

    def pass_others(self, count=2, size=8):
        """These would overwrite a batch whose slot had been given out twice."""
        for number in itertools.islice(self.numbers, count):
            self.held[number] = pickle.loads(self.send(number, size))

    def check_batches(self):
        assert [number_in(batch) for batch in self.held.values()] == list(self.held)

    def check(self):
        self.pass_others()
        self.receive()
        self.pass_others()
        self.check_batches()
        self.held.clear()
        pool = self.sender._pool
        pool._pool.free_abandoned()
        assert all(arena.is_empty() for arena in [*pool._pool.arenas, *pool._leaving])


@pytest.fixture
def trial(client, side, monkeypatch):
    monkeypatch.setitem(collate.default_collate_fn_map, torch.Tensor, collate.collate_tensor_fn)
    return Trial(client, side)


@strides(11)
@pytest.mark.parametrize("nested", ["a batch", "a larger batch", "default_collate"])
def test_a_nested_call(trial, nested, stride):
    def handler():
        if nested == "default_collate":
            trial.held[-5] = stacked_and_copied([torch.full((8,), -5)] * 2)
        else:
            trial.pass_others(1, 8 if nested == "a batch" else 4000)

    def attempt(step):
        trial.begin()
        has_step = interrupted(trial.call, step, handler)
        assert trial.sent or trial.number in trial.held
        trial.check()
        if nested == "a larger batch":
            trial.sender._pool._recent.clear()
            trial.pass_others(1)
        return has_step

    at_each_line(attempt, stride)


@strides(5)
def test_an_exception(trial, stride):
    def attempt(step):
        trial.begin()
        has_step = with_exception(trial.call, step)
        trial.check()
        return has_step

    at_each_line(attempt, stride)


@strides(41)
@pytest.mark.parametrize("child_is_first", [False, True])
def test_a_fork(trial, child_is_first, stride):
    def in_child():
        for batch in trial.held.values():
            batch[0].fill_(-1)
        trial.held.clear()

    def attempt(step):
        trial.begin()
        has_step = with_fork(
            trial.call,
            step,
            meanwhile=trial.pass_others,
            in_child=in_child,
            child_is_first=child_is_first,
        )
        assert trial.sent or trial.number in trial.held
        trial.check()
        return has_step

    at_each_line(attempt, stride)
