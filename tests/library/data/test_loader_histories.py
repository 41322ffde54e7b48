"""Our DataLoader does what torch's does, through seeds, early breaks and errors in workers."""

import dataclasses
import itertools
import random
import traceback

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data

from shmtensor.data import DataLoader
from tests.library.data.test_loader import Samples, assert_same, shapes, wrapping

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

FAULTS = ["raises", "stops", "ragged", "other dtype", "no tensor"]


@dataclasses.dataclass
class Faulty(data.Dataset):
    samples: Samples
    faults: dict

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        fault = self.faults.get(index)
        if fault == "raises":
            raise KeyError(index)
        if fault == "stops":
            raise StopIteration
        odd = {
            "ragged": torch.ones(4),
            "other dtype": torch.ones(3, dtype=torch.float64),
            "no tensor": None,
        }
        return odd.get(fault, torch.rand(3)), self.samples[index], np.random.rand()


@dataclasses.dataclass
class FaultyStream(data.IterableDataset):
    samples: Faulty

    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.samples.__getitem__, range(worker.id if worker else 0, len(self.samples)))


def reseed(worker):
    torch.manual_seed(torch.initial_seed() // 2 + worker)


def fail_to_start(worker):
    raise OSError(f"worker {worker} cannot start")


def cause_of(error):
    """For samples of unequal sizes, torch's workers may blame their own buffer instead."""
    line = str(error).strip().splitlines()[-1]
    is_ragged = "stack expects each tensor" in line or "storage that is not resizable" in line
    return "unequal sizes" if is_ragged else line


def outcomes(batches):
    """Batches and errors, since a trainer may go on after one."""
    while True:
        try:
            yield next(batches)
        except Exception as error:
            # Its frames hold the iterator in a cycle. If that is left to the garbage collector,
            # torch waits 5 seconds for each worker to end.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, StopIteration):
                return
            yield type(error), cause_of(error)


def history(make, dataset, seed, order, has_generator, breaks, options):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    generator = torch.Generator().manual_seed(seed + 1) if has_generator else None
    if order == "stream":
        dataset = FaultyStream(dataset)
    elif order == "shuffled":
        options = options | {"shuffle": True}
    elif order == "drawn":
        options = options | {"sampler": data.RandomSampler(dataset, True, 9, generator)}
    elif order == "uneven":
        batches = [[0], [*range(len(dataset))], [0, 0]]
        options = options | {"batch_sampler": batches, "batch_size": 1, "drop_last": False}
    loader = make(dataset, generator=generator, **options)
    epochs = [list(itertools.islice(outcomes(iter(loader)), count)) for count in breaks]
    length = None if order == "stream" else len(loader)
    return epochs, length, torch.rand(1), random.random(), np.random.rand()


@st.composite
def loader_options(draw):
    options = {"batch_size": draw(st.sampled_from([3, 2, 1, None]))}
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
        options["collate_fn"] = draw(st.sampled_from([None, wrapping, list]))
    options["num_workers"] = draw(st.sampled_from([1, 2, 2, 0]))
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["worker_init_fn"] = draw(st.sampled_from([None, None, reseed, fail_to_start]))
    return options


@pytest.mark.slow
@given(
    shape=shapes,
    length=st.integers(4, 16),
    size=st.sampled_from([1, 300, 4000]),
    faults=st.dictionaries(st.integers(0, 9), st.sampled_from(FAULTS), max_size=3),
    seed=st.integers(0, 1000),
    order=st.sampled_from(["ordered", "shuffled", "drawn", "uneven", "stream"]),
    has_generator=st.booleans(),
    breaks=st.lists(st.sampled_from([40, 3, 1, 0]), min_size=2, max_size=3),
    options=loader_options(),
)
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_history_equals_torchs(
    client, shape, length, size, faults, seed, order, has_generator, breaks, options
):
    dataset = Faulty(Samples(shape, length, (size,)), faults)
    plan = (dataset, seed, order, has_generator, breaks)
    ours = history(DataLoader, *plan, options | {"client": client})
    assert_same(ours, history(data.DataLoader, *plan, options))


def test_a_sample_that_is_no_tensor_gives_torchs_error(client):
    plan = (Faulty(Samples("int", 2), {1: "no tensor"}), 0, "ordered", False, [1])
    options = {"batch_size": 2, "num_workers": 1}
    ours = history(DataLoader, *plan, options | {"client": client})
    assert_same(ours, history(data.DataLoader, *plan, options))
