"""What outlives a crash, a restart and a full stop."""

import dataclasses
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import msgpack
import numpy as np
import psutil
import pytest
import torch

from shmtensor import AccessDeniedError, DaemonUnavailableError, NotFoundError, OutOfSpaceError
from shmtensor._tree.manifest import Summary
from shmtensor._wire import codec
from shmtensor._wire.replies import Reply
from shmtensor.data import SharedList
from shmtensord.state.limits import Limits
from shmtensord.state.model import Peer, Segment, Terms
from shmtensord.state.store import Store
from tests.harness import MIB, is_gone, stop, wait_until, with_small_tmpfs


@pytest.fixture
def hasty_daemon(start_daemon, strategy, launcher):
    """For a test that waits for the grace to end, and in which no holder has to be back by then."""
    return start_daemon("--strategy", strategy, "--grace", "0.1", launcher=launcher)


def described(client):
    return [dataclasses.replace(entry, last_used=0, holders=[]) for entry in client.list(all=True)]


@pytest.mark.both_strategies
def test_every_entry_and_lease_is_back_after_each_kill_9(daemon, client, run):
    client.put("w", np.zeros(1))
    retired = client.get("w")
    client.put("w", {"x": np.arange(MIB)}, metadata={"step": 2}, idle_ttl=999, evictable=True)
    client.put("deleted", 1)
    client.delete("deleted")
    client.put("plain", [1, "two"])
    client.share("shared", shared := torch.zeros(2))
    unnamed, in_flight = (
        SharedList("ab", client=client),
        ForkingPickler.dumps(client.lease("plain")),
    )
    idle = run(
        daemon, "w = client.get('w', framework='numpy'); client.close(); say('held'); pause()"
    )
    idle.hear()
    before = described(client)
    for _ in range(3):
        daemon.crash()
        wait_until(lambda: described(client) == before)
    assert [holder.pid for holder in client.info("w").holders] == [idle.pid]
    assert (client.get("w")["x"][-1], client.get("w", version=1).item()) == (MIB - 1, 0)
    assert pickle.loads(in_flight).tensors == [1, "two"]
    assert list(pickle.loads(pickle.dumps(unnamed))) == ["a", "b"]
    client.get("shared").add_(1)
    assert shared.tolist() == [1, 1]
    assert client.put("deleted", 2).version == 2

    idle.kill()
    del retired, shared, unnamed
    for entry in client.list():
        client.delete(entry.name)
    daemon.wait_until_empty()
    assert daemon.log().count("ended with SIGKILL") == 3


@pytest.mark.both_strategies
def test_a_crash_ends_drafts_and_carries_waits_over(hasty_daemon, run):
    daemon = hasty_daemon
    client = daemon.connect()
    client.put("held", np.ones(1))
    holder = run(daemon, "w = client.get('held', framework='numpy'); say('held'); pause()")
    holder.hear()
    client.delete("held")
    stop(holder.pid)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(client.get, "w", wait=None)
        draft = client.create("w", MIB, np.uint8)
        draft.__enter__()
        daemon.crash()
        with pytest.raises(DaemonUnavailableError, match="was lost"):
            draft.__exit__(None, None, None)
        client.put("w", 7)
        assert waiter.result() == 7
    client.delete("w")
    # The holder has not come back, but its memory is still mapped.
    wait_until(lambda: [each.pid for each in client.list(all=True)[0].holders] == [holder.pid])
    holder.kill()
    daemon.wait_until_empty()


@pytest.mark.parametrize("steps", ["crash claim", "claim crash", "crash claim crash"])
def test_a_transfer_claimed_around_a_crash_is_not_taken_again(daemon, client, run, steps):
    client.put("w", np.ones(1))
    code = """
        from multiprocessing.reduction import ForkingPickler
        parcel = ForkingPickler.dumps(client.lease("w", framework="numpy"))
        # As if the event were lost in the crash. The next call, and no thread, reconnects.
        client.connection.channel._on_event = client.connection.channel._on_close = lambda *_: None
        say(parcel.hex()); pause()
        client.connection.channel.join()
        say(client.info("w").num_leases); pause()
    """
    sender = run(daemon, code)
    parcel = bytes.fromhex(sender.hear())
    for step in steps.split():
        if step == "crash":
            daemon.crash()
        else:
            assert pickle.loads(parcel).tensors == 1
    assert client.info("w").num_leases == 0
    sender.resume()
    assert sender.hear() == "0"


