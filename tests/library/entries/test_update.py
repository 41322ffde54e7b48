import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shmtensor
from shmtensor._entries import update as updating
from shmtensor.errors import InvalidRequestError
from tests.harness import MIB, mapped_file, wait_until


def values(tree):
    return {key: tensor.tolist() for key, tensor in tree.items()}


def blocks(count, size=MIB):
    return {f"w{n}": torch.full((size,), n, dtype=torch.uint8) for n in range(count)}


@pytest.mark.both_strategies
def test_unchanged_tensors_are_shared_and_counted_once(daemon, client):
    first = client.put("w", blocks(8), metadata={"step": 1}, idle_ttl=500, evictable=True)
    old = client.get("w")
    second = client.update("w", {"w3": torch.full((MIB,), 9, dtype=torch.uint8)})
    new = client.get("w")
    assert [int(each[-1]) for each in new.values()] == [0, 1, 2, 9, 4, 5, 6, 7]
    assert int(old["w3"][-1]) == 3
    assert mapped_file(new["w0"]) == mapped_file(old["w0"]) != mapped_file(new["w3"])
    assert (second.version, second.nbytes, second.num_tensors) == (2, 8 * MIB, 8)
    for field in ("metadata", "strategy", "idle_ttl"):
        assert getattr(second, field) == getattr(first, field)
    assert not second.evictable
    stats = client.stats()
    assert (stats.used_bytes, stats.retired_bytes) == (9 * MIB, 0)
    del old, new
    client.delete("w")
    daemon.wait_until_empty()


def test_the_quota_counts_shared_bytes_once(start_daemon):
    with start_daemon("--max-bytes", "10MiB").connect() as client:
        client.put("w", blocks(8))
        held = client.get("w")
        client.update("w", blocks(2))
        with pytest.raises(shmtensor.OutOfSpaceError, match="cannot publish 'w'"):
            client.update("w", blocks(1))
        assert [entry.version for entry in client.list(all=True)] == [1, 2]
        assert len(held) == 8


def test_changes_merge_into_nested_trees(client):
    one, two = torch.ones(1), torch.full((2, 2), 2, dtype=torch.int8)
    client.put("w", {"model": {"a": one, "b": one + 0}, "list": [one + 0, (1, 2)], "step": 1})
    changed = {"model": {"b": two, "c": two}, "list": {-1: (5, two)}, "step": 2, 7: None}
    assert client.update("w", changed, metadata={"new": 1}).metadata == {"new": 1}
    tree = client.get("w")
    assert list(tree) == ["model", "list", "step", 7]
    assert values(tree["model"]) == {"a": [1], "b": two.tolist(), "c": two.tolist()}
    assert tree["list"][1][1] is tree["model"]["b"] is tree["model"]["c"]
    assert (tree["list"][0].tolist(), tree["list"][1][0], tree["step"]) == ([1], 5, 2)
    assert client.update("w", {"list": []}, metadata={}).metadata == {}
    assert client.get("w")["list"] == []

    client.put("bare", one)
    client.update("bare", two)
    assert torch.equal(client.get("bare"), two)


def test_dtype_casts_what_changed(client):
    client.put("w", {"a": torch.ones(2).bfloat16(), "b": torch.ones(1)})
    client.update("w", {"a": torch.zeros(2), "n": torch.arange(2)}, dtype="bf16")
    dtypes = [each.dtype for each in client.get("w").values()]
    assert dtypes == [torch.bfloat16, torch.float32, torch.int64]


def test_ties_hold(client):
    tied, sparse = torch.zeros(4), torch.eye(2).to_sparse()
    client.put("w", {"embed": tied, "head": tied, "s": sparse, "t": sparse, "x": torch.zeros(0)})
    for changed in ({}, {"head": tied + 1}, {"embed": tied + 2, "head": tied + 2}):
        client.update("w", changed)
        tree = client.get("w")
        assert tree["embed"] is tree["head"]
        assert torch.equal(tree["embed"], changed.get("head", tied))
        assert torch.equal(tree["t"].to_dense(), torch.eye(2))
    client.update("w", {"s": sparse * 3})
    assert torch.equal(client.get("w")["t"].to_dense(), torch.eye(2) * 3)


def test_views_of_one_storage_are_updated_apart_unless_they_overlap(client):
    flat = torch.arange(12.0)
    tree = {"a": flat[:4], "b": flat[4:8], "c": flat[8:], "bits": flat.view(torch.uint8)[33:]}
    client.put("w", tree)
    assert client.update("w", {"b": torch.zeros(1)}).nbytes == 4 * 9
    with pytest.raises(InvalidRequestError, match=r"\['c'\] alone: tree\['bits'\] is another view"):
        client.update("w", {"c": torch.zeros(4)})
    client.update("w", {"a": None})  # which leaves so little that it all moves
    got = client.get("w")
    assert got["bits"].data_ptr() == got["c"].data_ptr() + 1
    assert (got["c"].tolist(), got["b"].tolist()) == ([8, 9, 10, 11], [0])


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (torch.ones(1), "is a dict, so its changes must be one, not Tensor"),
        ({"a": torch.ones(2), "b": torch.zeros(2)}, r"tree\['a'\] and tree\['b'\] are tied"),
        ({"a": object()}, r"tree\['a'\]: its type is object"),
        ({1.5: 1}, "its key 1.5"),
        ({"list": {2: 0}}, r"tree\['list'\]\[2\]: that list has 2 items"),
    ],
)
def test_a_bad_change_is_refused_and_costs_nothing(client, changed, cause):
    tied = torch.ones(2)
    client.put("w", {"a": tied, "b": tied, "list": [0, 1]})
    with pytest.raises(InvalidRequestError, match=cause) as kept:
        client.update("w", changed)
    assert [(e.version, e.num_leases) for e in client.list(all=True)] == [(1, 0)], kept


