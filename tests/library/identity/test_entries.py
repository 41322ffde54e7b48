"""What was made from an entry is made again once that name has another version."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shmtensor
from shmtensor import NotFoundError
from shmtensor._identity import Reads
from shmtensor.data import CachedDataset

READS = {
    "get": lambda client, name: client.get(name)["bias"],
    "get_many": lambda client, name: client.get_many([name])[0]["bias"],
    "lease": lambda client, name: client.lease(name).tensors["bias"],
    "aget": lambda client, name: asyncio.run(client.aget(name))["bias"],
    "alease": lambda client, name: asyncio.run(client.alease(name)).tensors["bias"],
    "bind": lambda client, name: client.bind(name, torch.nn.Linear(1, 1, device="meta")).bias,
    "info": lambda client, name: torch.tensor(client.info(name).version),
    "follow": lambda client, name: client.follow(name).current().tensors["bias"],
    "list": lambda client, name: torch.tensor(client.list(name + "*")[0].version),
    "a deploy": lambda client, name: client.get_or_create(name, dict)["bias"],
    "own client": lambda client, name: shmtensor.connect(client.address).get(name)["bias"],
}


def put(client, name, value):
    client.put(name, {"weight": torch.ones(1, 1), "bias": torch.full((1,), float(value))}, keep=2)


@pytest.mark.parametrize("way", READS)
def test_a_build_follows_an_entry_whose_name_it_computes(client, way):
    number = 7
    read = READS[way]

    def build():
        return int(read(client, f"part-{number}").item())

    for value in (1, 2):
        put(client, "part-7", value)
        put(client, "part-8", value)
        assert client.get_or_create("sum", build) == value
        put(client, "part-8", 0)
        assert client.get_or_create("sum", build) == value
        assert client.info("sum").version == value


def test_a_name_that_was_missing_counts(client):
    def build():
        try:
            return client.get("base")
        except NotFoundError:
            return 0

    assert client.get_or_create("sum", build) == client.get_or_create("sum", build) == 0
    assert client.info("sum").version == 1
    client.put("base", 5)
    assert client.get_or_create("sum", build) == 5
    client.delete("base")
    assert client.get_or_create("sum", build) == 0


def test_a_build_that_asks_for_one_version_stays(client):
    for value in (1, 2):
        client.put("part-7", value, keep=2)
        assert client.get_or_create("sum", lambda: client.get(f"part-{7}", version=1)) == 1
    assert client.info("sum").version == 1


def test_an_inner_build_counts_by_its_code_until_a_deploy_replaces_it(client):
    def outer():
        return 2 * client.get_or_create("inner", lambda: 1)

    assert client.get_or_create("outer", outer) == 2
    client.delete("inner")
    assert client.get_or_create("outer", outer) == 2
    assert client.info("outer").version == 1
    client.put("inner", 5)
    assert client.get_or_create("outer", outer) == 10


def test_an_entry_that_was_got_earlier_and_kept_counts_by_its_name(client):
    for value in (1, 5):
        client.put("base", value)
        base = functools.cache(lambda: client.get("base"))
        base()
        assert client.get_or_create("sum", lambda: 2 * base()) == 2 * value  # noqa: B023


def test_an_earlier_thread_counts_only_if_it_is_a_pools(client):
    client.put("live", 1)
    go = threading.Event()
    earlier = threading.Thread(target=lambda: go.wait() and client.get("live"))
    earlier.start()
    with Reads() as reads:
        go.set()
        earlier.join()
    assert not reads.stamps
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with Reads() as reads:
            pool.submit(client.get, "live").result()
    assert reads.stamps


class Parts:
    def __init__(self, client):
        self.client = client

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.client.get(f"part-{index}")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sample_is_read_again_once_its_entry_has_changed(client, workers):
    values = [0] * 40
    client.put_many({f"part-{index}": 0 for index in range(40)})
    cached = CachedDataset(Parts(client), "d", max_bytes="1MiB", client=client)
    loader = torch.utils.data.DataLoader(cached, None, num_workers=workers)
    assert list(loader) == list(loader) == values
    assert cached.cache.stats().misses == 40
    values[17] = 1
    client.put("part-17", 1)
    assert list(loader) == values