def test_a_transfer_granted_just_before_a_crash_ends_when_it_is_claimed(
    daemon, client, monkeypatch
):
    client.put("w", np.ones(1))
    lease, call = client.lease("w"), client.connection.call

    def call_and_crash(*arguments, **options):
        monkeypatch.undo()
        answer = call(*arguments, **options)
        daemon.crash()
        wait_until(lambda: client.info("w").num_leases == 2)
        return answer

    monkeypatch.setattr(client.connection, "call", call_and_crash)
    assert pickle.loads(pickle.dumps(lease)).tensors == 1
    assert client.info("w").num_leases == 1


@pytest.mark.slow
@pytest.mark.both_strategies
def test_a_call_cut_off_completes_once_or_raises(daemon, client):
    done = threading.Event()

    def publish(name):
        """Each version holds the number of the attempt that made it."""
        seen, attempts = {}, 0
        while not done.is_set():
            attempts += 1
            try:
                version = client.put(name, np.full(9, attempts)).version
                assert version not in seen
                seen[version] = attempts
                with client.lease(name, framework="numpy") as lease:
                    assert (lease.entry.version, lease.tensors[0]) == (version, attempts)
            except DaemonUnavailableError:
                continue
        assert client.info(name).version <= attempts + 15  # a crash may skip a number
        return len(seen)

    with ThreadPoolExecutor() as pool:
        publishers = [pool.submit(publish, name) for name in "ab"]
        try:
            for _ in range(15):
                goal = client.info("a", wait=60).version + random.randint(1, 9)
                client.info("a", min_version=goal, wait=20)
                daemon.crash()
        finally:
            done.set()
            assert min(each.result() for each in publishers) > 0
    for name in "ab":
        client.delete(name)
    daemon.wait_until_empty()


def test_a_commit_whose_answer_was_lost_is_not_applied_twice(daemon, client, monkeypatch):
    decode = codec.decode

    def lose_the_commit(frame, kind):
        if "entry" not in decode(frame, dict):
            return decode(frame, kind)
        monkeypatch.setattr(codec, "decode", decode)
        os.kill(daemon.pid, signal.SIGKILL)
        return Reply(id="no one's")

    monkeypatch.setattr(codec, "decode", lose_the_commit)
    assert client.put("w", np.ones(1)).version == 1
    assert client.stats().pid != daemon.pid
    assert [(entry.version, entry.num_leases) for entry in client.list(all=True)] == [(1, 0)]


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_only_file_system_entries_and_all_numbers_outlive_a_full_stop(daemon, client, how):
    for name in ("file_system", "file_descriptor"):
        client.put(name, np.zeros(1), strategy=name)
        client.put(name, np.arange(3), strategy=name, metadata={"k": 1})
    client.share("shared", torch.ones(1), strategy="file_system")
    client.put("plain", 1)
    held = client.get("file_system")
    before = client.info("file_system")
    getattr(daemon, how)()
    daemon.start()
    assert described(client) == [dataclasses.replace(before, last_used=0, holders=[])]
    assert torch.equal(client.get("file_system"), held)
    assert client.put("file_descriptor", 0).version == 3
    assert "ERROR" not in daemon.log()


def test_damage_costs_one_entry_and_only_orphans_are_swept(start_daemon, run):
    daemon = start_daemon("--strategy", "file_system")
    client, files = daemon.connect(), {}
    for name in ("fine", "missing", "short", "garbled", "cut"):
        earlier = set(daemon.files())
        client.put(name, np.arange(4))
        files[name] = {file.suffix: file for file in set(daemon.files()) - earlier}
    run(daemon, "with client.create('orphan', 4, 'i1'): say('halfway'); pause()").hear()
    daemon.kill()
    files["missing"][".segment"].unlink()
    files["short"][".segment"].chmod(0o600)
    os.truncate(files["short"][".segment"], 8)
    record = files["garbled"][".record"]
    record.write_bytes(record.read_bytes().replace(b"garbled", b"gArbled"))
    os.truncate(files["cut"][".record"], 30)
    strangers = {
        record.with_name(name) for name in ("notes.record", "a.segment", "b" * 24 + ".txt")
    }
    for stranger in strangers:
        stranger.touch()
    daemon.start()
    assert [entry.name for entry in client.list(all=True)] == ["fine"]
    assert client.get("fine").tolist() == [0, 1, 2, 3]
    assert set(daemon.files()) == strangers | set(files["fine"].values())
    assert daemon.log().count("ERROR") == 4
    assert "'short' version 1 is lost" in daemon.log()
    assert client.put("garbled", 0).version == 2