def test_only_an_existing_snapshot_at_the_given_version_is_updated(client):
    with pytest.raises(shmtensor.NotFoundError, match="no entry named 'w'"):
        client.update("w", {})
    client.share("w", {"a": torch.ones(1)})
    with pytest.raises(InvalidRequestError, match="made by share"):
        client.update("w", {})
    client.put("w", {"a": 1})
    with pytest.raises(shmtensor.VersionConflictError, match="at version 2"):
        client.update("w", {"a": 2}, if_version=1)
    assert client.update("w", {"a": 2}, if_version=2).version == 3


def test_a_built_entry_keeps_its_fingerprint_and_a_model_its_notes(client):
    def load():
        make = lambda: torch.nn.Linear(2, 2)  # noqa: E731
        return client.get_or_create_module("m", lambda: make().eval(), skeleton=make, fingerprint=1)

    load()
    client.update("m", {"bias": torch.full((2,), 7.0)})
    model = load()
    assert (model.bias.tolist(), model.training) == ([7, 7], False)


@pytest.mark.both_strategies
def test_any_number_of_updates_keeps_an_entry_compact(client):
    draw, expected = random.Random(0), blocks(200, 4096)
    client.put("w", expected)
    for step in range(150):
        keys = draw.sample(sorted(expected), 60 if step % 70 == 69 else 1)
        changed = {key: torch.randint(9, (draw.randint(1, 900),)) for key in keys}
        expected |= changed
        entry = client.update("w", changed)
        assert client.stats().used_bytes <= 1.5 * entry.nbytes
        assert len(entry.segments) <= updating.MAX_SEGMENTS
    assert values(client.get("w")) == values(expected)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.randoms(use_true_random=True), st.integers(1, 30), st.integers(1, 300))
def test_compaction_copies_a_small_multiple_of_what_changes(draw, at_once, hot):
    homes, sizes, written = [0] * 300, [300], 0
    for _ in range(300):
        changed = set(range(start := draw.randrange(hot), min(start + at_once, 300)))
        live = {}
        for index, home in enumerate(homes):
            if index not in changed:
                live[home] = live.get(home, 0) + 1
        reused = updating.segments_to_reuse(live, sizes, len(changed), 300)
        homes = [h if h in reused and n not in changed else len(sizes) for n, h in enumerate(homes)]
        sizes.append(homes.count(len(sizes)))
        written += sizes[-1]
        assert sum(sizes[home] for home in set(homes)) <= 450
        assert len(set(homes)) <= updating.MAX_SEGMENTS
    assert written <= 4 * 300 * at_once


def test_concurrent_updates_all_land(daemon, client, run):
    client.put("w", {"base": np.ones(9)})
    code = """
        pause()
        for step in range(25):
            client.update("w", {f"{os.getpid()} {step}": np.full(3, step)})
    """
    programs = [run(daemon, code) for _ in range(3)]
    for program in programs:
        program.resume()
    for program in programs:
        program.finish()
    assert (client.info("w").version, len(client.get("w"))) == (76, 76)


class Paused(dict):
    """Changes that stop their update halfway, once."""

    def __init__(self, **changes):
        super().__init__(changes)
        self.reached, self.resume = threading.Event(), threading.Event()

    def items(self):
        self.reached.set()
        assert self.resume.wait(60)
        return super().items()


@pytest.mark.parametrize("if_version", [None, 1])
def test_a_put_during_an_update_is_not_lost(client, if_version):
    client.put("w", {"a": 1, "b": 1})
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(client.update, "w", changed := Paused(a=3), if_version=if_version)
        assert changed.reached.wait(60)
        with pytest.raises(shmtensor.NotFoundError, match="still being built"):
            client.update("w", {}, wait=0)
        client.put("w", {"a": 2, "b": 2})
        changed.resume.set()
        assert isinstance(update.exception(), shmtensor.VersionConflictError) == bool(if_version)
    assert client.get("w") == {"a": 2 if if_version else 3, "b": 2}


def test_a_killed_updater_leaves_nothing_and_gives_up_its_turn(daemon, client, run):
    client.put("w", blocks(2))
    code = """
        from shmtensor._entries.draft import Draft
        Draft.commit = lambda *_, **__: (say("filled"), pause())
        client.update("w", {"w0": np.ones(1 << 20, np.uint8)})
    """
    program = run(daemon, code)
    program.hear()
    program.kill()
    assert client.update("w", {}).version == 2
    wait_until(lambda: client.stats().used_bytes == 2 * MIB)


@pytest.mark.slow
@pytest.mark.both_strategies
def test_versions_that_share_segments_survive_a_crash(daemon, client, strategy):
    client.put("w", blocks(4))
    old = client.lease("w")
    client.update("w", {"w0": torch.ones(5)})
    daemon.crash()
    assert client.stats().used_bytes == 4 * MIB + 20
    old.release()
    client.update("w", {"w1": torch.ones(MIB // 4)})
    if strategy == "file_system":
        daemon.stop()
        daemon.start()
    else:
        daemon.crash()
    assert [int(each[-1]) for each in client.get("w").values()] == [1, 1, 2, 3]
    client.delete("w")
    daemon.wait_until_empty()
