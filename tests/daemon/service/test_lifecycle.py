"""Starting and stopping the daemon."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from shmtensor import OutOfSpaceError
from tests.harness import MIB, PATIENCE, stop, wait_until

pytestmark = pytest.mark.no_launcher  # these measure the daemon's size and watch how it starts


@pytest.fixture
def daemon(start_daemon, strategy):
    """The command itself, since a fork has another size and does not start the same way."""
    return start_daemon("--strategy", strategy)


def shmtensord(*arguments):
    command = [sys.executable, "-m", "shmtensord", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_an_idle_daemon_is_small_and_has_only_unix_sockets(daemon, client):
    client.put("w", np.ones(3))
    process = psutil.Process(daemon.pid)
    assert process.memory_info().rss + process.parent().memory_info().rss < 50 * MIB
    assert process.net_connections("inet") == []
    assert not [m.path for m in process.memory_maps() if "/torch/" in m.path or "/numpy/" in m.path]
    assert {path.stat().st_mode & 0o777 for path in daemon.address.glob("*.sock")} == {0o600}


def test_it_raises_its_own_fd_limit_and_refuses_to_pass_it(start_daemon):
    daemon = start_daemon(prefix=["sh", "-c", 'ulimit -Sn 32 && ulimit -Hn 100 && exec "$@"', "sh"])
    assert resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE) == (100, 100)
    client = daemon.connect()
    with pytest.raises(OutOfSpaceError, match="the daemon is out of file descriptors"):
        [client.put(f"w{n}", np.ones(1)) for n in range(100)]
    client.delete("w0")
    assert client.put("again", np.ones(1)).version == 1


def test_a_second_daemon_leaves_the_first_alone(daemon, client):
    result = shmtensord("--address", daemon.address)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "already serves" in result.stderr
    assert daemon.connect(label="new").stats().pid == daemon.pid


@pytest.mark.both_strategies
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_clean_stop_leaves_only_stored_entries_and_spares_held_tensors(
    daemon, client, strategy, number
):
    client.put("w", np.arange(3))
    held = client.get("w")
    daemon.process.send_signal(number)
    assert daemon.process.wait(PATIENCE) == 0
    assert list(daemon.address.glob("*.sock")) == list(daemon.address.glob("state/*.*")) == []
    assert bool(list(daemon.shm_dir.iterdir())) == (strategy == "file_system")
    assert held.tolist() == [0, 1, 2]


def test_connections_leave_no_fds(daemon):
    process = psutil.Process(daemon.pid)
    client = daemon.connect()
    wait_until(lambda: client.stats().num_connections == 1)
    before = process.num_fds()
    for number in range(30):
        with daemon.connect(label=str(number)) as other:
            other.stats()
    wait_until(lambda: process.num_fds() <= before)


def test_an_unsafe_folder_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    result = shmtensord("--address", tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "chmod 700" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_refused(tmp_path):
    os.chown(tmp_path, 12345, -1)
    assert "belongs to uid 12345" in shmtensord("--address", tmp_path).stderr


def test_a_bad_size_is_a_usage_error():
    result = shmtensord("--max-bytes", "lots")
    assert result.returncode == 2
    assert "'lots' is not a size" in result.stderr


def test_a_burst_of_connections_past_the_fd_limit_costs_no_entry(start_daemon):
    daemon = start_daemon(prefix=["sh", "-c", 'ulimit -n 100 && exec "$@"', "sh"])
    client = daemon.connect()
    client.put("w", np.ones(1))
    stop(daemon.pid)
    with ThreadPoolExecutor(60) as pool:
        attempts = [pool.submit(daemon.connect, label=str(n)) for n in range(60)]
        wait_until(lambda: all(attempt.running() for attempt in attempts))
        os.kill(daemon.pid, signal.SIGCONT)
    assert {type(attempt.exception()) for attempt in attempts} == {type(None), OutOfSpaceError}
    assert client.get("w").item() == 1


def test_a_daemon_that_no_one_can_reach_stops_after_its_last_client(daemon, client):
    client.put("w", np.ones(1))
    shutil.rmtree(daemon.address)
    assert client.get("w").item() == 1
    client.close()
    assert daemon.process.wait(PATIENCE) == 0
