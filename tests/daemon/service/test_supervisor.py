"""What the supervisor does when its serving process is signalled, or keeps crashing."""

import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tests.harness import PATIENCE, is_gone, stop, wait_until


def patched(code):
    """A command prefix that runs `code` in the supervisor, before its `main`."""
    imports = "import os, sys, shmtensord.cli as cli, shmtensord.service.supervisor as supervisor"
    return [sys.executable, "-c", f"{imports}\n{code}\ndel sys.argv[1:4]; cli.main()"]


def pauses(daemon):
    return [float(each or 0) for each in re.findall(r"is restarted(?: in (\S+) s)?", daemon.log())]


def child_of(supervisor, other_than=0):
    def found():
        return [
            each.pid for each in psutil.Process(supervisor).children() if each.pid != other_than
        ]

    return wait_until(found)[0]


def test_entries_outlive_a_signal_with_no_name_and_one_during_the_restart(daemon, client):
    client.put("w", np.ones(1))
    os.kill(daemon.pid, signal.SIGRTMIN + 3)
    os.kill(child_of(daemon.process.pid, other_than=daemon.pid), signal.SIGUSR1)
    assert client.get("w").item() == 1
    assert f"ended with signal {signal.SIGRTMIN + 3}" in daemon.log()
    assert "ended with SIGUSR1" in daemon.log()
    assert pauses(daemon) == [0, 0]


def test_of_the_stop_signals_the_serving_process_heeds_only_sigterm(daemon, client):
    client.put("w", np.ones(1))
    for _ in ("forked", "executed"):
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGSTOP, signal.SIGCONT):
            os.kill(daemon.pid, number)
        assert (client.get("w").item(), client.stats().pid) == (1, daemon.pid)
        daemon.crash()
    os.kill(daemon.pid, signal.SIGTERM)
    assert daemon.process.wait(PATIENCE) == 0


def test_ctrl_c_reaches_both_processes_and_is_a_clean_stop(start_daemon):
    daemon = start_daemon(prefix=["setsid"])
    daemon.connect().put("w", np.ones(1))
    os.killpg(daemon.process.pid, signal.SIGINT)
    assert daemon.process.wait(PATIENCE) == 0
    assert list(daemon.address.glob("*.sock")) == list(daemon.address.glob("state/*.*")) == []


def test_a_suspended_serving_process_does_not_hold_up_a_stop(daemon):
    stop(daemon.pid)
    daemon.stop()


KILLED_AT_ONCE = "cli._serve = lambda *_: os.kill(os.getpid(), 40)"


def test_a_signal_during_the_first_start_is_survived(start_daemon):
    daemon = start_daemon(prefix=patched(KILLED_AT_ONCE))
    assert pauses(daemon) == [0]


def test_a_first_start_that_is_killed_and_then_fails_is_a_failure(tmp_path):
    (file := tmp_path / "d.toml").touch()
    prefix = patched(f"{KILLED_AT_ONCE}; cli._detach = lambda _: os.unlink({str(file)!r})")
    flags = ["--address", tmp_path / "run", "--config", file, "--detach"]
    command = [*prefix, sys.executable, "-m", "shmtensord", *flags]
    assert subprocess.run(command, capture_output=True, timeout=PATIENCE).returncode == 1
    assert list(tmp_path.glob("run/*.sock")) == []


def test_a_restart_during_the_first_preload_is_not_a_failed_start(start_daemon):
    endless = "import subprocess, shmtensord.service.preload as preload\n"
    endless += "preload.start = lambda _: subprocess.Popen(['sleep', '600'])"
    daemon = start_daemon(prefix=patched(endless))
    assert "has restarted" in daemon.ctl("restart").stdout


def test_a_fork_that_fails_is_tried_again(start_daemon):
    code = """
real, calls = os.fork, iter(range(99))
def fork():
    if next(calls) == 1:
        raise BlockingIOError(11, "no pids are left")
    return real()
os.fork = fork
"""
    daemon = start_daemon(prefix=patched(code))
    daemon.connect().put("w", np.ones(1))
    daemon.crash()
    assert daemon.connect().get("w").item() == 1
    assert "no pids are left" in daemon.log()


def test_restarts_slow_down_as_crashes_repeat_until_one_is_asked_for(daemon, client):
    client.put("w", np.ones(1))
    pid = 0
    for _ in range(13):
        os.kill(pid := child_of(daemon.process.pid, other_than=pid), signal.SIGKILL)
        killed = time.monotonic()
    child_of(daemon.process.pid, other_than=pid)
    assert time.monotonic() - killed >= 0.1
    daemon.ctl("restart")
    daemon.pid = client.stats().pid
    daemon.crash()
    assert pauses(daemon) == [0] * 10 + [0.05, 0.1, 0.2, 0]
    assert client.get("w").item() == 1


@pytest.fixture
def second_crash_waits(start_daemon):
    def start(short_life):
        code = "supervisor._PROMPT_RESTARTS, supervisor._FIRST_PAUSE = 1, 600\n"
        return start_daemon(prefix=patched(f"{code}supervisor._SHORT_LIFE = {short_life}"))

    return start


def test_a_long_life_ends_a_run_of_crashes(second_crash_waits):
    daemon = second_crash_waits(short_life=0)
    daemon.crash()
    daemon.crash()
    assert pauses(daemon) == [0, 0]


def test_a_stop_signal_ends_the_wait_and_leaves_nothing(second_crash_waits):
    daemon = second_crash_waits(short_life=600)
    with daemon.connect() as client:
        client.put("w", np.ones(1))
    daemon.crash()
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: pauses(daemon) == [0, 600] and is_gone(daemon.pid))
    daemon.stop()
    assert list(daemon.address.glob("*.sock")) == list(daemon.address.glob("state/*.*")) == []
