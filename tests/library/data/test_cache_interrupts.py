"""A cache's reads and writes, interrupted at each line in turn."""

import itertools

import numpy as np
import pytest

from shmtensor._items.cache import cache_layout
from shmtensor._os import locks
from shmtensor.data import SharedCache
from tests.interrupts import interrupted
from tests.library.data.interruptions import at_each_line, strides, with_exception, with_fork

pytestmark = [
    pytest.mark.parametrize("when_full", ["keep", "evict"]),
    pytest.mark.parametrize("operation", ["get", "set", "set again", "get_or_create"]),
]

LENGTH = 500
LAP = 20  # so many values fill the smallest cache


def value(number):
    return np.full(LENGTH, number)


def number_in(found):
    if found is None:
        return None
    assert found.tolist() == [found[0]] * LENGTH
    return int(found[0])


class Trial:
    """A cache, and a call whose key has 1 before it, if anything, and 2 after it if it writes."""

    def __init__(self, client, when_full, operation):
        self.evicts = when_full == "evict"
        size = cache_layout.MIN_BYTES if self.evicts else "64MiB"
        self.cache = SharedCache("c", max_bytes=size, when_full=when_full, client=client)
        self.operation = operation
        self.before = 1 if operation in ("get", "set again") else None
        self.after = 1 if operation == "get" else 2
        self.keys = itertools.count(10)
        self.others = []
        self.lap()

    def begin(self):
        self.key = next(self.keys)
        self.others = []
        self.results = []
        if self.before:
            self.cache[self.key] = value(self.before)

    def call(self):
        if self.operation == "get":
            self.results.append(self.cache.get(self.key))
        elif self.operation == "get_or_create":
            self.results.append(self.cache.get_or_create(self.key, lambda: value(2)))
        else:
            self.cache[self.key] = value(2)

    def write_others(self, count):
        for key in itertools.islice(self.keys, count):
            self.cache[key] = value(key)
            assert number_in(self.cache.get(key)) == key
            self.others.append(key)

    def lap(self):
        self.write_others(LAP if self.evicts else 1)

    def check(self, *allowed):
        assert {number_in(each) for each in self.results} <= set(allowed)
        assert number_in(self.cache.get(self.key)) in allowed
        for key in self.others:
            may_be_gone = self.evicts and key != self.others[-1]
            assert number_in(self.cache.get(key)) in (key, None if may_be_gone else key)

    def check_that_nothing_is_locked(self):
        assert not locks.is_locked(self.cache._cache.file().handle.fd, cache_layout.INDEX)


@pytest.fixture
def trial(client, when_full, operation):
    return Trial(client, when_full, operation)


@strides(7)
@pytest.mark.parametrize("nested", ["other keys", "the same key", "a lap"])
def test_a_nested_call(trial, nested, stride):
    def handler():
        assert number_in(trial.cache.get(trial.key)) in (trial.before, trial.after)
        if nested == "the same key":
            assert number_in(trial.cache.get_or_create(trial.key, lambda: value(3))) in (1, 2, 3)
            trial.cache[trial.key] = value(3)
        elif nested == "a lap":
            trial.lap()
        else:
            trial.write_others(1)

    def attempt(step):
        trial.begin()
        has_step = interrupted(trial.call, step, handler)
        if nested == "other keys" or not has_step:
            trial.check(trial.after)
        elif nested == "a lap":
            trial.check(trial.after, None if trial.evicts else trial.after)
        else:
            trial.check(trial.after, 3)
            # What was built never replaces what was set.
            assert trial.operation.startswith("set") or number_in(trial.cache[trial.key]) == 3
        trial.check_that_nothing_is_locked()
        return has_step

    at_each_line(attempt, stride)


@strides(7)
def test_an_exception(trial, stride):
    def attempt(step):
        trial.begin()
        trial.write_others(1)
        has_step = with_exception(trial.call, step)
        trial.check(trial.after, 1 if trial.operation == "get" else None, trial.before)
        trial.check_that_nothing_is_locked()
        trial.call()
        trial.check(trial.after)
        return has_step

    at_each_line(attempt, stride)


@pytest.mark.slow
@strides(41)
@pytest.mark.parametrize("child_is_first", [False, True])
def test_a_fork(trial, child_is_first, stride):
    allowed = (trial.after, None if trial.evicts else trial.after)

    def meanwhile():
        trial.check(trial.after)
        trial.lap()

    def attempt(step):
        trial.begin()
        has_step = with_fork(
            trial.call,
            step,
            meanwhile=meanwhile,
            in_child=lambda: trial.check(*allowed),
            child_is_first=child_is_first,
        )
        trial.check(*allowed)
        trial.check_that_nothing_is_locked()
        return has_step

    at_each_line(attempt, stride)
