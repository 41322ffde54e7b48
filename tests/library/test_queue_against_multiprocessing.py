"""`Queue` answers any sequence of calls as `multiprocessing.Queue` does."""

import collections
import dataclasses
import enum
import multiprocessing
import pathlib
import pickle
from multiprocessing import resource_sharer
from queue import Empty, Full

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shmtensor import InvalidRequestError, Queue, allow_types
from tests.harness import PATIENCE, child, wait_until

EXAMPLES = 20
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.IntEnum("Colour", "RED GREEN")


@dataclasses.dataclass
class Box:
    content: object


def tensor_of(seed, shape, dtype, is_transposed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul(50).to(dtype)
    return values.transpose(0, -1) if is_transposed else values


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=4)
PLAIN = KEYS | st.floats() | st.complex_numbers() | st.just(pathlib.Path("a/b"))
ARRAYS = arrays.arrays(st.sampled_from(["?", "u1", ">i4", "f2", "f8", "c8"]), SHAPES)
TORCH_DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool])
TENSORS = st.builds(tensor_of, st.integers(0, 99), SHAPES, TORCH_DTYPES, st.booleans())
LARGE = st.builds(np.full, st.sampled_from([600, 9000, 140_000]), st.integers(0, 99))
# Without a codec, `put` may refuse these. It may not deliver something else in their place.
UNUSUAL = st.one_of(
    arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(max_size=2), SHAPES),
    ARRAYS.map(np.ma.masked_array),
    ARRAYS.filter(np.size).map(lambda array: array.flat[0]),
    st.binary(max_size=4).map(bytearray),
    st.frozensets(KEYS, max_size=3),
    st.sets(KEYS, max_size=3),
    st.datetimes(),
    st.sampled_from([Colour.RED, range(3), ..., "\ud800", 1 << 80, torch.Size([2]), torch.int8]),
    st.sampled_from([np.str_("a"), np.bytes_(b"a"), np.array([None]), collections.Counter("aab")]),
)


def containers_of(values):
    lists = st.lists(values, max_size=3)
    dicts = st.dictionaries(KEYS, values, max_size=3)
    return lists | lists.map(tuple) | dicts | st.builds(Pair, values, values)


def unusual_containers_of(values):
    dicts = st.dictionaries(KEYS, values, max_size=3)
    return st.one_of(
        containers_of(values),
        dicts.map(collections.OrderedDict),
        dicts.map(lambda content: collections.defaultdict(list, content)),
        st.lists(values, max_size=3).map(lambda content: collections.deque(content, 5)),
        st.builds(Box, values),
    )


TREES = st.recursive(PLAIN | ARRAYS | TENSORS | LARGE, containers_of, max_leaves=4)
ANYTHING = st.recursive(UNUSUAL | ARRAYS, unusual_containers_of, max_leaves=3)
# `block` and `timeout`, for a call that ends even if it finds no room or no item.
WAITS = st.sampled_from([(False,), (0, None), (False, 60), (True, 0), (True, -1), (True, 0.001)])


def described(value):
    """Equal only for values of the same types and the same bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return kind, value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # Some releases of NumPy change an array's byte order as they unpickle it.
        native = np.asarray(value).astype(value.dtype.newbyteorder("="))
        return kind, native.dtype, value.shape, native.tobytes(), value.flags.writeable
    if isinstance(value, dict):
        return kind, getattr(value, "default_factory", None), described(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return kind, getattr(value, "maxlen", None), [described(each) for each in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(map(repr, value))
    return kind, described(value.content) if kind is Box else repr(value)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (Empty, Full, ValueError) as error:
        return type(error)


def put_all(queue, items):
    for item in items:
        queue.put(item)


def get_one(queue, connection):
    connection.send(described(queue.get(timeout=PATIENCE)))


class BothQueues(RuleBasedStateMachine):
    def __init__(self, client):
        super().__init__()
        self.client = client
        self.queues = []
        self.kept = []

    @initialize(maxsize=st.sampled_from([0, -1, 1, 2, 5]), codec=st.sampled_from([None, pickle]))
    def open(self, maxsize, codec):
        self.codec = codec
        self.ours = Queue(maxsize, codec=codec, client=self.client)
        self.theirs = multiprocessing.get_context("fork").Queue(maxsize)
        self.queues = [self.ours, self.theirs]

    def same(self, method, *arguments):
        ours, theirs = (outcome(getattr(each, method), *arguments) for each in self.queues)
        assert described(ours) == described(theirs)
        return ours, theirs

    @invariant()
    def they_hold_as_much(self):
        # multiprocessing's item arrives some time after `put` has returned.
        wait_until(lambda: not (self.theirs.qsize() and self.theirs.empty()))
        for method in ("qsize", "empty", "full"):
            self.same(method)

    @invariant()
    def what_was_got_stays_as_it_was(self):
        for item, description in self.kept:
            assert described(item) == description

    @rule(item=TREES, wait=WAITS)
    def put(self, item, wait):
        self.same("put", item, *wait)

    @rule(item=TREES)
    def put_nowait(self, item):
        self.same("put_nowait", item)

    @precondition(lambda self: not self.theirs.full())
    @rule(item=ANYTHING)
    def put_anything(self, item):
        try:
            self.ours.put(item)
        except InvalidRequestError as error:
            if self.codec or "codec=" not in str(error):
                raise
        else:
            self.theirs.put(item)

    @rule(wait=WAITS, keeps=st.booleans())
    def get(self, wait, keeps):
        item, _ = self.same("get", *wait)
        if keeps:
            self.kept.append((item, described(item)))

    @rule()
    def get_nowait(self):
        self.same("get_nowait")

    @precondition(lambda self: self.theirs.qsize())
    @rule()
    def get_in_a_child(self):
        got = []
        for queue in self.queues:
            hear, tell = multiprocessing.Pipe(duplex=False)
            with hear, child("fork", get_one, queue, tell):
                tell.close()
                got.append(hear.recv())
        assert got[0] == got[1]

    # With more in its pipe, multiprocessing's child could not end before a get.
    @precondition(lambda self: not self.theirs.qsize())
    @rule(item=PLAIN | ARRAYS)
    def put_in_a_child(self, item):
        for queue in self.queues:
            with child("fork", put_all, queue, [item]):
                pass

    def teardown(self):
        if not self.queues:
            return
        left = [described(self.theirs.get(timeout=PATIENCE)) for _ in range(self.theirs.qsize())]
        self.theirs.close()
        self.theirs.join_thread()
        assert [described(self.ours.get_nowait()) for _ in range(self.ours.qsize())] == left
        self.ours.close()
        for call in (["put", 1], ["get"], ["get_nowait"], ["close"], ["join_thread"]):
            self.same(*call)
        self.what_was_got_stays_as_it_was()


@pytest.mark.slow
def test_any_sequence_of_calls_has_the_same_outcomes(client):
    allow_types(Pair)  # or else it arrives as a look-alike, with the same fields
    try:
        run_state_machine_as_test(
            lambda: BothQueues(client),
            settings=settings(
                max_examples=EXAMPLES, stateful_step_count=25, phases=[Phase.generate]
            ),
        )
    finally:
        resource_sharer.stop()  # the thread through which torch sends its tensors' fds
