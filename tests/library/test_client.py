"""Names, versions, leases and modes."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import shmtensor
from shmtensor import InvalidRequestError, NotFoundError, VersionConflictError
from tests.harness import MIB, mapped_file, wait_until

pytestmark = pytest.mark.both_strategies


def test_an_entry_describes_itself(daemon, strategy):
    before = time.time()
    client = daemon.connect(label="trainer")
    entry = client.put(
        "a/b c", [torch.ones(4), torch.ones(2)], metadata={"step": np.int64(3), 1: b"x"}
    )
    assert entry == client.info("a/b c") == client.list()[0]
    assert (entry.name, entry.version, entry.state) == ("a/b c", 1, "current")
    assert (entry.nbytes, entry.num_tensors, entry.num_leases, entry.holders) == (24, 2, 0, [])
    assert (entry.strategy, entry.device, entry.metadata) == (strategy, "cpu", {"step": 3, 1: b"x"})
    assert (entry.creator.pid, entry.creator.label) == (os.getpid(), "trainer")
    assert before <= entry.created <= entry.last_used <= time.time()
    assert len(daemon.files()) == 2 * (strategy == "file_system")  # a segment and its record


def test_versions_keep_rising_across_delete(client):
    assert [client.put("w", n).version for n in range(2)] == [1, 2]
    client.delete("w")
    with pytest.raises(KeyError, match=r"^there is no entry named 'w'$"):
        client.get("w")
    with pytest.raises(NotFoundError):
        client.delete("w")
    assert client.put("w", 0).version == 3


def test_if_version(client):
    client.put("w", 1, if_version=0)
    for stale in (0, 2):
        with pytest.raises(VersionConflictError, match="it is at version 1"):
            client.put("w", 2, if_version=stale)
    client.put("w", 3, if_version=1)
    assert client.get("w") == 3


def test_a_retired_version_is_there_only_while_held(client):
    client.put("w", torch.ones(4))
    old = client.get("w")
    client.put("w", torch.zeros(8))
    assert client.get("w", version=1).tolist() == [1] * 4
    assert [(e.version, e.state) for e in client.list(all=True)] == [(1, "retired"), (2, "current")]
    stats = client.stats()
    assert (stats.used_bytes, stats.retired_bytes, stats.num_entries) == (48, 16, 1)
    del old
    with pytest.raises(NotFoundError, match="no one holds it"):
        client.get("w", version=1)
    assert client.stats().used_bytes == 32


def test_list_takes_a_glob(client):
    for name in ("b/2", "a/1", "b/1"):
        client.put(name, None)
    assert [entry.name for entry in client.list("b/*")] == ["b/1", "b/2"]


def test_a_slice_outlives_release_close_delete_and_a_new_put(daemon, client):
    client.put("w", {"x": torch.arange(MIB)})
    reader = daemon.connect(label="reader")
    lease = reader.lease("w")
    kept = lease.tensors["x"][-3:].numpy()
    lease.release()
    with pytest.raises(InvalidRequestError, match="released"):
        _ = lease.tensors
    reader.close()
    with pytest.raises(InvalidRequestError, match="closed"):
        reader.get("w")
    assert [holder.label for holder in client.delete("w").holders] == ["reader"]
    client.put("w", {"x": torch.zeros(MIB)})
    client.delete("w")
    assert kept.tolist() == [MIB - 3, MIB - 2, MIB - 1]
    assert client.stats().retired_bytes == 8 * MIB
    del kept
    daemon.wait_until_empty()
    wait_until(lambda: client.stats().num_connections == 1)


def test_a_lease_is_a_context_manager(client):
    client.put("w", torch.ones(2), metadata={"k": 1})
    with client.lease("w") as lease:
        assert (lease.entry.metadata, lease.entry.num_leases) == ({"k": 1}, 1)
        assert lease.entry.holders[0].pid == os.getpid()
    assert client.stats().num_leases == 0


def test_a_lease_pickles_as_a_handle_that_keeps_its_version(client):
    client.put("w", {"big": torch.ones(MIB), "other": torch.ones(1)})
    with client.lease("w", keys=["big"], framework="numpy") as lease:
        assert len(pickle.dumps(client)) < 1000
        lease.tensors["big"][5] = 9
        packed = pickle.dumps(lease)
    assert len(packed) < 6000
    client.delete("w")
    with pickle.loads(packed) as lease:
        assert list(lease.tensors) == ["big"]
        assert lease.tensors["big"][4:7].tolist() == [1, 9, 1]
        assert client.stats().num_leases == lease.entry.num_leases == 1
    with pytest.raises(NotFoundError, match="version is gone"):
        pickle.loads(packed)


def test_a_put_is_a_snapshot_and_a_write_reaches_no_other_reader(daemon, client, run):
    source = torch.zeros(2 * MIB)
    client.put("w", source)
    source += 1
    mine, other = client.get("w"), client.get("w")
    writer = run(daemon, "w = client.get('w', framework='numpy'); w += 5; say(w[-1]); pause()")
    assert writer.hear() == "5.0"
    mine += 2
    assert (mine[-1], other.abs().max(), client.get("w").abs().max()) == (2, 0, 0)


def test_read_only_mode(daemon, client, run):
    client.put("w", torch.zeros(4))
    with pytest.raises(ValueError, match="read-only"):
        client.get("w", mode="read_only", framework="numpy")[0] = 1
    code = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        w = client.get('w', mode='read_only', framework='numpy')
        ctypes.memset(w.ctypes.data, 1, 4)
    """
    assert run(daemon, code).process.wait() == -signal.SIGSEGV
    assert client.get("w", mode="read_only").tolist() == [0] * 4


