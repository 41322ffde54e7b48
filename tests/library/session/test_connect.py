"""Finding, checking and starting a daemon."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import shmtensor
from shmtensor import AccessDeniedError, DaemonUnavailableError
from shmtensor._session.dialer import Dialer
from shmtensor._wire import greeting
from tests.harness import is_gone, wait_until


def daemons_of(folder):
    return [
        p.pid for p in psutil.process_iter(["cmdline"]) if str(folder) in (p.info["cmdline"] or ())
    ]


@pytest.fixture
def default_folder():
    folder = Path(os.environ["XDG_RUNTIME_DIR"]) / "shmtensor"
    yield folder
    for pid in daemons_of(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not daemons_of(folder))


def test_racing_processes_start_one_daemon(default_folder, run):
    code = "say('ready'); pause(); c = shmtensor.connect(timeout=60); say(c.stats().pid); pause()"
    programs = [run(None, code) for _ in range(6)]
    for program in programs:
        program.hear()
    for program in programs:
        program.resume()
    pids = {int(program.hear()) for program in programs}
    (pid,) = pids
    assert {pid, psutil.Process(pid).ppid()} == set(daemons_of(default_folder))
    assert default_folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_started_daemon_stays_for_its_entries_and_exits_when_empty(default_folder, run):
    code = """
        from shmtensor._session import launch
        launch.IDLE_SECONDS = 0.5
        client = shmtensor.connect(timeout=60)
        client.put("w", 7)
        say(client.stats().pid)
    """
    pid = int(run(None, code).finish())
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(pid).wait(1.5)
    with shmtensor.connect() as client:
        assert client.get("w") == 7
        client.delete("w")
    wait_until(lambda: is_gone(pid))
    assert not list(default_folder.glob("*.sock"))


@pytest.mark.slow
def test_the_commands_for_entries_start_a_daemon_for_those_on_disk(
    default_folder, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def ctl(*words):
        command = [sys.executable, "-m", "shmtensor_ctl", "--timeout", "60", *words]
        return subprocess.run(command, capture_output=True, text=True)

    with shmtensor.connect(timeout=60) as client:
        client.put("stored", 7, strategy="disk")
    wait = ["wait", "stored", "--timeout", "1"]
    for command in (["list"], ["inspect", "stored"], wait, ["rm", "stored"]):
        assert ctl("shutdown").returncode == 0
        assert "no daemon is running" in ctl("stats").stderr
        assert "no daemon is running" in ctl("--address", default_folder, *command).stderr
        result = ctl(*command)
        assert result.returncode == 0, result.stderr
        assert "stored" in result.stdout


def test_a_given_address_starts_a_daemon_only_on_request(default_folder, monkeypatch):
    monkeypatch.setenv("SHMTENSOR_ADDRESS", str(default_folder))
    for address in (None, default_folder):
        with pytest.raises(DaemonUnavailableError, match="shmtensord --address"):
            shmtensor.connect(address, timeout=0.1)
    assert not default_folder.exists()
    with shmtensor.connect(str(default_folder), start=True, timeout=60) as client:
        assert client.list() == []


def test_connect_waits_for_a_daemon(start_daemon, run, tmp_path):
    code = (
        f"say('ready'); say(shmtensor.connect({str(tmp_path / 'late')!r}, timeout=60).stats().pid)"
    )
    program = run(None, code)
    program.hear()
    assert start_daemon(address=tmp_path / "late").pid == int(program.finish())


def test_an_address_in_an_unknown_users_home_is_refused():
    with pytest.raises(shmtensor.InvalidRequestError, match="no known home folder"):
        shmtensor.connect("~no-such-user/run")


def test_a_path_too_long_for_a_socket(start_daemon, tmp_path):
    daemon = start_daemon(address=tmp_path / ("long " * 40))
    assert daemon.connect().put("w", 1).version == 1


def test_a_folder_that_others_can_write_is_refused(daemon):
    daemon.address.chmod(0o770)
    with pytest.raises(AccessDeniedError, match="mode is 770"):
        daemon.connect(label="new")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_refused(tmp_path):
    os.chown(tmp_path, 12345, -1)
    with pytest.raises(AccessDeniedError, match="belongs to uid 12345"):
        shmtensor.connect(tmp_path, start=True)


def test_importing_and_connecting_load_no_framework(daemon):
    code = f"""
import sys, shmtensor, shmtensord.cli, shmtensor_ctl.cli
shmtensor.connect({str(daemon.address)!r}).list()
print(sorted({{"torch", "numpy"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.slow
def test_neither_a_client_nor_its_child_replaces_a_dead_daemon(default_folder, run):
    code = """
        client = shmtensor.connect(timeout=2)
        import psutil
        psutil.Process(client.stats().pid).parent().kill()
        for in_child in (False, True):
            if not in_child or os.fork() == 0:
                try:
                    while True:
                        client.stats()
                except shmtensor.DaemonUnavailableError:
                    say("unavailable")
    """
    assert run(None, code).finish().split() == ["unavailable"] * 2
    assert daemons_of(default_folder) == []


def test_a_daemon_that_crashes_as_it_greets_is_not_taken_for_absent(daemon, client, monkeypatch):
    read_welcome = greeting.read_welcome

    def crash_instead(answer, path):
        monkeypatch.setattr(greeting, "read_welcome", read_welcome)
        daemon.crash()
        raise ConnectionResetError

    monkeypatch.setattr(greeting, "read_welcome", crash_instead)
    dialer = Dialer(client.connection.settings)
    assert not dialer.open(patience=0).closed
