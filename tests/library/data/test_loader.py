"""Our DataLoader yields what torch's does."""

import collections
import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data

from shmtensor.data import DataLoader
from tests.harness import START_METHODS, mapped_file

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

Pair = collections.namedtuple("Pair", "left right")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.layout) == (theirs.dtype, theirs.shape, theirs.layout)
        assert ours.requires_grad == theirs.requires_grad
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs


def check(client, dataset, epochs=1, **options):
    """Keeps every batch until the end, so that a slot reused too soon shows."""
    results = []
    for loader, own in ((DataLoader, {"client": client}), (data.DataLoader, {})):
        torch.manual_seed(0)
        random.seed(0)
        loading = loader(dataset, **options, **own)
        results.append([batch for _ in range(epochs) for batch in loading])
    assert_same(*results)
    return results[0]


LEAVES = {
    "float": lambda n, size: torch.rand(size, 3),
    "bf16": lambda n, size: torch.rand(2, size).bfloat16().t(),
    "0-d": lambda n, size: torch.tensor(n),
    "empty": lambda n, size: torch.empty(0, size),
    "bool": lambda n, size: torch.rand(size) > 0.5,
    "array": lambda n, size: np.full(size, n, np.uint8),
    "scalar": lambda n, size: np.float32(n),
    "int": lambda n, size: n,
    "random": lambda n, size: random.random(),
    "text": lambda n, size: f"sample {n}",
}
shapes = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
    ),
    max_leaves=5,
)


def sample(shape, index, size):
    if isinstance(shape, str):
        return LEAVES[shape](index, size)
    if isinstance(shape, dict):
        return {key: sample(each, index, size) for key, each in shape.items()}
    items = [sample(each, index, size) for each in shape]
    return Pair(*items) if isinstance(shape, Pair) else type(shape)(items)


@dataclasses.dataclass
class Samples(data.Dataset):
    shape: object
    length: int
    sizes: tuple = (2,)  # one for each run of `every` samples
    every: int = 1

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(self.shape, index, self.sizes[index // self.every % len(self.sizes)])


@dataclasses.dataclass
class Stream(data.IterableDataset):
    samples: Samples

    def __iter__(self):
        worker = data.get_worker_info()
        extra = worker.id * 3 if worker else 0  # so that the workers end at different times
        return (self.samples[index] for index in range(len(self.samples) + extra))


@dataclasses.dataclass
class Wrapped:
    batch: object
    count: int


def wrapping(samples):
    return Wrapped(data.default_collate(samples), len(samples))


@pytest.mark.slow
@given(
    shape=shapes,
    length=st.integers(1, 25),
    batch_size=st.none() | st.integers(1, 4),
    sizes=st.lists(st.sampled_from([1, 5, 300, 4000]), min_size=1, max_size=4),
    kind=st.sampled_from(["ordered", "shuffled", "iterable"]),
    collate_fn=st.sampled_from([None, wrapping, list]),
    num_workers=st.sampled_from([0, 1, 2, 2]),
    persistent=st.booleans(),
    drop_last=st.booleans(),
)
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_batches_equal_torchs(
    client, shape, length, batch_size, sizes, kind, collate_fn, num_workers, persistent, drop_last
):
    samples = Samples(shape, length, sizes[:1] if kind == "shuffled" else sizes, batch_size or 1)
    check(
        client,
        Stream(samples) if kind == "iterable" else samples,
        epochs=2,
        batch_size=batch_size,
        shuffle=kind == "shuffled",
        collate_fn=collate_fn if batch_size else None,
        num_workers=num_workers,
        persistent_workers=persistent and num_workers > 0,
        drop_last=drop_last and batch_size is not None,
    )


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(each, marks=[] if each == "fork" else pytest.mark.slow)
        for each in START_METHODS
    ],
)
def test_every_start_method(client, method):
    dataset = Samples({"x": "float", "y": ["int", "text"]}, 11)
    batches = check(client, dataset, batch_size=2, num_workers=1, multiprocessing_context=method)
    assert all("memfd:shmtensor" in mapped_file(batch["x"]) for batch in batches)


def test_every_kind_of_leaf_equals_torchs(client):
    samples = Samples({name: name for name in LEAVES}, 24, (1, 300, 4000), 4)
    check(client, samples, epochs=2, batch_size=2, num_workers=2)


class Mine(torch.Tensor):
    pass


def unusual(samples):
    stacked = data.default_collate(samples)
    padded = torch.nn.utils.rnn.pad_sequence([each[: n + 1] for n, each in enumerate(samples)])
    return {
        "tied": (stacked, stacked, stacked[:, 1:]),
        "views of a copy": (padded, padded[1:].transpose(0, 1), padded[:1].expand(3, -1, -1)),
        "column": torch.arange(40_000).view(200, 200)[:, 3],
        "sparse": stacked.to_sparse(),
        "subclass": data.default_collate([each.as_subclass(Mine) for each in samples]),
        "leaf": stacked.clone().requires_grad_(),
        "promoted": data.default_collate([torch.ones(2), torch.ones(2, dtype=torch.int8)]),
    }


def test_unusual_tensors_and_aliases_within_a_batch(client):
    for batch in check(
        client, Samples("float", 8), batch_size=2, num_workers=1, collate_fn=unusual
    ):
        whole, same, part = batch["tied"]
        padded, transposed, _ = batch["views of a copy"]
        whole.fill_(7)
        padded.fill_(8)
        assert (same is whole, part.min(), transposed.min()) == (True, 7, 8)


class WithThePrevious:
    previous = None

    def __call__(self, samples):
        self.earlier, self.previous = self.previous, data.default_collate(samples)
        return self.previous if self.earlier is None else self.previous + self.earlier


def test_a_collate_fn_may_keep_a_batch(client):
    rows = [torch.tensor(n) for n in range(50)]
    loader = DataLoader(
        rows, num_workers=1, prefetch_factor=1, collate_fn=WithThePrevious(), client=client
    )
    assert list(map(int, loader)) == [0, *range(1, 99, 2)]


def test_it_looks_like_torchs_loader(client):
    loader = DataLoader(range(10), 4, False, None, None, 1, client=client)
    assert isinstance(loader, data.DataLoader)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert (len(loader), loader.collate_fn) == (3, data.default_collate)


def test_with_no_workers_it_needs_no_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("SHMTENSOR_ADDRESS", str(tmp_path / "none"))
    assert [batch.tolist() for batch in DataLoader(range(2), 2)] == [[0, 1]]


def test_tensors_after_a_long_run_without_any(client):
    items = [*range(100), *map(torch.tensor, range(100)), np.frombuffer(b"read-only", np.uint8)]
    batches = check(client, items, num_workers=1, collate_fn=list)
    assert "shmtensor" in mapped_file(batches[-2][0])
    assert batches[-1][0].flags.writeable == (pickle.DEFAULT_PROTOCOL < 5)  # as with torch's
