"""`shmtensor-ctl doctor`, on a healthy machine and on ones made ill."""

import json
import os
import signal
import subprocess
import sys

import pytest

import shmtensor
from shmtensor._os import headroom
from shmtensor._session import launch
from shmtensor._wire import greeting
from shmtensor_ctl import doctor
from shmtensor_ctl.arguments import Daemon
from tests.harness import MIB, PATIENCE, is_gone, stop, wait_until, with_small_tmpfs


def examine(address, *flags, prefix=(), timeout=60):
    command = [*prefix, sys.executable, "-X", "importtime", "-m", "shmtensor_ctl"]
    command += ["--address", address, "--timeout", str(timeout), "doctor", "--json", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not {"torch", "numpy", "Traceback"} & set(result.stderr.split())
    found = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert all(finding["fix"] for finding in found.values() if finding["status"] != "ok")
    assert result.returncode == any(finding["status"] == "failure" for finding in found.values())
    return found


def test_a_daemon_that_answers_and_one_that_does_not(daemon):
    report = daemon.ctl("doctor").stdout
    assert f"answers, with pid {daemon.pid} and version {shmtensor.__version__}" in report
    for check in ("permissions", "/dev/shm", "fd limits", "cgroup", "huge", "RemoveIPC", "CUDA"):
        assert f"\n{check}" in report
    stop(daemon.pid)
    assert examine(daemon.address, timeout=0.1)["socket"]["status"] == "failure"


@pytest.mark.parametrize(
    ("ahead", "fix"), [(1, "run 'shmtensor-ctl restart'"), (-1, "the daemon's release")]
)
def test_a_daemon_of_another_protocol(daemon, monkeypatch, ahead, fix):
    theirs = greeting.PROTOCOL
    monkeypatch.setattr(greeting, "PROTOCOL", theirs + ahead)
    found, stats = doctor.socket(Daemon(str(daemon.address), PATIENCE))
    assert found.status == "failure"
    assert found.detail.endswith(f"the daemon speaks protocol {theirs}")
    assert fix in found.fix
    assert "has not told us its pid" in doctor.lifetime(daemon.address, stats).detail


def test_no_daemon_and_few_fds_are_only_warnings(tmp_path):
    found = examine(tmp_path / "run", prefix=["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"])
    statuses = [found[check]["status"] for check in ("socket", "permissions", "fd limits")]
    assert statuses == ["warning", "ok", "warning"]
    assert list(tmp_path.iterdir()) == []


def test_a_daemon_that_connect_started_is_said_to_die_with_its_starter(tmp_path):
    assert doctor.lifetime(tmp_path, None).status == "skipped"
    launch.start_daemon(tmp_path, 60)
    with shmtensor.connect(tmp_path) as client:
        stats = client.stats()
    found = doctor.lifetime(tmp_path, stats)
    os.kill(stats.pid, signal.SIGTERM)
    wait_until(lambda: is_gone(stats.pid))
    assert (found.status, "cgroup" in found.detail) == ("warning", True)
    assert f"systemd-run --user shmtensord --address {tmp_path}" in found.fix
    assert doctor.lifetime(tmp_path, stats).status == "skipped"


def test_a_folder_that_others_can_write_to_is_a_failure(tmp_path):
    tmp_path.chmod(0o777)
    found = examine(tmp_path)["permissions"]
    assert found["status"] == "failure"
    assert "chmod 700" in found["fix"]


def test_a_small_or_missing_tmpfs(tmp_path):
    assert doctor.tmpfs(tmp_path / "missing").status == "warning"
    prefix = with_small_tmpfs(tmp_path, "64m")
    found = examine(tmp_path / "run", "--shm-dir", tmp_path, prefix=prefix)[str(tmp_path)]
    assert (found["status"], found["detail"]) == ("warning", "64.0 MiB free of 64.0 MiB")


def test_huge_pages_are_tried(tmp_path):
    disable = "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)"  # SET_THP_DISABLE
    prefix = [sys.executable, "-c", f"{disable}; os.execv(sys.argv[1], sys.argv[1:])"]
    assert examine(tmp_path, prefix=prefix)["huge pages"]["status"] == "warning"


@pytest.mark.parametrize(("free", "status"), [(10, "failure"), (100, "warning"), (1000, "ok")])
def test_headroom(monkeypatch, free, status):
    monkeypatch.setattr(headroom, "limits", lambda: [headroom.Limit("it", 2000 * MIB, free * MIB)])
    assert doctor.memory().status == status


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({}, "warning"),
        ({"etc/systemd/logind.conf": "#RemoveIPC=no"}, "ok"),
        ({"etc/systemd/logind.conf": "RemoveIPC = off\n#RemoveIPC=yes"}, "ok"),
        ({"var/lib/systemd/linger/61001": ""}, "ok"),
        (
            {
                "etc/systemd/logind.conf": "RemoveIPC=no",
                "etc/systemd/logind.conf.d/1.conf": "RemoveIPC=no",
                "usr/lib/systemd/logind.conf.d/2.conf": "RemoveIPC=yes",
            },
            "warning",
        ),
    ],
)
def test_remove_ipc(tmp_path, files, status):
    assert doctor.remove_ipc(61001, tmp_path).status == "ok"  # with no systemd
    for name, text in (files | {"run/systemd/system/unit": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert doctor.remove_ipc(61001, tmp_path).status == status
    assert doctor.remove_ipc(0, tmp_path).status == "ok"


@pytest.mark.slow
def test_a_driver_with_no_usable_gpu(tmp_path, monkeypatch):
    assert doctor.cuda(tmp_path).status == "skipped"
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = doctor.cuda(tmp_path)
    assert found.status == "warning"
    assert found.detail.startswith("no GPU can be used")
