"""Which cache a CachedDataset finds, and when it leaves one."""

import json
import multiprocessing
import socket
import sqlite3
import threading

import pytest
import torch.utils.data
from torch.utils.data import ConcatDataset, Subset

from shmtensor._items.cache.open_cache import CacheTerms, OpenCache
from shmtensor._units import MIB
from shmtensor.data import CachedDataset
from tests.harness import START_METHODS

CHECKS = 12  # the most samples that a job reads only to check them


@pytest.fixture
def wrap(client):
    return lambda dataset, **options: CachedDataset(
        dataset, "d", max_bytes=MIB, client=client, **options
    )


class Counting:
    def __init__(self, split="train", count=100):
        self.split = split
        self.count = count
        self.reads = 0
        self.asked = []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        number = range(self.count)[index]
        self.reads += 1
        self.asked.append(number)
        return f"{self.split} {number}"


def epoch(dataset):
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("fingerprint", [None, "v1"])
def test_datasets_live_side_by_side_under_one_name(wrap, fingerprint):
    kinds = [("train", 100), ("valid", 100), ("test", 90)]
    for is_warm in (False, True):
        for cached in [wrap(Counting(*kind), fingerprint=fingerprint) for kind in kinds]:
            assert epoch(cached) == epoch(Counting(cached.split, cached.count))
            assert (cached.reads < 30) == is_warm


def test_two_that_fill_one_cache_together_are_told_apart(wrap):
    train, valid = (wrap(Counting(split), fingerprint="v1") for split in ("train", "valid"))
    for index in 2 * [*range(100)]:
        assert (train[index], valid[99 - index]) == (f"train {index}", f"valid {99 - index}")


@pytest.mark.parametrize("fingerprint", [None, "v1"])
def test_folds_share_one_cache(client, wrap, fingerprint):
    source = Counting()
    parts = [Subset(source, range(start, start + 20)) for start in range(0, 100, 20)]
    for fold in range(5):
        view = ConcatDataset(parts[:fold] + parts[fold + 1 :])
        expected = [f"train {n}" for n in range(100) if n // 20 != fold]
        assert epoch(wrap(view, fingerprint=fingerprint)) == expected
    assert source.reads <= 100 + 5 * CHECKS
    assert len(wrap(source, fingerprint=fingerprint).cache) == 100
    assert client.stats().used_bytes <= MIB


def test_the_order_of_joined_datasets_does_not_matter(wrap):
    epoch(wrap(ConcatDataset([Counting("a"), Counting("b")])))
    parts = [Counting("b"), Counting("a")]
    assert epoch(wrap(ConcatDataset(parts))) == epoch(Counting("b")) + epoch(Counting("a"))
    assert sum(part.reads for part in parts) <= CHECKS


def test_reading_the_dataset_itself_changes_nothing(wrap):
    source = Counting()
    cached = wrap(source)
    for _ in range(2):
        assert all(source[index] == cached[index] for index in range(100))
    assert (len(cached.cache), source.reads <= 300 + 2 * CHECKS) == (100, True)


class Shared(Counting):
    def __init__(self):
        super().__init__()
        self.total = multiprocessing.Value("i")
        self.epoch = multiprocessing.Value("i")

    def __getitem__(self, index):
        with self.total.get_lock():
            self.total.value += 1
        return index + 100 * self.epoch.value


def test_lasting_workers_follow_a_shared_epoch_and_not_a_shared_counter(wrap):
    source = Shared()
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(
        wrap(source, fingerprint="v1"), 10, shuffle=True, **options
    )
    for _ in range(3):
        assert sorted(torch.cat(list(loader)).tolist()) == [*range(100)]
    assert source.total.value < 150
    source.epoch.value = 1
    assert sorted(torch.cat(list(loader)).tolist()) == [*range(100, 200)]


class Lazy:
    """It opens its database in each process that reads."""

    def __init__(self, path):
        self.path = path
        self.database = None

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if self.database is None:
            self.database = sqlite3.connect(self.path)
        return self.database.execute("select ? * factor from t", [index]).fetchone()[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", START_METHODS)
def test_a_handle_is_opened_only_where_samples_are_read(wrap, tmp_path, method):
    with sqlite3.connect(tmp_path / "db") as database:
        database.execute("create table t as select 2 as factor")
    source = Lazy(tmp_path / "db")
    loader = torch.utils.data.DataLoader(
        wrap(source), 25, num_workers=1, multiprocessing_context=method
    )
    assert torch.cat(list(loader)).tolist() == [*range(0, 200, 2)]
    assert source.database is None
    for _ in range(2):
        cached = wrap(source)
        assert (epoch(cached), cached.cache.stats().misses) == ([*range(0, 200, 2)], 100)


def test_with_no_identity_the_cache_is_this_jobs_alone(daemon, client, wrap):
    source = Counting()
    source.lock = threading.Lock()
    source.database = sqlite3.connect(":memory:")
    with pytest.warns(RuntimeWarning, match=r"only this job.*(lock|database)") as said:
        cached = wrap(source)
    loader = torch.utils.data.DataLoader(
        cached, None, num_workers=1, multiprocessing_context="fork"
    )
    assert list(loader) == epoch(cached) == epoch(Counting())
    assert (len(said), client.list(), source.reads <= CHECKS) == (1, [], True)
    del cached, loader
    daemon.wait_until_empty()


class Files:
    def __init__(self, folder):
        self.folder = folder
        self.names = None

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if self.names is None:
            self.names = json.loads((self.folder / "names").read_text())
        return self.names[int((self.folder / str(index)).read_text())]


class BatchedFiles(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Files, BatchedFiles])
@pytest.mark.parametrize("fingerprint", [None, "v1"])
def test_an_edited_file_is_read_again(wrap, tmp_path, fingerprint, kind):
    (tmp_path / "names").write_text('["cat", "dog", "eel"]')
    for index in range(100):
        (tmp_path / str(index)).write_text("2" if index == 43 else "0")
    cached = wrap(kind(tmp_path), fingerprint=fingerprint)
    assert cached.__getitems__(range(100)).count("cat") == 99
    (tmp_path / "37").write_text("01")
    assert cached.__getitems__(range(36, 39)) == ["cat", "dog", "cat"]
    assert cached.cache.stats().misses == 101
    (tmp_path / "names").write_text('["cat", "dog", "emus"]')
    assert wrap(kind(tmp_path), fingerprint=fingerprint)[43] == "emus"


class FromOutside(Counting):
    def __getitem__(self, index):
        return f"{super().__getitem__(index)} {socket.getdefaulttimeout()}"


def test_a_difference_that_no_identity_covers_is_found_by_comparing(wrap, request):
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    for value, is_warm in [(None, False), (90.0, False), (90.0, True), (None, True)]:
        socket.setdefaulttimeout(value)
        cached = wrap(FromOutside())
        assert epoch(cached) == [f"train {index} {value}" for index in range(100)]
        assert (cached.reads < 30) == is_warm


def test_bare_values_of_an_earlier_release_are_hits(client, wrap):
    terms = CacheTerms.of("d", MIB, "keep", "v1")
    old = OpenCache(terms, None, terms.open(client.connection, {"samples": 100}))
    for index in range(100):
        old.set(index, f"train {index}")
    cached = wrap(Counting(), fingerprint="v1")
    assert (epoch(cached), cached.reads <= CHECKS) == (epoch(Counting()), True)
    permuted = wrap(Subset(Counting(), range(99, -1, -1)), fingerprint="v1")
    assert epoch(permuted) == epoch(Counting())[::-1]
