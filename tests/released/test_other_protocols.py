"""A client, or `shmtensor-ctl`, meets a daemon of another protocol."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import shmtensor
from shmtensor import InvalidRequestError
from tests.harness import PATIENCE, ROOT, stop, wait_until
from tests.released.conftest import FIRST, LATER, RELEASES, SECOND

RESTART_THE_DAEMON = "daemon speaks protocol 1; install .* run 'shmtensor-ctl restart'"
RESTART_THE_PROGRAM = "daemon speaks protocol 99; restart this program"
FOR_EVER = 1e8  # a timeout that no test would outlast


@pytest.mark.parametrize(
    ("release", "cure"),
    [(FIRST, RESTART_THE_DAEMON), (SECOND, RESTART_THE_DAEMON), (LATER, RESTART_THE_PROGRAM)],
    ids=[FIRST, SECOND, LATER],
)
def test_connect_gives_the_cure_at_once_and_starts_no_daemon(start_release, release, cure):
    daemon = start_release(release)
    with pytest.raises(InvalidRequestError, match=cure):
        shmtensor.connect(daemon.address, start=True, timeout=FOR_EVER)
    assert not (daemon.address / "daemon.log").exists(), "which starting one would have made"
    assert daemon.serving_pid() == daemon.pid


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_client_is_told_to_restart_its_program(daemon, install, run, release):
    code = f"""
        try:
            shmtensor.connect({str(daemon.address)!r}, start=True, timeout={FOR_EVER})
        except shmtensor.InvalidRequestError as error:
            say(error)
    """
    message = run(None, code, prefix=install(release).prefix).finish()
    assert "protocol 1 and the daemon speaks protocol 2; restart this program" in message


def test_a_client_keeps_its_tensors_while_refused_and_returns_by_itself(
    start_daemon, install, checkout_of
):
    installation = install(LATER)
    installation.install(ROOT)
    daemon = start_daemon(prefix=installation.prefix)
    client = daemon.connect(timeout=FOR_EVER)
    client.put("w", np.arange(3))
    with client.follow("w", framework="numpy") as follower:
        installation.install(checkout_of(LATER))
        assert "has restarted, and speaks protocol 99" in daemon.ctl("restart").stdout

        for call in (client.stats, lambda: client.get("w", wait=None), client.watch("w").__next__):
            with pytest.raises(InvalidRequestError, match=RESTART_THE_PROGRAM):
                call()
        assert "restart this program" in str(wait_until(lambda: follower.error))
        assert follower.current().tensors.tolist() == [0, 1, 2]

        installation.install(ROOT)
        assert "has restarted, with pid" in daemon.ctl("restart").stdout
        with daemon.connect(label="another") as another:
            wait_until(lambda: another.info("w").holders)
            another.put("w", np.arange(2))
        wait_until(lambda: follower.current().tensors.tolist() == [0, 1])
    assert daemon.log().count(f"pid {os.getpid()} of") == 1


def test_restart_upgrades_a_daemon_that_is_full(start_release, install, run):
    daemon = start_release(FIRST, "--max-connections", "1")
    old = run(daemon, "client.put('w', 7); say('on'); pause()", prefix=install(FIRST).prefix)
    old.hear()
    daemon.installation.install(ROOT)
    daemon.ctl("restart")
    assert daemon.connect().get("w") == 7


def test_restart_says_so_if_the_daemons_installation_is_still_the_old_one(start_release):
    daemon = start_release(SECOND)
    result = daemon.ctl("restart", check=False)
    assert result.returncode == 1
    assert "upgrade shmtensor there too" in result.stderr
    assert daemon.serving_pid() != daemon.pid


@pytest.mark.parametrize("release", [FIRST, SECOND, LATER])
def test_shutdown_stops_it(start_release, release):
    daemon = start_release(release)
    assert daemon.ctl("shutdown").stdout == "The daemon has stopped.\n"
    assert not list(daemon.address.glob("*.sock"))
    assert daemon.process.wait(PATIENCE) == 0


def assert_restart_leaves_it_alone(daemon, because):
    result = daemon.ctl("restart", check=False)
    assert result.returncode == 1
    assert because in result.stderr
    assert daemon.process.poll() is None
    assert daemon.serving_pid() == daemon.pid


def test_restart_spares_a_daemon_that_its_supervisor_would_not_bring_back(start_release):
    daemon = start_release(SECOND)
    stop(daemon.process.pid)
    try:
        assert_restart_leaves_it_alone(daemon, f"kill -CONT {daemon.process.pid}")
    finally:
        os.kill(daemon.process.pid, signal.SIGCONT)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(str(daemon.address / "handles.sock"))  # with none, it would stop by itself
        (daemon.address / "requests.sock").unlink()
        assert_restart_leaves_it_alone(daemon, "requests.sock has been removed")


def test_restart_spares_a_daemon_with_no_supervisor(start_release):
    name = f"shmtensor-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(f"\0{name}")  # a manager that offers an fd store, and restarts nothing
        daemon = start_release(SECOND, prefix=["env", f"NOTIFY_SOCKET=@{name}", "FDSTORE=100"])
        assert_restart_leaves_it_alone(daemon, "it has no supervisor")


@pytest.mark.parametrize("command", ["restart", "shutdown"])
def test_from_another_pid_namespace_no_signal_is_sent(start_release, command):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    daemon = start_release(SECOND)
    ctl = [sys.executable, "-m", "shmtensor_ctl", "--address", daemon.address, command]
    result = subprocess.run([*unshare, *ctl], capture_output=True, text=True)
    assert result.returncode == 1
    assert "run this command in the daemon's container" in result.stderr
    assert daemon.serving_pid() == daemon.pid


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_told_who_may_restart_it(public_folder, start_release, run):
    daemon = start_release(SECOND, "--users", "everyone", address=public_folder / "daemon")
    code = f"""
        import types
        from shmtensor_ctl import arguments, lifecycle
        os.setuid(61001)
        try:
            daemon = arguments.Daemon({str(daemon.address)!r}, 60)
            lifecycle.restart(types.SimpleNamespace(obj=daemon))
        except shmtensor.AccessDeniedError as error:
            say(error)
    """
    assert "only root or its own user (uid 0)" in run(None, code).finish()
    assert daemon.serving_pid() == daemon.pid
