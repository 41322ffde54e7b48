"""What a host does to the client: forks, patches, finalizers and limits."""

import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest

from shmtensor import DaemonUnavailableError, NotFoundError, ShmTensorError, VersionConflictError
from shmtensor._wire import codec
from tests.harness import is_gone, stop, wait_until

PATCH = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all(); from gevent import spawn",
    "eventlet": "import eventlet; eventlet.monkey_patch(); from eventlet import spawn",
}


@pytest.mark.parametrize(
    ("library", "when"), [("gevent", "first"), ("gevent", "in use"), ("eventlet", "first")]
)
def test_greenlets_take_turns_to_build_while_a_real_thread_follows(
    daemon, client, run, library, when
):
    client.put("w", 1)
    connect = f"client = shmtensor.connect({str(daemon.address)!r}, timeout=60)"
    code = f"""
        {connect if when == "in use" else ""}
        {PATCH[library]}
        {connect}
        follower, built = client.follow("w", framework="numpy"), []
        def build():
            time.sleep(0.05)  # the others must wait without blocking this one
            built.append(1)
            return 7
        jobs = [spawn(client.get_or_create, "b", build, framework="numpy") for _ in range(4)]
        say([job.get() if hasattr(job, "get") else job.wait() for job in jobs], len(built))
        while follower.current().tensors == 1:  # which never lets a greenlet run
            pass
    """
    program = run(None, code)
    assert program.hear() == "[7, 7, 7, 7] 1"
    client.put("w", 2)
    program.finish()


