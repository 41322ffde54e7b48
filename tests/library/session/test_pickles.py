"""A pickle that is dropped pins nothing for good, and one that is sent arrives."""

import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

from shmtensor import NotFoundError, Queue, Stream
from shmtensor._session import pickles
from shmtensor.data import CachedDataset, SharedCache, SharedList
from tests.harness import child, wait_until


@pytest.fixture(autouse=True)
def short_linger(monkeypatch):
    monkeypatch.setattr(pickles, "LINGER", 0.05)
    monkeypatch.setattr("shmtensor._items.shared_list.packed_list.LINGER", 0.05)


def lease_on_a_deleted_entry(client):
    client.put("w", np.arange(3))
    lease = client.lease("w", framework="numpy")
    client.delete("w")
    return lease


def deleted_cache(client):
    cache = SharedCache("cache", max_bytes="4MiB", client=client)
    client.delete("cache")
    return cache


MAKERS = {
    "lease": lease_on_a_deleted_entry,
    "queue": lambda client: Queue(client=client),
    "stream": lambda client: Stream(client=client),
    "list": lambda client: SharedList([1], client=client),
    "cache": deleted_cache,
    "dataset": lambda client: CachedDataset([1], "set", max_bytes="4MiB", client=client),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_dropped_pickle_pins_nothing(client, kind):
    thing = MAKERS[kind](client)
    for _ in range(3):
        pickle.dumps(thing)
    with pytest.raises(TypeError):
        pickle.dumps([thing, (each for each in ())])
    del thing
    wait_until(lambda: client.stats().num_leases == 0)
    assert client.stats().retired_bytes == 0


def test_only_the_last_pickle_of_a_held_lease_keeps_a_lease(client):
    lease = lease_on_a_deleted_entry(client)
    first, *_ = [pickle.dumps(lease) for _ in range(10)]
    wait_until(lambda: client.stats().num_leases == 2)
    assert pickle.loads(first).tensors.tolist() == [0, 1, 2]


def wait_for_a_later_pickle_to_lapse(client):
    client.put("later", 1)
    later = pickle.dumps(client.lease("later", framework="numpy"))
    client.delete("later")
    wait_until(lambda: not client.list("later", all=True))
    with pytest.raises(NotFoundError, match=r"version is gone.*until the pickle is loaded"):
        pickle.loads(later)


class Wrapper:
    """As the wrappers that send their contents with cloudpickle."""

    def __init__(self, contents):
        self.contents = contents

    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self.contents),)


@pytest.mark.parametrize("wrap", [lambda thing: thing, Wrapper], ids=["bare", "wrapped"])
def test_what_multiprocessing_sends_outlasts_its_senders_copy(client, wrap):
    sending, receiving = multiprocessing.Pipe()
    with sending, receiving:
        queue = Queue(client=client)
        queue.put("item")
        sending.send(wrap([lease_on_a_deleted_entry(client), queue, Stream(client=client)]))
        del queue
        wait_for_a_later_pickle_to_lapse(client)
        lease, queue, stream = receiving.recv()
    assert (lease.tensors.tolist(), queue.get_nowait()) == ([0, 1, 2], "item")
    stream.put(1)


def test_so_does_a_list(client):
    sent = ForkingPickler.dumps(SharedList("ab", client=client))
    wait_for_a_later_pickle_to_lapse(client)
    assert list(pickle.loads(sent)) == ["a", "b"]


def test_so_does_a_lease_in_a_queue_of_ours(client):
    queue = Queue(codec=pickle, client=client)
    queue.put(lease_on_a_deleted_entry(client))
    wait_for_a_later_pickle_to_lapse(client)
    assert queue.get().tensors.tolist() == [0, 1, 2]


def require_values(lease):
    assert lease.tensors.tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_spawned_process_gets_a_lease_that_its_parent_has_dropped(client):
    lease = lease_on_a_deleted_entry(client)
    with child("spawn", require_values, lease):
        lease.release()
