"""`keep`, `clone` and `rollback`."""

import itertools

import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError, NotFoundError, OutOfSpaceError, VersionConflictError
from shmtensor._entries import read
from shmtensor._segments.attachment import Attachment
from shmtensor._wire.commands import Get
from tests.harness import MIB, wait_until


def full(value, size=MIB):
    return np.full(size, value, np.uint8)


def states(client):
    return [(entry.version, entry.state) for entry in client.list("w", all=True)]


def value(client, name="w", **options):
    return int(client.get(name, framework="numpy", **options)[0])


@pytest.mark.slow
@pytest.mark.both_strategies
def test_a_name_keeps_its_previous_versions_until_a_put_says_otherwise(daemon, client):
    client.put("w", full(1), keep=2)
    for number in (2, 3):
        client.put("w", full(number))
    assert client.update("w", full(4)).keep == 2
    for _ in range(2):
        assert states(client) == [(2, "kept"), (3, "kept"), (4, "current")]
        assert (value(client, version=2), value(client)) == (2, 4)
        assert (client.stats().used_bytes, client.stats().retired_bytes) == (3 * MIB, 0)
        daemon.crash()
    held = client.get("w", version=3)
    client.put("w", full(5), keep=1)
    wait_until(lambda: states(client) == [(3, "retired"), (4, "kept"), (5, "current")])
    client.delete("w")
    daemon.crash()
    assert client.list() == []
    del held
    daemon.wait_until_empty()
    assert client.put("w", 1).keep == 0


@pytest.mark.slow
def test_a_kept_version_never_passes_for_a_current_one_that_is_lost(daemon, client):
    client.put("w", full(1), keep=1, strategy="file_system")
    client.put("w", full(2), strategy="file_descriptor")
    daemon.stop()
    daemon.start()
    assert client.list() == []
    daemon.wait_until_empty()


def test_kept_versions_count_against_the_limits(start_daemon):
    client = start_daemon("--max-bytes", "3MiB", "--max-entries", "4").connect()
    for number in (1, 2, 3):
        client.put("w", full(number), keep=9, evictable=True)
    client.put("other", full(0))
    assert states(client) == [(2, "kept"), (3, "current")]
    client.delete("w")
    for _ in range(3):
        client.put("w", full(0, 8), keep=9)
    with pytest.raises(OutOfSpaceError, match="max_entries"):
        client.put("w", full(0, 8))
    assert client.put("w", full(0, 8), keep=2).version == 7


@pytest.mark.both_strategies
def test_a_clone_shares_its_sources_memory_and_outlives_it(daemon, client):
    source = client.put("staging", full(7), metadata={"step": 1})
    clone = client.clone("staging", "prod")
    assert (clone.segments, clone.metadata, clone.version) == (source.segments, {"step": 1}, 1)
    assert client.clone("staging", "prod", metadata={}, keep=1).metadata == {}
    assert client.stats().used_bytes == MIB
    client.delete("staging")
    daemon.crash()
    assert value(client, "prod") == 7
    client.delete("prod")
    daemon.wait_until_empty()


def test_a_clone_under_another_strategy_is_a_copy_that_lasts_as_that_one_does(daemon, client):
    tree = {"a": torch.arange(12).reshape(3, 4).t(), "none": torch.empty(0), "text": "x"}
    client.put("w", tree)
    client.clone("w", "lasting", strategy="file_system")
    daemon.stop()
    daemon.start()
    assert repr(client.get("lasting")) == repr(tree)


def test_ten_variants_that_each_change_a_hundredth(client):
    client.put("base", {key: full(0, MIB // 4) for key in range(100)})
    for tenant in range(1, 11):
        client.clone("base", f"tenant/{tenant}")
        client.update(f"tenant/{tenant}", {tenant: full(tenant, MIB // 4)})
    assert client.stats().used_bytes == 27.5 * MIB
    assert sum(each[0] for each in client.get("tenant/3", framework="numpy").values()) == 3


@pytest.mark.parametrize("secret", ["apart", "tiny", "interleaved"])
def test_new_readers_see_no_byte_outside_the_version(client, secret):
    both = torch.full((1024, 2), 0x53, dtype=torch.uint8)
    both[:, 0] = 1
    public, hidden = {
        "apart": (both[:, 0].clone(), both[:, 1].clone()),
        "tiny": (both[:, 0].clone(), both[:1, 1].clone()),
        "interleaved": (both[:, 0], both[:, 1]),
    }[secret]
    tree = {"public": public, "secret": hidden, "large": full(2)}
    first = client.put("w", tree)

    def assert_holds(name, expected):
        found = client.get(name)
        assert list(found) == list(expected)
        for key, tensor in expected.items():
            assert torch.equal(found[key], torch.as_tensor(tensor)), key

    # With nothing to hide, a clone shares the segment. But a view with gaps does not vouch for the
    # bytes between its elements, so interleaved views are copied, each element by itself.
    whole = client.clone("w", "whole", readers="everyone")
    assert (whole.segments == first.segments) == (secret != "interleaved")
    assert_holds("whole", tree)
    assert first.segments[0] in client.update("w", {"secret": torch.zeros(1)}).segments

    def visible(name):
        grant = read.acquire(client.connection, Get(name))
        buffers = Attachment.of(grant, "read_only").buffers
        return b"".join(buffers[index].tobytes() for index in range(len(grant.reply.sizes)))

    client.clone("w", "own")
    client.clone("w", "open", readers="everyone")
    assert (b"\x53" in visible("own"), b"\x53" in visible("open")) == (True, False)
    assert_holds("open", tree | {"secret": torch.zeros(1)})


def test_a_rollback_is_the_next_version_on_the_names_present_terms(client):
    client.get_or_create("w", lambda: full(1), fingerprint="old", metadata={"a": 1}, keep=3)
    client.put("w", full(2), readers="everyone", idle_ttl=99)
    follower = client.follow("w", framework="numpy")
    entry = client.rollback("w")
    assert (entry.version, entry.fingerprint, entry.metadata) == (3, "old", {"a": 1})
    assert (entry.readers, entry.idle_ttl, entry.keep) == ("everyone", 99, 3)
    assert (follower.current().tensors[0], client.stats().used_bytes) == (1, 2 * MIB)
    assert (client.rollback("w", 2).version, value(client)) == (4, 2)
    with pytest.raises(VersionConflictError):
        client.rollback("w", if_version=3)


def test_refusals_name_a_cure_and_change_nothing(client):
    for number in (1, 2):
        client.put("w", full(number))
    client.share("live", torch.ones(2))
    with pytest.raises(NotFoundError, match=r"version 1 of 'w' was retired.*keep=N"):
        client.rollback("w")
    with pytest.raises(InvalidRequestError, match=r"put\(name, get\(source\)\)"):
        client.clone("live", "w")
    with pytest.raises(InvalidRequestError, match="keep"):
        client.put("w", 1, keep=-1)
    assert states(client) == [(2, "current")]
    client.put("w", client.get("live"))


def test_workers_of_two_releases_that_start_in_turn_hold_two_copies(daemon, client):
    builds, held = [], []

    def start(release):
        def build():
            builds.append(release)
            return full(release)

        held.append(client.get_or_create("w", build, fingerprint=release, framework="numpy"))
        assert held[-1][0] == value(client) == release

    for release in itertools.islice(itertools.cycle([1, 2]), 6):
        start(release)
    assert (builds, client.stats().used_bytes) == ([1, 2], 2 * MIB)
    client.delete("w")  # which asks for a fresh build
    start(1)
    assert builds == [1, 2, 1]
    held.clear()
    client.delete("w")
    daemon.wait_until_empty()
