"""Processes that are killed, stopped, interrupted or forked at the worst moment."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from shmtensor import DaemonUnavailableError, NotFoundError
from tests.harness import MIB, is_gone, stop, wait_until

pytestmark = pytest.mark.both_strategies


def test_a_killed_reader_loses_its_leases(daemon, client, run):
    client.put("w", np.ones(MIB))
    reader = run(daemon, "w = client.get('w', framework='numpy'); say('held'); pause()")
    reader.hear()
    (holder,) = client.delete("w").holders
    assert (holder.pid, "python" in holder.command) == (reader.pid, True)
    reader.kill()
    wait_until(lambda: client.stats().num_leases == 0)
    daemon.wait_until_empty()


@pytest.mark.parametrize(
    "fork", ["os.fork", "__import__('ctypes').PyDLL(None).fork"], ids=["os", "C"]
)
def test_a_killed_readers_lease_passes_to_its_child(daemon, client, run, fork):
    client.put("w", np.ones(4))
    code = f"""
        w = client.get("w", framework="numpy")
        if {fork}() == 0:
            say(os.getpid()); os.read(0, 1); say(w.sum()); os._exit(0)
        time.sleep(999)
    """
    reader = run(daemon, code)
    orphan = int(reader.hear())
    client.delete("w")
    reader.kill()
    wait_until(lambda: [each.pid for each in client.list(all=True)[0].holders] == [orphan])
    assert not is_gone(orphan)
    reader.resume()
    assert reader.hear() == "4.0"
    daemon.wait_until_empty()


def test_a_childs_exit_never_ends_its_parents_lease(daemon, client, run):
    client.put("w", np.ones(4))
    code = """
        lease = client.lease("w", framework="numpy")
        if os.fork() == 0:
            own = client.get("w", framework="numpy")
            lease.release()
            client.close()
            sys.exit()
        say(os.wait()[1], client.get("w", framework="numpy").sum())
        pause()
    """
    parent = run(daemon, code)
    assert parent.hear() == "0 4.0"
    wait_until(lambda: client.stats().num_connections == 2)
    assert [holder.pid for holder in client.info("w").holders] == [parent.pid]


def test_a_stopped_reader_keeps_its_lease_and_blocks_no_one(daemon, client, run):
    client.put("w", np.ones(4))
    code = """
        from concurrent.futures import ThreadPoolExecutor
        w = client.get("w", framework="numpy")
        with ThreadPoolExecutor(200) as pool:
            options = {"wait": None, "framework": "numpy"}
            waits = [pool.submit(client.get, "next", **options) for _ in range(200)]
            while len(client._connection.channel._calls) < 200:
                time.sleep(0.01)
            client.stats()
            say("waiting")
        say(w.sum(), sum(wait.result().sum() for wait in waits))
    """
    reader = run(daemon, code)
    reader.hear()
    stop(reader.pid)
    client.delete("w")
    client.put("next", np.ones(1))
    for _ in range(300):
        assert client.get("next").item() == 1
    assert client.stats().retired_bytes == 32
    assert client.info("next").num_leases < 200, "unread fds are capped"
    os.kill(reader.pid, signal.SIGCONT)
    assert reader.finish() == "4.0 200.0"


HALFWAY = {
    "create": """
        with client.create("w", 1 << 23, np.uint8) as w:
            w[: 1 << 22] = 1
            say("halfway"); pause()
    """,
    "put": """
        from shmtensor._segments.host import HostWriter
        HostWriter.seal = lambda self: (say("halfway"), pause())
        client.put("w", np.ones(1 << 23, np.uint8))
    """,
}


@pytest.mark.parametrize("how", HALFWAY)
def test_a_publisher_killed_halfway_leaves_nothing(daemon, client, run, how):
    publisher = run(daemon, HALFWAY[how])
    publisher.hear()
    assert client.stats().pending_bytes == 8 * MIB
    with pytest.raises(NotFoundError):
        client.get("w")
    publisher.kill()
    daemon.wait_until_empty()
    assert client.put("w", 1).version == 1


@pytest.mark.parametrize("end", ["killed", "raises"])
def test_a_waiter_takes_over_from_a_builder(daemon, client, run, end):
    code = """
        try:
            client.get_or_create("w", lambda: (say("building"), pause(), 1 / 0), framework="numpy")
        except ZeroDivisionError:
            time.sleep(999)
    """
    builder = run(daemon, code)
    builder.hear()
    with pytest.raises(NotFoundError, match=f"still being built, by pid {builder.pid}"):
        client.get_or_create("w", list, wait=0)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(client.get_or_create, "w", lambda: torch.ones(2))
        wait_until(lambda: client._connection.channel._calls)
        builder.kill() if end == "killed" else builder.resume()
        assert waiter.result().tolist() == [1, 1]
    assert [(entry.version, entry.state) for entry in client.list(all=True)] == [(1, "current")]


def once_in_time(call):
    """Repeat a call that has a short timeout, which a busy machine can miss."""

    def attempt():
        with contextlib.suppress(DaemonUnavailableError):
            return call()

    return wait_until(attempt)


@pytest.mark.slow
def test_with_the_daemon_dead_tensors_stay_valid_and_calls_raise(daemon):
    client = once_in_time(lambda: daemon.connect(timeout=1))
    patient = daemon.connect()
    patient.put("w", torch.arange(MIB))
    held = patient.get("w")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(client.get, "never", wait=None)
        wait_until(lambda: client._connection.channel._calls)
        daemon.kill()
        assert isinstance(waiter.exception(), DaemonUnavailableError)
    with pytest.raises(ConnectionError, match="no daemon is running"):
        client.get("w")
    daemon.start()
    assert patient.put("new", 1).version == 1
    assert torch.equal(held, torch.arange(MIB))


@pytest.mark.slow
def test_a_call_that_timed_out_is_never_applied(daemon):
    daemon.connect().put("w", np.ones(2))
    client = once_in_time(lambda: daemon.connect(timeout=1))
    stop(daemon.pid)
    for call in (client.delete, client.get):
        with pytest.raises(DaemonUnavailableError, match="did not answer within 1 s"):
            call("w")
    with pytest.raises(DaemonUnavailableError, match="did not answer"):
        daemon.connect(timeout=0.2)
    os.kill(daemon.pid, signal.SIGCONT)
    assert once_in_time(lambda: client.info("w")).num_leases == 0


def test_ctrl_c_in_a_wait_leaves_the_client_usable(daemon, client, run):
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def announce():
            while not client._connection.channel._calls:
                time.sleep(0.01)
            say("waiting")
        threading.Thread(target=announce).start()
        try:
            client.get("w", wait=None, framework="numpy")
        except KeyboardInterrupt:
            client.put("w", np.ones(2))
            say(client.stats().num_leases, client.get("w", framework="numpy").sum())
    """
    program = run(daemon, code)
    program.hear()
    os.kill(program.pid, signal.SIGINT)
    assert program.finish() == "0 2.0"


