"""A restart on the last good settings, when the given ones cannot be used."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from shmtensor._os.handles import Handle
from shmtensord.service.config import load
from shmtensord.service.last_good import LastGood
from tests.harness import MIB, PATIENCE


@pytest.fixture
def file(tmp_path):
    (tmp_path / "d.toml").write_text("max_bytes = '64MiB'")
    return tmp_path / "d.toml"


def quota_after_a_crash(daemon):
    daemon.crash()
    with daemon.connect() as client:
        assert client.get("w").item() == 1
        return client.stats().max_bytes // MIB


@pytest.mark.slow
def test_a_crash_comes_back_on_the_latest_settings_that_worked(start_daemon, launcher, file):
    daemon = start_daemon("--config", str(file), launcher=launcher)
    daemon.connect().put("w", np.ones(1))
    file.write_text("max-bytes = '32MiB'")
    assert quota_after_a_crash(daemon) == 64
    assert "did you mean 'max_bytes'? (so the last good settings" in daemon.log()

    with socket.create_server(("127.0.0.1", 0)) as taken:
        file.write_text(f"max_bytes = '32MiB'\nmetrics = {taken.getsockname()[1]}")
        assert quota_after_a_crash(daemon) == 64
    assert "a start on new settings failed" in daemon.log()

    file.write_text("max_bytes = '32MiB'")
    assert quota_after_a_crash(daemon) == 32
    file.unlink()
    assert quota_after_a_crash(daemon) == 32

    daemon.stop()
    command = [sys.executable, "-m", "shmtensord", "--address", daemon.address, "--config", file]
    first_start = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (first_start.returncode, "cannot read it" in first_start.stderr) == (1, True)


def after_a_start_on(config):
    passed = []

    class Store:
        def store(self, name, fd):
            passed.append((name, Handle(os.dup(fd))))

    with LastGood([]).trying(config, Store()):
        return passed


def test_every_kind_of_value_comes_back_as_it_was(file):
    text = (
        "metrics = 9464\nusers = 0\n[[preload]]\nname = 'm'\nsource = 'a/b'\nmetadata = {k = [1]}"
    )
    file.write_text(text)
    config = load(["--config", str(file)])
    last_good = LastGood(after_a_start_on(config))
    assert last_good.choose(["--config", str(file)]) == (config, None)
    assert last_good.choose(["--users", "a-group-that-is-gone"])[0] == config


def test_a_restart_does_not_move_away_from_its_entries():
    last_good = LastGood(after_a_start_on(load(["--address", "/a", "--shm-dir", "/b"])))
    config, complaint = last_good.choose(["--max-leases", "3"])
    assert (str(config.address), str(config.shm_dir), config.max_leases) == ("/a", "/b", 3)
    assert "needs a full stop" in complaint


def test_a_restart_says_that_it_cannot_shut_users_out():
    last_good = LastGood(after_a_start_on(load(["--users", "everyone"])))
    config, complaint = last_good.choose([])
    assert config.users == "everyone"
    assert "users needs a full stop" in complaint
