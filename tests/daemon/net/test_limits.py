"""A daemon at each of its limits."""

import contextlib
import itertools
import os
import sys

import numpy as np
import pytest

from shmtensor import NotFoundError, OutOfSpaceError
from shmtensor._units import KIB
from tests.harness import MIB, mapped_file, wait_until, with_small_tmpfs

LARGE = np.zeros(65 * KIB, np.uint8)  # too large to be parked under file_descriptor


def with_fds(count):
    return ["sh", "-c", f'ulimit -n {count} && exec "$@"', "sh"]


def patched(code):
    """A command prefix that runs this code in the daemon first."""
    return [sys.executable, "-c", f"import sys, shmtensord.cli as c\n{code}\n{_MAIN}"]


_MAIN = "del sys.argv[1:4]; c.main()"


def fill(client, tree, **options):
    """Put until the daemon refuses. Returns how many it took, and the refusal."""
    for number in range(5000):
        try:
            client.put(str(number), tree, **options)
        except OutOfSpaceError as error:
            return number, str(error)
    raise AssertionError("the daemon never refused")


def names(client):
    return {entry.name for entry in client.list()}


# The quota


@pytest.mark.parametrize(
    ("tree", "metadata", "size"),
    [
        (bytes(10_000), None, 10_000),
        ("x" * 300, None, 300),
        (list(range(1 << 16, (1 << 16) + 2000)), None, 10_000),
        ({"k" * 10_000: np.ones(1)}, None, 10_000),
        ([np.ones((0, n)) for n in range(1000)], None, 10_000),
        (np.ones(1), {"note": "x" * 10_000}, 10_000),
    ],
    ids=["bytes", "a short str", "ints", "a key", "empty tensors", "metadata"],
)
def test_what_is_no_tensor_counts_against_the_quota(start_daemon, launcher, tree, metadata, size):
    daemon = start_daemon("--max-bytes", "64KiB", launcher=launcher)
    client = daemon.connect()
    taken, refusal = fill(client, tree, metadata=metadata)
    assert "of 64.0 KiB in use" in refusal
    entries, used = client.list(all=True), client.stats().used_bytes
    assert len(entries) == taken > 0
    assert taken * size <= used <= 64 * KIB
    assert used == sum(entry.nbytes + entry.record_bytes for entry in entries)
    for entry in entries:
        client.delete(entry.name)
    daemon.wait_until_empty()


def test_plain_values_count_while_pending_retired_or_restored(daemon, client):
    with client.create("w", 1, np.uint8, metadata={"note": "x" * 9000}):
        assert client.stats().pending_bytes > 9000
    held = client.lease("w")
    client.put("w", bytes(20_000))
    before = client.stats()
    assert 9000 < before.retired_bytes < 20_000 < before.used_bytes - before.retired_bytes
    daemon.crash()
    assert (client.stats().used_bytes, held.entry.version) == (before.used_bytes, 1)


def test_a_daemon_short_of_memory_takes_no_more_plain_values(start_daemon):
    nearly_full = (
        "from shmtensor._os import headroom as h\n"
        "h.limits = lambda: [h.Limit('its cgroup', 1 << 30, 33 << 20)]"
    )
    client = start_daemon(prefix=patched(nearly_full)).connect()
    with pytest.raises(OutOfSpaceError, match=r"daemon is short of memory.*its cgroup has 33"):
        client.put("w", bytes(MIB))
    assert client.list(all=True) == []
    for name in "ab":
        client.put(name, bytes(400 * KIB), evictable=True)
    client.put("w", bytes(MIB))
    assert names(client) == {"b", "w"}


# Eviction


@pytest.mark.parametrize(
    "limit", ["bytes", "bytes of plain values", "entries", "fds", "fd store", "tmpfs", "folder"]
)
def test_evictable_entries_give_way_to_any_limit(start_daemon, launcher, run, limit):
    def in_small_shm():
        flags = ["--strategy", "file_system", "--shm-dir", "/dev/shm"]
        return start_daemon(*flags, prefix=with_small_tmpfs("/dev/shm", "1m"))

    def with_small_state():
        daemon = start_daemon(launcher=launcher)
        daemon.stop()
        daemon._launcher = None
        daemon._command[:0] = with_small_tmpfs(daemon.address / "state", "64k")
        daemon.start()
        return daemon

    start = {
        "entries": lambda: start_daemon("--max-entries", "9", launcher=launcher),
        "fds": lambda: start_daemon("--strategy", "file_system", prefix=with_fds(100)),
        "fd store": lambda: start_daemon(prefix=patched("c.manager.MAX_STORED = 9")),
        "tmpfs": in_small_shm,
        "folder": with_small_state,
    }.get(limit, lambda: start_daemon("--max-bytes", "1MiB", launcher=launcher))
    client, tree = start().connect(), LARGE.tobytes() if "plain" in limit else LARGE
    for name in ("pinned", "held", "used"):
        client.put(name, tree, evictable=name != "pinned")
    with client.lease("held"):
        for number in range(60):
            client.put(f"item {number}", tree, evictable=True)
            client.lease("used").release()
        left = names(client)
        kept = len(left) - 3
        assert 0 < kept < 50
        assert left == {"pinned", "held", "used", *(f"item {n}" for n in range(60 - kept, 60))}
        # Entries that are not evictable then take all their places, before one is refused.
        assert fill(client, tree)[0] >= kept
        assert {"pinned", "held"} <= names(client)
        assert not [name for name in names(client) if name.startswith("item")]