def test_shared_mode_is_refused_for_a_snapshot(client):
    client.put("w", torch.zeros(4))
    with pytest.raises(InvalidRequestError, match=r"share\(\)"):
        client.get("w", mode="shared")
    assert client.stats().num_leases == 0


def test_a_wait_holds_up_no_other_thread(client):
    with ThreadPoolExecutor() as pool:
        second = pool.submit(client.get, "w", min_version=2, wait=None)
        first = pool.submit(client.get, "w", wait=60)
        client.put("w", "first")
        assert first.result() == "first"
        assert not second.done()
        client.put("w", "second")
        assert second.result() == "second"


def test_a_wait_runs_out(daemon):
    client, began = daemon.connect(), time.monotonic()
    with pytest.raises(NotFoundError):
        client.get("w", wait=0.2)
    assert time.monotonic() - began >= 0.2


@pytest.mark.slow
def test_many_threads_share_a_client(daemon, client):
    def work(number):
        for step in range(40):
            client.put(f"w{number}", torch.tensor([number, step]))
            assert client.get(f"w{number}").tolist() == [number, step]
        client.delete(f"w{number}")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    daemon.wait_until_empty()


def test_an_idle_entry_expires_but_not_under_a_lease(client):
    held = client.get_or_create("held", lambda: torch.ones(1), idle_ttl=0.01)
    client.put("idle", torch.ones(1), idle_ttl=0.3)
    wait_until(lambda: [entry.name for entry in client.list()] == ["held"])
    del held
    wait_until(lambda: client.list() == [])