def test_ctrl_c_leaves_no_lock_held(daemon, run):
    """On Python 3.14, it leaves the standard library's held in most of these rounds."""
    code = """
        import signal
        from shmtensor._os.unpatched import RLock
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        locks = [RLock() for _ in range(300)]
        for lock in locks:
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                pass
        say(sum(lock._is_owned() for lock in locks))
    """
    assert run(daemon, code).finish() == "0"


def test_ctrl_c_at_any_point_leaks_nothing(daemon, run):
    code = """
        import gc, random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # weakref.WeakSet has a finalizer written in Python
        client.put("w", np.arange(4)); client.get("w", framework="numpy")
        interrupts = 0
        attempts = 0
        while attempts < 1500 or interrupts < 100:
            attempts += 1
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1.5e-3))
                assert client.get("w", framework="numpy").tolist() == [0, 1, 2, 3]
                client.put("w", np.arange(4))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        gc.collect()
        client.delete("w")
        say("done")
        pause()
    """
    program = run(daemon, code)
    assert program.hear() == "done"
    daemon.wait_until_empty()
    assert not [m for m in psutil.Process(program.pid).memory_maps() if "shmtensor-" in m.path]


def test_a_child_forked_during_create_can_neither_block_nor_change_it(daemon, client, run):
    code = """
        with client.create("w", 4, np.int8) as w:
            w[:] = 1
            if os.fork() == 0:
                pause()
                w[:] = 9
                say(w.sum())
                os._exit(0)
        say("committed")
        os.wait()
    """
    program = run(daemon, code)
    assert program.hear() == "committed"
    program.resume()
    assert program.finish() == "36"
    assert client.get("w").tolist() == [1] * 4


