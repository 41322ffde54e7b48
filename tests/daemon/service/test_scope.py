"""A daemon that `connect()` starts gets a scope of its own from systemd's user manager."""

import shutil

import pytest

from tests.daemon.service.service_manager import PYTHON, ServiceManager
from tests.harness import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("systemd-run"), reason="systemd is not installed"),
]

WORKER = """
import time, shmtensor
client = shmtensor.connect(timeout=60)
client.put("w", 1)
print("the daemon is in", open(f"/proc/{client.stats().pid}/cgroup").read().split()[-1], flush=True)
time.sleep(600)
"""


@pytest.fixture
def systemd(tmp_path):
    manager = ServiceManager(tmp_path, "user")
    try:
        manager.write("worker.py", WORKER)
        unit = f"[Service]\nExecStart={PYTHON} /run/worker.py\nStandardOutput=append:/run/log\n"
        manager.write("units/worker.service", unit)
        manager.boot()
        manager.systemctl("stop", "shmtensord.socket")
        yield manager
    finally:
        manager.close()


def start_worker(systemd):
    """The name of its daemon's cgroup."""
    systemd.systemctl("start", "worker.service")
    wait_until(lambda: "the daemon is in" in systemd.log() or "Traceback" in systemd.log())
    return systemd.log().strip().rpartition("/")[2]


def test_it_outlives_the_service_that_started_it(systemd):
    cgroup = start_worker(systemd)
    assert cgroup.startswith("shmtensord-"), systemd.log()
    systemd.systemctl("stop", "worker.service")
    assert "It ended 1 entry." in systemd.ctl("shutdown")
    wait_until(lambda: cgroup not in systemd.systemctl("list-units", "--all", "--type=scope"))


def test_it_starts_all_the_same_if_the_manager_refuses(systemd):
    systemd.write("bin/systemd-run", "#!/bin/sh\nexit 1\n", 0o755)
    assert start_worker(systemd) == "worker.service"