def test_evictable_entries_give_way_to_new_connections(start_daemon):
    daemon = start_daemon("--strategy", "file_system", prefix=with_fds(128))
    client = daemon.connect()
    for number in range(80):
        client.put(str(number), LARGE, evictable=True)
    before = client.stats().num_entries
    others = [daemon.connect(label=str(number)) for number in range(10)]
    assert 0 < others[-1].stats().num_entries < before


@pytest.mark.slow
def test_a_put_just_after_a_crash_waits_until_it_may_evict(start_daemon, launcher):
    daemon = start_daemon("--max-entries", "3", launcher=launcher)
    client = daemon.connect()
    for name in ("held", "old", "newer"):
        client.put(name, np.ones(1), evictable=True)
    with client.lease("held"):
        daemon.crash()
        client.put("w", np.ones(1))
        assert names(client) == {"held", "newer", "w"}


# A full daemon


@pytest.mark.parametrize("limit", ["fds", "connections"])
def test_a_full_daemon_serves_list_and_rm(start_daemon, limit):
    daemon = start_daemon(
        *("--max-entries", "30", "--max-leases", "30"),
        *(("--max-connections", "3") if limit == "connections" else ()),
        prefix=with_fds(128),
    )
    clients = [client := daemon.connect()]
    taken, _ = fill(client, LARGE)
    held = [client.lease("0") for _ in range(30)]
    with contextlib.suppress(OutOfSpaceError):
        for number in itertools.count():
            clients.append(daemon.connect(label=str(number)))
    cause = "max_connections" if limit == "connections" else "out of file descriptors"
    with pytest.raises(OutOfSpaceError, match=cause):
        daemon.connect(label="one more")
    assert len(daemon.ctl("list").stdout.splitlines()) == 1 + taken
    assert "Deleted 1" in daemon.ctl("rm", "1").stdout
    assert (client.stats().num_entries, client.stats().num_leases) == (taken - 1, len(held))


# Parking


@pytest.mark.slow
@pytest.mark.both_strategies
def test_small_entries_outnumber_the_fds(start_daemon, strategy):
    daemon = start_daemon("--strategy", strategy, "--max-entries", "900", prefix=with_fds(700))
    client = daemon.connect()
    client.put("large", LARGE)
    for number in range(899):
        client.put(str(number), {"a": np.full(99, number), "b": np.zeros(1)})
    with pytest.raises(OutOfSpaceError, match="max_entries"):
        client.put("one more", np.ones(1))
    client.put("large", LARGE)

    held = client.get("898", framework="numpy")["a"]
    assert mapped_file(held).endswith(".segment")
    client.get("897", framework="numpy")["a"][:] = 0  # only this reader's copy
    updated = client.update("896", {"b": np.ones(1)})
    client.delete("898")
    daemon.crash()
    assert client.stats().num_entries == 899
    assert [client.get(name, framework="numpy")["a"][0] for name in ("897", "896")] == [897, 896]
    assert (held[0], len(updated.segments)) == (898, 2)

    del held
    for name in names(client) - {"890"}:
        client.delete(name)
    wait_until(lambda: len(client.list(all=True)) == 1)
    files = [*daemon.address.glob("parked/*"), *daemon.shm_dir.rglob("*.segment")]
    assert len(files) == 1
    daemon.stop()
    assert files[0].exists() == (strategy == "file_system")
    daemon.start()
    assert names(client) == ({"890"} if strategy == "file_system" else set())


def test_a_parked_file_that_was_removed_costs_only_its_entry(start_daemon):
    always = "from shmtensord.state.limits import Limits; Limits.should_park = lambda *_: True"
    daemon = start_daemon(prefix=patched(always))
    client = daemon.connect()
    lost, _ = (client.put(name, np.ones(1)) for name in ("lost", "fine"))
    os.unlink(daemon.address / f"parked/{lost.segments[0]}.segment")
    with pytest.raises(NotFoundError, match="removed from under the daemon"):
        client.get("lost")
    assert (client.get("fine", framework="numpy"), client.stats().num_entries) == (1, 2)
