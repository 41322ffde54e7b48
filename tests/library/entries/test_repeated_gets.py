"""A get of what this process has just got makes no request, and no one can tell otherwise."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest

import shmtensor
from shmtensor._entries import repeating
from shmtensor._segments import mapping
from shmtensor._wire import permits
from tests.harness import MIB, STRATEGIES, stop, wait_until

# A reader that answers each line with the value of "w", after it has got a permit for it.
READER = """
    from shmtensor._entries import repeating
    repeating._UNUSED_SECONDS = 1e9
    def value():
        try:
            return client.get("w", framework="numpy")[0]
        except shmtensor.NotFoundError:
            return None
    for line in sys.stdin:
        say(value())
        value()
"""


def filled(value, size=4096):
    return np.full(size, value, np.uint8)


def get(client, name="w", **options):
    return client.get(name, framework="numpy", **options)


def is_repeat(array):
    return permits.is_repeat(mapping.find(array.ctypes.data).hold.id)


def repeated(client, name="w", **options):
    """On a busy machine, a permit may run out before it is used."""
    found = []
    wait_until(
        lambda: found.clear() or found.append(get(client, name, **options)) or is_repeat(*found)
    )
    return found.pop()


def ask(reader):
    reader.resume()
    return reader.hear()


@pytest.fixture(params=["through the daemon's fd", "through a kept fd"])
def either_way(request, monkeypatch):
    """The second is the way of another user, or of a container."""
    if request.param == "through a kept fd":
        monkeypatch.setattr(repeating, "_leads_to", lambda *_: False)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "disk"])
def test_it_needs_no_daemon_and_has_its_own_pages(daemon, client, either_way, monkeypatch):
    monkeypatch.setattr(repeating, "_UNUSED_SECONDS", 60)
    client.put("w", filled(7))
    first = repeated(client)
    first[:] = 1
    stop(daemon.pid)
    second = get(client, min_version=1)
    third = get(client, version=1, mode="read_only")
    os.kill(daemon.pid, signal.SIGCONT)
    assert (first[0], second[0], third[0]) == (1, 7, 7)
    assert not third.flags.writeable
    [holder] = client.info("w").holders
    assert (holder.pid, holder.num_leases) == (os.getpid(), 3)
    assert client.delete("w").num_leases == 3
    assert [entry.state for entry in client.list(all=True)] == ["retired"]
    del first, second, third
    assert client.list(all=True) == []
    daemon.wait_until_empty()


def test_options_are_still_checked(client):
    client.put("w", filled(1))
    for options in [{"version": True}, {"min_version": -1}, {"wait": -1}, {"mode": "shared"}]:
        repeated(client)
        with pytest.raises(shmtensor.InvalidRequestError):
            get(client, **options)
    for options in [{"version": 2}, {"min_version": 2}]:
        with pytest.raises(shmtensor.NotFoundError):
            get(client, **options)


@pytest.mark.slow
def test_it_follows_the_daemon_through_any_changes(start_daemon):
    daemon = start_daemon("--max-bytes", str(12 * 4096))
    chance = random.Random(1)
    with daemon.connect() as reader, daemon.connect(label="writer") as writer:
        held = []
        repeats = 0
        for step in range(600):
            name, other = chance.sample("abcd", 2)
            tree = {"x": filled(step % 256), "y": filled(0)}
            changes = [
                (writer.put, [name, tree], {"evictable": chance.random() < 0.5, "keep": step % 2}),
                (writer.put_many, [{name: tree, other: tree}], {"evictable": True}),
                (writer.update, [name, {"x": tree["x"]}], {}),
                (writer.clone, [other, name], {}),
                (writer.rollback, [name], {}),
                (writer.delete, [name], {}),
            ]
            change, arguments, options = chance.choice(changes)
            try:
                change(*arguments, **options)
            except (shmtensor.NotFoundError, shmtensor.OutOfSpaceError):
                held.clear()
            for name in "abcd":
                try:
                    got = get(reader, name)["x"]
                except shmtensor.NotFoundError:
                    assert writer.list(name) == []
                    continue
                repeats += is_repeat(got)
                with writer.lease(name, framework="numpy") as truth:
                    assert got[0] == truth.tensors["x"][0]
                if chance.random() < 0.1:
                    held.append(got)
                del got
            writer.stats()  # which takes the writer's own releases along
            assert reader.stats().num_leases == len(held)
        assert repeats > 300


@pytest.mark.parametrize("ending", ["crash", "kill", "stop"])
def test_a_stopped_reader_is_not_stale_after_the_daemon_has_gone(daemon, client, run, ending):
    client.put("w", filled(1))
    # Its channel's thread never hears of the hang-up, as if that thread were starved.
    starved = """
    from shmtensor._session.channel import Channel
    Channel._close = lambda self: time.sleep(1000)
    from shmtensor._wire.commands import Get
    from shmtensor._entries import repeating
    from shmtensor._frameworks.trees import Viewing
    repeating._UNUSED_SECONDS = 1e9
    def is_served():
        got = repeating.get(client.connection, Get("w"), Viewing(None, "numpy"))
        return got is not repeating.MISS
    repeating._leads_to = lambda *_: False
    while not is_served():
        client.get("w", framework="numpy")
    say("ready")
    pause()
    say(is_served())
    """
    readers = [run(daemon, READER), run(daemon, starved)]
    assert (ask(readers[0]), readers[1].hear()) == ("1", "ready")
    for reader in readers:
        stop(reader.pid)
    getattr(daemon, ending)()
    if ending != "crash":
        daemon.start()
    client.put("w", filled(2))
    for reader in readers:
        reader.resume()
        os.kill(reader.pid, signal.SIGCONT)
    assert [reader.hear() for reader in readers] == ["2", "False"]


def test_its_tensors_are_held_again_after_a_crash(daemon, client):
    client.put("w", filled(1))
    array = repeated(client)
    daemon.crash()
    assert [holder.pid for holder in client.info("w").holders] == [os.getpid()]
    del array
    assert client.info("w").holders == []


@pytest.mark.both_strategies
def test_a_stopped_reader_keeps_no_memory_and_blocks_no_eviction(start_daemon, run, strategy):
    daemon = start_daemon("--max-bytes", str(MIB), "--strategy", strategy)
    with daemon.connect() as client:
        client.put("w", filled(1, MIB), evictable=True)
        reader = run(daemon, READER.replace("        value()\n", ""))
        assert [ask(reader), ask(reader)] == ["1", "1"]
        wait_until(lambda: not client.info("w").holders)
        stop(reader.pid)
        client.put("other", filled(2, MIB))
        assert [entry.name for entry in client.list(all=True)] == ["other"]
        files = [os.readlink(link) for link in Path(f"/proc/{reader.pid}/fd").iterdir()]
        assert not [file for file in files if "memfd:shmtensor" in file or ".segment" in file]
        os.kill(reader.pid, signal.SIGCONT)
        assert ask(reader) == "None"


def test_it_counts_as_a_use_and_as_a_lease_for_eviction(start_daemon):
    with start_daemon("--max-bytes", str(3 * MIB)).connect() as client:
        for name in "ab":
            client.put(name, filled(1, MIB), evictable=True)
        repeated(client, "a")
        get(client, "b")
        client.stats()
        repeated(client, "a")
        client.put("c", filled(1, MIB), evictable=True)
        client.put("d", filled(1, MIB))
        assert [entry.name for entry in client.list()] == ["a", "c", "d"]
        client.put("e", filled(1, MIB))
        assert [entry.name for entry in client.list()] == ["c", "d", "e"]
        held = repeated(client, "c")
        with pytest.raises(shmtensor.OutOfSpaceError):
            client.put("f", filled(1, MIB))
        del held
        client.put("f", filled(1, MIB))


@pytest.mark.slow
def test_it_keeps_an_entry_from_expiring(client):
    client.put("w", filled(1), idle_ttl=2)
    repeated(client)
    client.put("clock", filled(1), idle_ttl=4)
    wait_until(lambda: get(client)[0] and not client.list("clock"))
    wait_until(lambda: not client.list("w"))


def test_what_is_remembered_is_bounded_and_let_go(client, either_way):
    client.put_many({str(index): filled(1) for index in range(200)})
    wait_until(lambda: not repeating._remembered)
    before = len(os.listdir("/proc/self/fd"))
    for index in range(200):
        get(client, str(index))
    assert len(os.listdir("/proc/self/fd")) <= before + repeating._MOST_FDS
    wait_until(lambda: not repeating._remembered and len(os.listdir("/proc/self/fd")) <= before)


def test_a_forked_child_asks_for_itself(daemon, client, run):
    client.put("w", filled(1))
    code = """
        client.get("w", framework="numpy")
        if not os.fork():
            held = client.get("w", framework="numpy")
            say(os.getpid())
        pause()
    """
    program = run(daemon, code)
    child = int(program.hear())
    wait_until(lambda: [holder.pid for holder in client.info("w").holders] == [child])
