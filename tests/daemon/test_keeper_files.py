"""A keeper's files in /dev/shm go with it, however it ends."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

from shmtensord.backends.keeper_files import KeeperFiles
from tests.daemon.gpu_stand_in import GpuClient
from tests.harness import is_gone, wait_until


@pytest.fixture
def make_file():
    with contextlib.ExitStack() as stack:

        def make(name):
            file = Path("/dev/shm", name)
            file.touch(exist_ok=False)
            stack.callback(file.unlink, missing_ok=True)
            return file

        yield make


def name_of_events(pid, number):
    return f"cuda.shm.{os.geteuid():x}.{pid:x}.{number}"


def test_the_files_of_other_processes_stay(make_file):
    pid = os.getpid()
    others = [make_file(name_of_events(pid, 1))]
    files = KeeperFiles(pid)
    others.append(make_file(name_of_events(pid << 24, 1)))
    own = [make_file(name_of_events(pid, 2)), make_file(f"torch_{pid}_1_0")]
    files.remove()
    assert [file for file in others + own if file.exists()] == others


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["keeper", "serving process"])
def test_a_kill_leaves_no_file(daemon, make_file, victim):
    with contextlib.closing(GpuClient(daemon.address)) as raw:
        raw.begin_on_gpu(strategy="cuda_ipc")
        assert raw.call("export", lease=raw.draft, segment=0)["error"] == "DeviceError"
        (keeper,) = psutil.Process(daemon.pid).children()
        file = make_file(name_of_events(keeper.pid, 1))
        if victim == "keeper":
            keeper.kill()
        else:
            daemon.crash()
        wait_until(lambda: is_gone(keeper.pid) and not file.exists())
