"""Checkpoints that the daemon loads as it starts."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from shmtensord.service import config, preload
from tests.harness import PATIENCE, is_gone, wait_until

TABLES = """
[[preload]]
name = "first"
source = "./first.safetensors"

[[preload]]
name = "second"
source = "./second.safetensors"
strip_prefix = "module."
strategy = "file_system"
readers = "everyone"
metadata = { release = 3 }
"""


@pytest.fixture
def file(tmp_path):
    for name in ("first", "second"):
        save_file({"module.w": np.arange(3.0)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "d.toml").write_text(TABLES)
    return tmp_path / "d.toml"


def start_child(file, address):
    return preload.start(config.load(["--config", str(file), "--address", str(address)]))


def test_an_empty_list_starts_no_child():
    assert preload.start(config.Config()) is None


def test_the_daemon_is_ready_only_once_everything_is_loaded(file, start_daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind("")  # an abstract name of the kernel's choosing
        notices.settimeout(PATIENCE)
        prefix = ["env", f"NOTIFY_SOCKET=@{notices.getsockname()[1:].decode()}"]
        daemon = start_daemon("--config", str(file), prefix=prefix)
        assert notices.recv(100) == b"READY=1"
    with daemon.connect() as client:
        entry = client.info("second")
        assert (entry.strategy, entry.readers) == ("file_system", "everyone")
        assert entry.metadata == {"release": 3}
        assert client.get("second", framework="numpy")["w"].tolist() == [0, 1, 2]
    assert not any("numpy" in each.path for each in psutil.Process(daemon.pid).memory_maps())


def test_a_deployed_name_is_left_alone_and_needs_no_source(file, client):
    client.put("first", np.zeros(1))
    (file.parent / "first.safetensors").unlink()
    assert start_child(file, client.address).wait(PATIENCE) == 0
    assert {entry.name: entry.version for entry in client.list()} == {"first": 1, "second": 1}


def test_a_restart_loads_only_what_has_changed_and_undoes_no_deploy(file, client):
    def restart():
        assert start_child(file, client.address).wait(PATIENCE) == 0
        return [(entry.version, entry.origin) for entry in client.list()]

    assert restart() == restart() == [(1, "built"), (1, "built")]
    save_file({"w": np.ones(1)}, file.parent / "first.safetensors")
    file.write_text(TABLES.replace('readers = "everyone"', ""))
    assert restart() == [(2, "built"), (2, "built")]
    assert client.get("first", framework="numpy")["w"].tolist() == [1]
    assert client.info("second").readers is None
    client.update("second", {"w": np.zeros(3)})
    file.write_text(TABLES)
    assert restart() == [(2, "built"), (3, "deployed")]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["./first.safetensors", "first.safetensors"])
def test_an_entry_outlives_its_source_but_a_new_table_needs_one(file, client, source):
    file.write_text(f'[[preload]]\nname = "first"\nsource = "{source}"\n')
    assert start_child(file, client.address).wait(PATIENCE) == 0
    (file.parent / "first.safetensors").unlink()
    assert start_child(file, client.address).wait(PATIENCE) == 0
    file.write_text(file.read_text() + 'readers = "everyone"')
    assert start_child(file, client.address).wait(PATIENCE) == 1
    assert client.info("first").version == 1


def test_a_bad_checkpoint_is_named_and_costs_only_itself(file, client, capfd):
    (file.parent / "first.safetensors").write_bytes(b"not a checkpoint")
    assert start_child(file, client.address).wait(PATIENCE) == 1
    assert [entry.name for entry in client.list()] == ["second"]
    assert capfd.readouterr().err.startswith("shmtensord: cannot preload 'first': ")


def test_a_first_start_fails_with_its_preload(file, tmp_path):
    (tmp_path / "first.safetensors").unlink()
    command = [sys.executable, "-m", "shmtensord", "--config", file, "--address", tmp_path / "run"]
    command += ["--shm-dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode != 0
    assert "cannot preload 'first'" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_child_cannot_speak_for_the_daemon(file, tmp_path, monkeypatch):
    variables = {"NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "WATCHDOG_USEC", "FDSTORE"}
    for variable in variables:
        monkeypatch.setenv(variable, "1")
    with start_child(file, tmp_path / "no-daemon") as child:
        try:
            assert not variables & wait_until(psutil.Process(child.pid).environ).keys()
        finally:
            child.kill()


def test_the_child_dies_with_the_serving_process(file, tmp_path, run):
    code = f"""
        from shmtensord.service import config, preload
        say(preload.start(config.load(["--config", "{file}", "--address", "{tmp_path}/none"])).pid)
        pause()
    """
    parent = run(None, code)
    child = int(parent.hear())
    parent.kill()
    wait_until(lambda: is_gone(child), timeout=PATIENCE / 2)  # before it would give up by itself


def test_after_a_crash_a_failed_preload_does_not_stop_the_daemon(file, start_daemon, tmp_path):
    daemon = start_daemon("--config", str(file))
    with daemon.connect() as client:
        client.info("second", wait=PATIENCE)
        client.delete("first")
        (tmp_path / "first.safetensors").unlink()
        os.kill(daemon.pid, signal.SIGKILL)
        wait_until(lambda: "preloading failed" in daemon.address.with_suffix(".log").read_text())
        assert client.info("second").version == 1