FIRST_USES = {
    "get": "client.get('w', framework='numpy')",
    "connect": "shmtensor.connect(timeout=60).get('w', framework='numpy')",
    "follower": "follower.current().tensors",
    "watch": "next(watch).version",
    "pickle": "pickle.loads(pickle.dumps(follower.current())).tensors",
    "close": "follower.close() or client.close() or 2",
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_a_fork_from_c_is_noticed_at_first_use(daemon, client, run, use):
    client.put("w", 1)
    code = f"""
        import ctypes, pickle
        follower, watch = client.follow("w", framework="numpy"), client.watch("w", min_version=2)
        say("idle"); pause()
        if child := ctypes.PyDLL(None).fork():
            client.put("w", 2)
            os.kill(child, {signal.SIGCONT}) if os.waitpid(child, os.WUNTRACED) else None
            os.wait()
            say(client.get("w", framework="numpy"))
        else:
            os.kill(os.getpid(), {signal.SIGSTOP})
            say({FIRST_USES[use]})
            os._exit(0)
    """
    program = run(daemon, code)
    program.hear()
    threads = psutil.Process(program.pid).threads
    wait_until(lambda: all(is_asleep(each.id) for each in threads()))
    program.resume()
    assert program.finish().split() == ["2", "2"]


def test_the_librarys_threads_leave_signals_to_the_program(daemon, client, run):
    client.put("w", 1)
    code = """
        import re, signal
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
        def blocked(thread):
            status = open(f"/proc/self/task/{thread}/status").read()
            mask = int(re.search(r"SigBlk:\\s(\\w+)", status)[1], 16)
            return {number for number in signal.valid_signals() if mask >> number - 1 & 1}
        earlier = set(os.listdir("/proc/self/task"))
        follower = shmtensor.connect(label="another").follow("w", framework="numpy")
        threads = set(os.listdir("/proc/self/task")) - earlier
        assert len(threads) == 4  # libzmq's two, the channel's and the follower's
        for thread in threads:
            assert {signal.SIGINT, signal.SIGTERM, signal.SIGHUP} <= blocked(thread)
        assert blocked(os.getpid()) == {signal.SIGUSR2}
    """
    run(daemon, code).finish()


@pytest.mark.slow
def test_a_program_that_a_load_hook_starts_can_be_stopped(daemon, run):
    code = """
        import queue, subprocess, torch
        client.put_module("m", torch.nn.Linear(1, 1))
        model = torch.nn.Linear(1, 1)
        started = queue.Queue()
        model.register_load_state_dict_post_hook(
            lambda *_: started.put(subprocess.Popen(["sleep", "20"]))
        )
        follower = client.follow_module("m", model)
        client.put_module("m", torch.nn.Linear(1, 1))
        for child in (started.get(), started.get()):
            child.terminate()
            say(child.wait())
    """
    assert run(daemon, code).finish().split() == ["-15", "-15"]


def is_asleep(thread_id):
    return psutil.Process(thread_id).status() == psutil.STATUS_SLEEPING


@pytest.mark.slow
def test_no_thread_pool_is_left_to_hang_a_fork(daemon, run):
    code = """
        import ctypes, signal, torch
        torch.set_num_threads(2)
        source = torch.from_numpy(np.ones(1 << 20, np.float32))
        client.put("w", {"a": source})
        for work, fork in [
            (lambda: client.update("w", {"a": source}, dtype="bfloat16"), ctypes.PyDLL(None).fork),
            (lambda: client.get_or_create("b", lambda: source + 1), ctypes.PyDLL(None).fork),
            (lambda: source + 1, os.fork),
        ]:
            work()
            time.sleep(0.1)  # a fork from C is safe only while no other thread wants the GIL
            if not fork():
                signal.alarm(30)
                (source + 1).sum()
                os._exit(0)
            say(os.wait()[1])
    """
    assert run(daemon, code).finish().split() == ["0", "0", "0"]


@pytest.mark.parametrize("inside", ["_send", "_receive_replies", "_greet"])
def test_a_finalizer_may_call_from_inside_any_step_of_a_call(daemon, client, run, inside):
    client.put("doomed", 1)
    code = f"""
        from shmtensor._session.channel import Channel
        client = shmtensor.connect({str(daemon.address)!r}, timeout=60)
        class Result:
            def __del__(self):
                client.delete("doomed")
                client.put("made", np.arange(3))
                kept.append(client.get("made", framework="numpy"))
        garbage, kept, step = [Result()], [], Channel.{inside}
        if {inside == "_greet"}:
            client.connection.channel.stop()
            client.connection.channel.join()
        Channel.{inside} = lambda *arguments: (garbage and garbage.clear(), step(*arguments))[1]
        client.stats()
        say(kept[0], [(entry.name, entry.num_leases) for entry in client.list()]); pause()
        kept.clear(); pause()
    """
    program = run(None, code)
    assert program.hear() == "[0 1 2] [('made', 1)]"
    program.resume()
    wait_until(lambda: client.stats().num_leases == 0)


@pytest.mark.parametrize("error", [NotFoundError, VersionConflictError])
def test_update_does_not_retry_the_callers_own_error(client, error):
    class Failing(Mapping):
        calls = 0

        def __iter__(self):
            return iter("a")

        def __len__(self):
            return 1

        def __getitem__(self, key):
            self.calls += 1
            assert self.calls == 1
            raise error("the caller's")

    client.put("w", {"a": np.ones(1)})
    with pytest.raises(error, match="the caller's"):
        client.update("w", Failing())


def test_near_the_fd_limit_connect_works_or_says_so(daemon, run):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for spare in range(16):
            files = []
            try:
                while True:
                    files.append(os.dup(0))
            except OSError:
                [os.close(files.pop()) for _ in range(spare)]
            try:
                with shmtensor.connect(label=str(spare), timeout=60) as other:
                    say(other.stats().ready)
            except shmtensor.OutOfSpaceError as error:
                say("this process is out of file descriptors" in str(error) and "refused")
            [os.close(fd) for fd in files]
    """
    assert run(daemon, code).finish().split() == ["refused"] * 14 + ["True"] * 2


def test_a_failure_of_the_reading_thread_is_not_blamed_on_the_daemon(client, monkeypatch):
    def fail(*_):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(codec, "decode", fail)
    with pytest.raises(ShmTensorError, match=r"in this process failed with MemoryError") as caught:
        client.stats()
    assert not isinstance(caught.value, DaemonUnavailableError)
    assert client.stats().ready


def test_a_client_that_stood_still_past_its_timeout_gets_its_answer(daemon, client, run):
    code = """
        hasty = shmtensor.connect(timeout=0.5, label="hasty")
        hasty.put("warm", 1); say("ready"); pause()
        say(hasty.get("w", wait=0.5, framework="numpy"))
    """
    program = run(daemon, code)
    program.hear()
    client.put("w", 7)
    stop(daemon.pid)
    program.resume()
    wait_until(lambda: "futex" in Path(f"/proc/{program.pid}/wchan").read_text())
    stop(program.pid)
    began = time.monotonic()
    os.kill(daemon.pid, signal.SIGCONT)
    wait_until(lambda: client.info("w").num_leases == 1 and time.monotonic() > began + 1)
    os.kill(program.pid, signal.SIGCONT)
    assert program.finish() == "7"


def test_a_daemon_is_started_though_sys_executable_is_a_server(run):
    code = """
        from shmtensor._session import launch
        launch.IDLE_SECONDS, sys.executable = 0.1, "/bin/false"
        say(shmtensor.connect(timeout=60).stats().pid)
    """
    pid = int(run(None, code).finish())
    wait_until(lambda: is_gone(pid))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_a_worker_that_is_shut_out_of_the_daemon_sends_a_copy(daemon, run):
    code = """
        import pickle, torch, warnings
        import hmac, multiprocessing.resource_sharer  # which another user may be unable to read
        from multiprocessing.reduction import ForkingPickler
        client.put("w", torch.ones(4))
        tensor = client.get("w")
        if not os.fork():
            os.setuid(61001)
            with warnings.catch_warnings(record=True) as said:
                say(pickle.loads(ForkingPickler.dumps(tensor)).tolist(), said[0].message)
            os._exit(0)
        os.wait()
    """
    assert run(daemon, code).finish().startswith("[1.0, 1.0, 1.0, 1.0] sending a copy")