def nested(depth, width=1):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.put("", 1), "a name is"),
        (lambda c: c.put("x" * 256, 1), "a name is"),
        (lambda c: c.put(None, 1), "a name is"),
        (lambda c: c.get("a\n"), "a name is"),
        (lambda c: c.delete(3), "a name is"),
        (lambda c: c.put("w", 1, strategy="tcp"), "unknown strategy"),
        (lambda c: c.put("w", 1, if_version=-1), ">= 0.*if_version"),
        (lambda c: c.put("w", 1, metadata={"k": object()}), "not plain data"),
        (lambda c: c.put("w", 1, metadata={(1, 2): 3}), "str or int keys"),
        (lambda c: c.put("w", 1, metadata={"k": bytes(2 * MIB)}), "over the limit"),
        (lambda c: c.put("w", bytes(33 * MIB)), "over the limit of 32.0 MiB"),
        (lambda c: c.put("w", [bytes(MIB)] * 100_000), "over the limit of 32.0 MiB"),
        (lambda c: c.put("w", [[bytes(1000)] * 1000] * 1000), "long lists of numbers"),
        (lambda c: c.put("w", 1, metadata={"k": ["a" * MIB] * 100_000}), "over the limit"),
        (lambda c: c.put("w", 1, metadata={"k": nested(40, width=2)}), "over the limit"),
        (lambda c: c.put("w", 1, metadata={"k": nested(5000)}), "32 levels"),
        (lambda c: c.get_or_create("w", dict, fingerprint=nested(5000)), "too deep"),
        (lambda c: shmtensor.connect(c.address, label="a\n"), "a label is"),
        (lambda c: c.get("w", version="1"), "Expected `int.*got `str`.*version"),
        (lambda c: c.get("w", wait=-1), "wait is a number"),
        (lambda c: c.get("w", mode="rw"), "unknown mode"),
        (lambda c: c.get("w", framework="mxnet"), "unknown framework"),
    ],
)
def test_a_bad_argument_is_named(client, call, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        call(client)
    assert client.list(all=True) == []


def test_a_misspelt_option_is_a_type_error(client):
    with pytest.raises(TypeError, match="if_verison"):
        client.put("w", 1, if_verison=0)


def test_create_publishes_what_was_filled_in_place(daemon, client):
    with client.create("w", (3, MIB), torch.bfloat16, metadata={"k": 1}) as tensor:
        address = tensor.data_ptr()
        tensor[1] = 2
        assert client.list() == []
        assert [entry.state for entry in client.list(all=True)] == ["pending"]
        assert client.stats().pending_bytes == 6 * MIB
    assert tensor.data_ptr() == address
    tensor[:, -1] += 1
    assert tensor[:, -1].tolist() == [1, 3, 1]
    assert client.get("w")[:, -1].tolist() == [0, 2, 0]
    client.delete("w")
    del tensor
    daemon.wait_until_empty()


@pytest.mark.parametrize(("shape", "expected"), [(3, [7, 7, 7]), ((), 7), ((0, 2), [])])
def test_create_with_a_numpy_dtype_gives_an_array(client, shape, expected):
    with client.create("w", shape, np.int16) as array:
        assert isinstance(array, np.ndarray)
        array[...] = 7
    assert client.get("w").tolist() == expected


def test_a_failed_create_publishes_nothing_and_keeps_the_values(daemon, client):
    with pytest.raises(VersionConflictError):  # noqa: PT012, SIM117
        with client.create("w", 4, "float32", if_version=0) as tensor:
            tensor += 3
            client.put("w", "first")
    assert (client.get("w"), tensor.tolist()) == ("first", [3] * 4)
    with pytest.raises(ZeroDivisionError), client.create("w", 4, "float32"):
        _ = 1 / 0
    client.delete("w")
    daemon.wait_until_empty()


def test_create_notices_a_tensor_that_left_its_memory(client):
    with pytest.raises(InvalidRequestError, match="in place"), client.create("w", 2, "int8") as w:
        w.data = torch.ones(2, dtype=torch.int8)
    assert client.list(all=True) == []


def test_get_or_create_builds_once_per_fingerprint(client):
    built = []

    def get(fingerprint):
        def build():
            built.append(fingerprint)
            return {"w": torch.tensor([len(built)])}

        return client.get_or_create("w", build, fingerprint=fingerprint)["w"]

    assert "shmtensor" in mapped_file(get("a"))
    values = [get(f).item() for f in ("a", "a", {"x": 1, "y": b"2"}, {"y": b"2", "x": 1}, "a")]
    assert values == [1, 1, 2, 2, 3]
    with pytest.raises(InvalidRequestError, match="fingerprint"):
        get(object())


def test_get_or_create_refuses_to_wait_for_itself(client):
    with pytest.raises(InvalidRequestError, match="wait for itself"):
        client.get_or_create("w", lambda: client.get_or_create("w", list))
    assert client.get_or_create("w", lambda: client.get_or_create("v", list)) == []


def test_racing_processes_build_once(daemon, client, run):
    code = """
        def build():
            say("built")
            return np.arange(3)
        client.info("go", wait=None)
        say(client.get_or_create("w", build, framework="numpy").sum())
    """
    programs = [run(daemon, code) for _ in range(5)]
    wait_until(lambda: client.stats().num_connections == 6)
    client.put("go", None)
    assert sorted(program.finish() for program in programs) == ["3"] * 4 + ["built\n3"]


def test_closing_gives_back_every_fd_and_thread(daemon, run):
    code = """
        import psutil
        me = psutil.Process()
        client.put("w", np.ones(3))
        client.close()
        fds, threads = me.num_fds(), me.num_threads()
        for _ in range(20):
            with shmtensor.connect() as client:
                client.get("w", framework="numpy")
        say(me.num_fds() - fds, "torch" in sys.modules, threads)
        pause()
    """
    program = run(daemon, code)
    leaked, has_torch, threads = program.hear().split()
    assert (leaked, has_torch) == ("0", "False")
    wait_until(lambda: psutil.Process(program.pid).num_threads() <= int(threads))


def test_errors_share_a_base_and_pickle():
    for name in shmtensor.__all__:
        if name.endswith("Error"):
            error = pickle.loads(pickle.dumps(getattr(shmtensor, name)("why")))
            assert isinstance(error, shmtensor.ShmTensorError)
            assert str(error) == "why"


def test_fingerprints_of_different_types_differ(client):
    fingerprints = [1, "1", 1.0, b"1", {1: 2}, {"1": 2}, [1], list(range(9999))]
    for count, fingerprint in enumerate(fingerprints, 1):
        client.get_or_create("w", list, fingerprint=fingerprint)
        assert client.info("w").version == count


def test_get_or_create_never_gives_less_than_min_version(client):
    assert client.get_or_create("w", lambda: 1, min_version=1) == 1
    assert client.get_or_create("w", lambda: 2, min_version=2) == 2
    with pytest.raises(InvalidRequestError, match="short of min_version=5"):
        client.get_or_create("w", list, min_version=5)


@pytest.mark.slow
def test_a_long_listing_has_every_name_that_is_replaced_meanwhile(daemon, client, run):
    client.put_many({f"entry/{number}": number for number in range(5000)})
    program = run(daemon, "client.put('z', 0); say('begun')\nwhile True: client.put('z', 0)")
    assert program.hear() == "begun"
    for with_all in (False, True) * 3:
        assert [entry.state for entry in client.list("z*", all=with_all)].count("current") == 1


def test_a_key_in_an_error_is_only_text(client):
    client.put("w", {"x\x1b[31m\nforged": torch.ones(1)})
    with pytest.raises(InvalidRequestError) as refusal:
        client.bind("w", torch.nn.Linear(1, 1))
    assert str(refusal.value).isprintable()
