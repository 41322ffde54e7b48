import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError, NotFoundError, OutOfSpaceError, VersionConflictError
from shmtensor._units import KIB, MIB
from tests.harness import child

pytestmark = pytest.mark.both_strategies


def numbered(count, size=4, plus=0):
    return {f"e{n}": {"x": np.full(size, n + plus)} for n in range(count)}


def firsts(trees):
    return [int(tree["x"][0]) for tree in trees]


def test_trees_of_any_size_come_back_in_order(client):
    trees = {"small": torch.arange(3), "plain": [1, "a"], "large": torch.ones(MIB), "none": None}
    assert [entry.name for entry in client.put_many(trees)] == [*trees]
    large, small, plain, again = client.get_many(["large", "small", "plain", "small"])
    small.add_(1)
    assert torch.equal(large, trees["large"])
    assert plain == [1, "a"]
    assert again.tolist() == client.get("small").tolist() == [0, 1, 2]
    assert client.put_many({}) == client.get_many([]) == []


def test_each_has_its_own_versions_and_leases(daemon, client):
    client.put_many(numbered(3))
    kept = client.get_many(["e0", "e1", "e2"])[1]
    assert [entry.num_leases for entry in client.list()] == [0, 1, 0]
    client.update("e0", {"y": np.ones(2)})
    client.clone("e2", "copy")
    client.delete("e1"), client.delete("e2")
    assert firsts([client.get("e0"), kept, client.get("copy")]) == [0, 1, 2]
    assert client.info("e0").version == 2
    del kept
    client.delete("e0"), client.delete("copy")
    daemon.wait_until_empty()


def check_is_two(tree):
    assert tree["x"].tolist() == [2] * 4


@pytest.mark.slow
def test_one_can_be_sent_on(client):
    client.put_many(numbered(4))
    with child("spawn", check_is_two, client.get_many(numbered(4))[2]):
        pass
    assert firsts([pickle.loads(pickle.dumps(client.lease("e3"))).tensors]) == [3]


def test_a_batch_that_fails_changes_nothing(start_daemon, strategy):
    with start_daemon("--max-bytes", "1MiB", "--strategy", strategy).connect() as client:
        client.put("e1", 1)
        for error, message, trees, options in [
            (InvalidRequestError, "in 'bad'", numbered(3) | {"bad": object()}, {}),
            (VersionConflictError, "e1", numbered(3), {"if_version": 0}),
            (OutOfSpaceError, "max", numbered(3, MIB // 16), {}),
        ]:
            with pytest.raises(error, match=message):
                client.put_many(trees, **options)
        with pytest.raises(NotFoundError, match="e2"):
            client.get_many(["e1", "e2"])
        assert [(e.name, e.version, e.num_leases) for e in client.list(all=True)] == [("e1", 1, 0)]


def test_a_reader_sees_all_of_a_batch_or_none(client):
    client.put_many(numbered(20))

    def publish():
        for plus in range(40):
            client.put_many(numbered(20, plus=plus))

    with ThreadPoolExecutor() as pool:
        publisher = pool.submit(publish)
        while not publisher.done():
            seen = firsts(client.get_many(numbered(20)))
            assert seen == [*range(seen[0], seen[0] + 20)]
        publisher.result()


def test_they_survive_a_crash_and_deleted_ones_show_as_stranded(daemon, client):
    client.put_many(numbered(8, 16 * KIB))
    for name in ("e1", "e5"):
        client.delete(name)
    client.put("e2", {"x": np.full(1, 20)})
    assert "384.0 KiB" in daemon.ctl("stats").stdout
    daemon.crash()
    names = [entry.name for entry in client.list()]
    assert firsts(client.get_many(names)) == [0, 20, 3, 4, 6, 7]
    assert client.stats().stranded_bytes == 3 * 128 * KIB


@pytest.mark.slow
def test_a_hundred_thousand_fit_under_a_low_limit_of_fds(start_daemon):
    daemon = start_daemon(prefix=["prlimit", "--nofile=1024"])
    with daemon.connect() as client:
        client.put_many(trees := numbered(100_000))
        assert client.stats().num_entries == 100_000
        assert firsts(client.get_many([*trees][::100])) == [*range(0, 100_000, 100)]


def test_trees_that_are_nearly_alike_keep_their_differences(client):
    matrix = np.arange(4).reshape(2, 2)
    whole = np.arange(8)
    trees = {
        "int": [matrix + 1, 1],
        "int again": [matrix + 2, 1],
        "float": [matrix + 3, 1.0],
        "bool": [matrix + 4, True],
        "transposed": [matrix.T, 1],
        "tuple": (matrix + 5, 1),
        "apart": [np.arange(4), np.arange(4)],
        "overlapping": [whole[:4], whole[2:6]],
    }
    client.put_many(trees)
    got = client.get_many(list(trees), framework="numpy")
    assert repr(got) == repr(list(trees.values()))
    assert np.shares_memory(*got[-1])


def test_replaced_entries_count_once_against_max_entries(start_daemon, strategy):
    client = start_daemon("--strategy", strategy, "--max-entries", "10").connect()
    for count in (6, 6, 7, 10, 10):
        client.put_many(numbered(count, plus=count))
        assert client.stats().num_entries == count
    with pytest.raises(OutOfSpaceError, match=r"would pass its limit of 10; .* max_entries"):
        client.put_many(numbered(11))
    assert firsts(client.get_many(list(numbered(10)))) == list(range(10, 20))


@pytest.mark.parametrize("replaced_are_oldest", [True, False])
def test_a_batch_evicts_as_many_entries_as_it_adds(start_daemon, strategy, replaced_are_oldest):
    client = start_daemon("--strategy", strategy, "--max-entries", "10").connect()
    others = {f"other {n}": n for n in range(4)}
    for batch in (numbered(6), others) if replaced_are_oldest else (others, numbered(6)):
        client.put_many(batch, evictable=True)
    client.put_many(numbered(8))
    assert {entry.name for entry in client.list()} == {*numbered(8), "other 2", "other 3"}


def test_a_batch_needs_room_for_the_old_and_the_new_bytes_and_no_more(start_daemon, strategy):
    client = start_daemon("--strategy", strategy, "--max-bytes", str(13 * 64 * KIB)).connect()
    for count in (6, 6, 7):
        client.put_many(numbered(count, 8 * KIB))
        assert client.stats().used_bytes == count * 64 * KIB
    with pytest.raises(OutOfSpaceError, match="max-bytes"):
        client.put_many(numbered(7, 8 * KIB))