@pytest.mark.slow
def test_the_stored_format_as_documented_opens_and_a_newer_one_is_left_alone(daemon, client):
    """Format 1, written out by hand. A later shmtensor must keep reading exactly this."""
    client.put("first", 0, strategy="file_system")
    folder, segment = daemon.files()[0].parent, "0" * 24
    daemon.stop()
    manifest = {"format": 1, "tree": ["dict", ["x"], [0]], "notes": {}}
    manifest |= {"layouts": [["int16", [2], [1], False, False]], "view_layouts": [0]}
    manifest |= {"storage_segments": [0], "storage_offsets": [0], "storage_sizes": [4]}
    manifest |= {"view_storages": [0], "view_offsets": [0]}
    terms = {"name": "old", "strategy": "file_system", "writable": False, "fingerprint": None}
    terms |= {"metadata": msgpack.packb({"k": 1}), "if_version": None, "idle_ttl": None}
    terms |= {"evictable": False, "device": None, "owner": os.geteuid(), "readers": None}
    creator = {"id": "p", "uid": os.geteuid(), "pid": 1, "command": "c", "label": None}
    creator |= {"hostname": "h", "groups": [0], "admin": False}
    record = {"id": "v", "terms": terms, "creator": creator, "created": 1.0, "number": 7}
    record |= {"segments": [{"id": segment, "size": 4, "strategy": "file_system", "device": "cpu"}]}
    record |= {"manifest": msgpack.packb(manifest), "nbytes": 4, "num_tensors": 1}
    body = msgpack.packb(record | {"epoch": None, "inodes": []})
    stored = {
        f"{segment}.segment": b"\1\0\2\0",
        "4c94485e0c21ae6c41ce1dfe.record": msgpack.packb(
            {"format": 1, "crc32": zlib.crc32(body), "body": body}
        ),
        f"{'1' * 24}.record": msgpack.packb({"format": 4}),
        f"{'1' * 24}.segment": b"the newer record's",
    }
    for name, data in stored.items():
        (folder / name).write_bytes(data)
    daemon.start()
    with client.lease("old") as lease:
        assert (lease.entry.version, lease.entry.metadata) == (7, {"k": 1})
        assert lease.tensors["x"].tolist() == [1, 2]
    client.delete("old")
    assert "it has format 4, and this daemon reads 3" in daemon.log()
    wait_until(lambda: [(folder / name).exists() for name in stored] == [False, False, True, True])


def test_an_entry_that_the_fd_store_has_no_room_for_is_refused(start_daemon):
    prefix = (
        "import sys, shmtensord.cli as c; c.manager.MAX_STORED = 4; del sys.argv[1:4]; c.main()"
    )
    client = start_daemon(prefix=[sys.executable, "-c", prefix]).connect()
    for name in "abc":
        client.put(name, np.ones(1))
    with pytest.raises(OutOfSpaceError, match="fd store is full, at 4 segments"):
        client.put("d", np.ones(1))
    client.put("needs no place there", np.ones(1), strategy="file_system")
    client.delete("a")
    assert client.put("d", np.ones(1)).version == 1


def test_the_serving_process_does_not_outlive_its_supervisor(daemon):
    assert psutil.Process(daemon.pid).ppid() == daemon.process.pid
    client = daemon.connect(timeout=0.5)
    daemon.kill()
    assert is_gone(daemon.pid)
    with pytest.raises(DaemonUnavailableError):
        client.stats()


def test_log_lines_carry_a_priority_for_journald(start_daemon):
    as_journal = 'JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2) exec "$@"'
    daemon = start_daemon(prefix=["sh", "-c", as_journal, "sh"])
    daemon.crash()
    assert [line[:3] for line in daemon.log().splitlines()] == ["<6>", "<3>", "<6>"]


