"""What the next daemon finds in the data folder."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest

import shmtensor
from shmtensor import NotFoundError, ShmTensorError
from shmtensor._os.handles import Handle
from shmtensor._wire.commands import Info
from shmtensord.recovery import records
from tests.harness import MIB, PATIENCE, is_gone, wait_until


def value(client, name, **options):
    (found,) = set(client.get(name, framework="numpy", **options))
    return found


def put(client, name, number, **options):
    return client.put(name, np.full(1000, number), **{"strategy": "disk"} | options)


def file_of(data, entry):
    return data / f"{entry.segments[0]}.segment"


def disk_check(daemon):
    findings = json.loads(daemon.ctl("doctor", "--json").stdout)
    return next(each for each in findings if each["check"] == "disk")


def test_entries_come_back_as_they_were_and_unread(daemon, client, data):
    for number in (1, 2, 3):
        put(client, "a", number, keep=1, readers="everyone", metadata={"step": number})
    client.get_or_create("built", lambda: np.ones(4 * MIB), fingerprint="f", strategy="disk")
    client.delete(put(client, "deleted", 1).name)
    put(client, "in memory", 1, strategy="file_system")
    fields = ("name", "version", "state", "readers", "origin", "fingerprint", "metadata", "created")

    def described():
        entries = [each for each in client.list(all=True) if each.strategy == "disk"]
        return [[getattr(entry, field) for field in fields] for entry in entries]

    before = described()
    daemon.reboot()
    assert described() == before
    assert [entry.name for entry in client.list()] == ["a", "built"]
    assert not any(str(data) in each.path for each in psutil.Process(daemon.pid).memory_maps())
    assert psutil.Process(daemon.pid).io_counters().read_chars < 32 * MIB
    assert (value(client, "a"), value(client, "a", version=2)) == (3, 2)
    client.get_or_create("built", pytest.fail, fingerprint="f", strategy="disk")
    assert (client.rollback("a").version, value(client, "a")) == (4, 2)
    assert put(client, "deleted", 1).version == 2
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (data, *data.iterdir())} == {0}
    assert disk_check(daemon)["status"] == "ok"


@pytest.mark.parametrize("stop", ["crash", "restart"])
def test_a_holder_outlasts_the_serving_process(start_daemon, data, stop):
    daemon = start_daemon("--data-dir", str(data))
    with daemon.connect() as client:
        put(client, "a", 1)
        held = client.get("a", framework="numpy")
        put(client, "a", 2)
        daemon.crash() if stop == "crash" else daemon.ctl("restart")
        assert (value(client, "a"), value(client, "a", version=1), held[0]) == (2, 1, 1)


def test_a_time_from_another_boot_is_not_taken_for_one_of_this(daemon, client, data):
    put(client, "a", 1)
    assert client.connection.call(Info("a")).reply.published > 0
    daemon.stop()
    with Handle(os.open(data, os.O_RDONLY)) as folder:
        saved = records.read(folder, next(records.file_names(folder)))
        records.write(folder, msgspec.structs.replace(saved, epoch="another boot"))
    daemon.start()
    assert client.connection.call(Info("a")).reply.published == 0


def test_a_fingerprint_that_the_name_had_in_memory_does_not_undo_a_deploy(daemon, client):
    client.get_or_create("a", lambda: np.ones(1), fingerprint="image")
    put(client, "a", 2)
    daemon.reboot()
    assert client.get_or_create("a", pytest.fail, fingerprint="image")[0] == 2
    assert client.get_or_create("a", lambda: np.full(1, 3), fingerprint="new")[0] == 3


def test_a_version_on_disk_that_was_replaced_in_memory_stays_replaced(daemon, client):
    put(client, "a", 1)
    put(client, "a", 2, strategy="file_descriptor")
    daemon.reboot()
    assert client.list(all=True) == []
    assert put(client, "a", 3).version == 3


def test_kept_versions_outlive_a_newer_one_in_memory_and_do_not_pass_for_it(daemon, client):
    put(client, "a", 1, keep=3)
    for number in (2, 3):
        put(client, "a", number, strategy="file_descriptor")
    for _ in range(2):
        daemon.reboot()
        with pytest.raises(NotFoundError, match=r"lost its newest version.*version=1"):
            client.get("a")
        assert value(client, "a", version=1) == 1
    entry = client.clone("a", "a", version=1)
    assert (entry.version, entry.keep, entry.strategy, value(client, "a")) == (4, 3, "disk", 1)


def test_an_eviction_from_memory_spares_what_is_kept_on_disk(start_daemon):
    with start_daemon("--max-bytes", "10KB").connect() as client:
        put(client, "a", 1, keep=1)
        put(client, "a", 2, strategy=None, evictable=True)
        put(client, "b", 1, strategy=None)
        assert [entry.name for entry in client.list()] == ["b"]
        assert value(client, "a", version=1) == 1


def test_a_name_with_only_kept_versions_can_be_deleted(daemon, client):
    put(client, "a", 1, keep=1)
    put(client, "a", 2, strategy="file_descriptor")
    daemon.reboot()
    client.delete("a")
    wait_until(lambda: client.stats().disk_bytes == 0)


@pytest.mark.parametrize("when", ["while stopped", "while serving"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)])
def test_a_damaged_segment_costs_only_its_version(daemon, client, data, damage, when):
    put(client, "a", 1, keep=1)
    file = file_of(data, put(client, "a", 2))
    put(client, "b", 1)
    if when == "while stopped":
        daemon.stop()
    file.chmod(0o600)
    damage(file)
    if when == "while stopped":
        daemon.start()
    with pytest.raises(NotFoundError, match="lost"):
        client.get("a")
    assert str(file) in daemon.log()
    daemon.reboot()
    assert (value(client, "b"), value(client, "a", version=1)) == (1, 1)
    finding = disk_check(daemon)
    assert finding["status"] == "warning"
    assert f"'a' version 2 is lost: the file {file}" in finding["detail"]
    assert put(client, "a", 3).version == 3
    assert client.stats().disk_faults == []
    assert not file.exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)])
def test_a_damaged_record_costs_only_its_entry(daemon, client, data, damage):
    file = file_of(data, put(client, "a", 1))
    (record,) = data.glob("*.record")
    put(client, "b", 1)
    damage(record)
    daemon.reboot()
    assert [entry.name for entry in client.list()] == ["b"]
    assert any(str(file) in fault for fault in client.stats().disk_faults)
    assert put(client, "a", 2).version == 2
    assert not file.exists()


def test_damaged_numbers_cost_no_entry(daemon, client, data):
    put(client, "a", 1)
    os.truncate(data / "numbers", 3)
    daemon.reboot()
    assert put(client, "a", 2).version == 2
    assert "numbers is damaged" in daemon.log()


def test_a_builder_builds_again_what_was_damaged(client, data):
    def get():
        return client.get_or_create("a", lambda: np.ones(9), fingerprint="f", strategy="disk").sum()

    get()
    file_of(data, client.info("a")).unlink()
    assert (get(), client.info("a").version) == (9, 2)


def test_two_daemons_cannot_share_a_data_folder(client, data, tmp_path):
    put(client, "a", 1)
    flags = ["--address", tmp_path / "second", "--data-dir", data]
    command = [sys.executable, "-m", "shmtensord", *flags]
    second = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert second.returncode == 1
    assert f"another daemon uses the data folder {data}" in second.stderr
    assert value(client, "a") == 1


def test_a_daemon_with_no_usable_default_folder_serves_memory(start_daemon, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with start_daemon().connect() as client:
        with pytest.raises(ShmTensorError, match="cannot use the folder"):
            put(client, "a", 1)
        assert put(client, "a", 1, strategy=None).version == 1


@pytest.mark.slow
def test_a_daemon_that_connect_started_exits_and_finds_its_entries_again(monkeypatch, tmp_path):
    monkeypatch.setattr("shmtensor._session.launch.IDLE_SECONDS", 1)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for number in (1, 2):
        with shmtensor.connect(timeout=PATIENCE) as client:
            stats = client.stats()
            assert (tmp_path / "shmtensor").exists() == (number == 2)
            assert put(client, "a", number, keep=1).version == number
            assert value(client, "a", version=1) == 1
        wait_until(lambda pid=stats.pid: is_gone(pid))
    assert Path(stats.data_dir).parent == tmp_path / "shmtensor"


@pytest.mark.slow
def test_idle_ttl_runs_again_after_a_reboot_and_the_daemon_waits_for_it(start_daemon, data):
    daemon = start_daemon("--data-dir", str(data), "--exit-when-idle", "2s")
    with daemon.connect() as client:
        put(client, "a", 1, idle_ttl=4)
    daemon.reboot()
    assert daemon.process.wait(PATIENCE) == 0
    assert [path.name for path in data.iterdir()] == ["numbers"]