def test_forking_while_other_threads_use_the_client(daemon, run):
    code = """
        import threading
        def churn():
            while not done:
                client.put("w", np.ones(1 << 18))
                client.get("w", framework="numpy")
        done = False
        client.put("w", np.ones(1 << 18)); client.get("w", framework="numpy")
        threads = [threading.Thread(target=churn) for _ in range(2)]
        threading.excepthook = lambda failure: say(failure.exc_value)
        for thread in threads: thread.start()
        for _ in range(40):
            if os.fork() == 0:
                os._exit(int(client.get("w", framework="numpy").sum() != 1 << 18))
            assert os.wait()[1] == 0
        done = True
        for thread in threads: thread.join()
        client.delete("w")
    """
    assert run(daemon, code).finish() == ""
    daemon.wait_until_empty()


def test_a_reader_never_sees_two_versions_at_once(client):
    """A read is overtaken if the version that it was given is replaced before it returns."""
    client.put("w", [torch.zeros(1000), torch.zeros(1000)])
    published = 0
    overtaken = 0
    done = threading.Event()

    def publish():
        nonlocal published
        while not done.is_set():
            client.put("w", [torch.full((1000,), published + 1) for _ in range(2)])
            published += 1

    with ThreadPoolExecutor() as pool:
        publisher = pool.submit(publish)
        try:
            while (published < 200 or overtaken < 10) and not publisher.done():
                tensors = client.get("w")
                newest = published
                steps = torch.cat(tensors).unique().tolist()
                assert len(steps) == 1
                overtaken += steps[0] < newest
        finally:
            done.set()
        publisher.result()


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="on one core, one thread copies")
def test_ctrl_c_during_a_threaded_copy(daemon, run):
    """An interrupt is a hit if it comes while an extra thread runs, and `put` raises it."""
    code = """
        import random, signal
        client.stats()  # by its answer, the threads that always run have begun
        threads_at_rest = len(sys._current_frames())
        def interrupt(*_):
            raise KeyboardInterrupt(len(sys._current_frames()) > threads_at_rest)
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None
        big = np.ones(32 << 20, np.uint8)
        client.put("w", big)
        attempts = hits = 0
        reach = 0.01  # it grows or shrinks until the interrupts fall all over a put
        while attempts < 150 or (hits < 20 and attempts < 5000):
            attempts += 1
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.3, 1) * reach)
                client.put("w", big)
                signal.setitimer(signal.ITIMER_REAL, 0)
                reach *= 0.8
            except KeyboardInterrupt as interrupted:
                hits += interrupted.args[0]
                reach *= 1.05
        say(hits, client.get("w", framework="numpy").all())
    """
    hits, whole = run(daemon, code).finish().split()
    assert int(hits) >= 20
    assert whole == "True"


@pytest.mark.slow
def test_ctrl_c_at_any_step_of_connecting_leaves_one_working_channel(daemon, run):
    """Python handles a signal on entering a function, and when a C function returns."""
    code = """
        import itertools
        sys.unraisablehook = lambda _: None
        client.put("w", np.ones(1)); client.get("w", framework="numpy")
        for chosen in itertools.count():
            if os.fork() == 0:
                steps = itertools.count()

                def interrupt(frame, event, called):
                    if event == "c_return" and called.__name__ == "__enter__":
                        return  # but not between taking a lock and its `with` block
                    if event in ("call", "c_return") and next(steps) == chosen:
                        raise KeyboardInterrupt

                try:
                    sys.setprofile(interrupt)
                    client.stats()
                    sys.setprofile(None)
                except KeyboardInterrupt:
                    pass
                for _ in range(5):
                    held = client.get("w", framework="numpy")
                mine = [h.num_leases for h in client.info("w").holders if h.pid == os.getpid()]
                os._exit(1 if mine != [1] else 0 if next(steps) > chosen else 2)
            if status := os.waitstatus_to_exitcode(os.wait()[1]):
                break
        say(status, chosen > 50)
    """
    assert run(daemon, code).finish() == "2 True"