@pytest.mark.parametrize("limit", ["connections", "leases", "entries"])
def test_each_limit_gives_a_clear_refusal(start_daemon, limit):
    daemon = start_daemon(f"--max-{limit}", "3")
    client = daemon.connect()
    client.put("w", np.ones(1))
    wait_until(lambda: client.stats().num_connections == 1)
    more = {
        "connections": lambda n: daemon.connect(label=str(n)),
        "leases": lambda n: client.get("w"),
        "entries": lambda n: client.put(str(n), n),
    }[limit]
    with pytest.raises(OutOfSpaceError, match=f"has 3 {limit}.*max_{limit}"):
        _ = [more(n) for n in range(4)]
    assert client.info("w").version == 1
    with pytest.raises(NotFoundError):
        client.info("3")


def test_a_start_that_fails_for_a_passing_reason_loses_nothing(daemon, client):
    for number in range(100):
        client.put(str(number), np.ones(1), strategy="file_system")
    daemon.stop()
    limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", *daemon._command]
    assert "Too many open files" in subprocess.run(limited, capture_output=True, text=True).stderr
    daemon.start()
    assert client.stats().num_entries == 100


def test_a_held_entry_is_not_evicted_before_its_holder_is_back():
    old, new, peer = Store(Limits(10)), Store(Limits(10)), Peer("peer", 0, 1, "", None, "")
    draft = old.begin(peer, "cached", Terms("cached", evictable=True), 0)
    old.add_segments(draft, [Segment("first", 8, "file_descriptor")])
    new.grace.restore(old.finish(draft, b"", Summary(0, 0), 0), now=100)
    wanted = (
        new.begin(peer, "next", Terms("next"), 100),
        [Segment("second", 8, "file_descriptor")],
    )
    new.grace.end_if_due(served=1.5, now=200)
    with pytest.raises(OutOfSpaceError):
        new.add_segments(*wanted)
    new.grace.end_if_due(served=2, now=201)
    new.add_segments(*wanted)
    assert list(new.versions) == ["next"]


def test_it_comes_back_with_its_runtime_folder_full(run, tmp_path):
    small = with_small_tmpfs(tmp_path, "64k")
    code = f"""
        import subprocess
        folder = {str(tmp_path / "run")!r}
        subprocess.Popen([sys.executable, "-m", "shmtensord", "--address", folder, "--grace", "0"])
        client = shmtensor.connect(folder, timeout=60)
        try:
            for number in range(99):
                client.put(str(number), number)
        except shmtensor.OutOfSpaceError:
            os.kill(client.stats().pid, 9)
        say(len(client.list()) == number < 98)
        for name in "012":
            client.delete(name)
        while len(client.list(all=True)) > number - 3:
            time.sleep(0.05)
        say(client.put("0", None).version)
    """
    program = run(None, code, prefix=small)
    assert [program.hear(), program.hear()] == ["True", "2"]


def test_a_planted_folder_costs_only_its_strategy(daemon, client):
    client.put("w", np.ones(1))
    client.put("gone", 0, strategy="file_system")
    client.delete("gone")
    next(daemon.shm_dir.iterdir()).chmod(0o777)
    daemon.crash()
    assert client.get("w").item() == 1
    with pytest.raises(AccessDeniedError, match="other users can write"):
        client.put("gone", np.ones(1), strategy="file_system")


def test_a_restart_into_a_faulty_configuration_is_refused(start_daemon, tmp_path):
    (file := tmp_path / "daemon.toml").write_text("")
    daemon = start_daemon("--config", str(file))
    file.write_text("max_bites = 1")
    assert "max_bites" in daemon.ctl("restart", check=False).stderr
    assert daemon.connect().stats().pid == daemon.pid


def test_a_full_stop_leaves_no_file_of_a_deleted_entry(daemon, client):
    for name in ("held", "just restored"):
        client.put(name, np.ones(1), strategy="file_system")
    held = client.get("held")
    daemon.crash()
    for name in ("held", "just restored"):
        client.delete(name)
    daemon.stop()
    assert (list(daemon.shm_dir.iterdir()), held.item()) == ([], 1)
