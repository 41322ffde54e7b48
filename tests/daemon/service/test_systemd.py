"""The units as shipped: checked by systemd's own tool, and run by a real systemd."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.daemon.service.service_manager import ALICE, BOB, DAEMON, SERVICE, TEAM, ServiceManager
from tests.harness import ROOT, wait_until

SCOPES = ["user", "system"]

HOLDER = """
client = shmtensor.connect(timeout=60, start=False)
names = ["file_descriptor", "file_system"]
for name in names:
    client.put(name, np.arange(5), strategy=name, metadata={"a": 1})
held = [client.get(name, framework="numpy") for name in names]
while True:
    entries = client.list()
    assert all(client.get(e.name, framework="numpy").sum() == 10 for e in entries)
    assert all((e.version, e.metadata) == (1, {"a": 1}) for e in entries)
    say(client.address, *sorted(e.name for e in entries))
    pause()
"""


@pytest.fixture
def scope():
    return "user"


@pytest.fixture
def systemd(tmp_path, scope, run):
    """Closed before `run` is, or it would wait for the machine to reap orphaned programs."""
    manager = ServiceManager(tmp_path, scope)
    try:
        yield manager
    finally:
        manager.close()
    assert "Traceback" not in manager.log()


def preload(systemd, source):
    systemd.write("etc/shmtensord.toml", f"[[preload]]\nname = 'm'\nsource = '{source}'\n")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("scope", SCOPES)
def test_systemd_finds_no_fault_in_the_units(scope, tmp_path):
    folder = shutil.copytree(ROOT / "systemd" / scope, tmp_path / "units")
    (folder / f"{SERVICE}.d").mkdir()
    (folder / f"{SERVICE}.d/not-installed.conf").write_text("[Service]\nExecStart=\nExecStart=true")
    units = [folder / SERVICE, folder / "shmtensord.socket"]
    result = subprocess.run(
        ["systemd-analyze", f"--{scope}", "verify", *units], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "shmtensord" not in result.stdout + result.stderr  # a misspelt key is only a warning


@pytest.mark.parametrize("scope", SCOPES)
def test_entries_and_leases_outlive_every_kind_of_restart(systemd, scope, run):
    systemd.write(f"units/{SERVICE}.d/impatient.conf", "[Service]\nWatchdogSec=2s\nLimitCORE=0\n")
    systemd.boot()
    assert systemd.show("ActiveState") == "inactive"
    assert f"FDSTORE={systemd.show('FileDescriptorStoreMax')}" in systemd.show("Environment")
    holder = run(None, HOLDER, prefix=systemd.python_of(ALICE, [DAEMON]))
    address = {"user": "/run/alice/shmtensor", "system": "/run/shmtensor"}[scope]
    assert holder.hear() == f"{address} file_descriptor file_system"

    def num_leases():
        return json.loads(systemd.ctl("stats", "--json"))["num_leases"]

    for end_it in (
        lambda: systemd.signal("KILL"),
        lambda: systemd.systemctl("restart", SERVICE),
        lambda: systemd.ctl("restart"),
        lambda: systemd.signal("STOP"),  # for the watchdog to notice
    ):
        pid = systemd.serving_pid()
        end_it()
        systemd.serving_pid(other_than=pid)
        wait_until(lambda: num_leases() == 2)
        holder.resume()
        assert holder.hear() == f"{address} file_descriptor file_system"

    systemd.systemctl("stop", "shmtensord.socket", SERVICE)
    systemd.systemctl("start", SERVICE)
    holder.resume()
    assert holder.hear() == f"{address} file_system"


def test_a_run_of_crashes_does_not_drop_the_store(systemd, run):
    systemd.boot()
    holder = run(None, HOLDER, prefix=systemd.python_of(ALICE))
    before = holder.hear()
    systemd.write("etc/shmtensord.toml", "max_bites = 1")
    systemd.signal("KILL")
    wait_until(lambda: systemd.log().count("unknown key 'max_bites'") > 5)  # the usual limit
    systemd.write("etc/shmtensord.toml", "")
    holder.resume()
    assert holder.hear() == before


def test_shutdown_stops_the_service_until_the_next_client(systemd):
    systemd.boot()
    systemd.systemctl("start", SERVICE)
    systemd.ctl("shutdown")
    wait_until(lambda: systemd.show("ActiveState") == "inactive")
    assert json.loads(systemd.ctl("list", "--json")) == []


@pytest.mark.parametrize("scope", ["system"])
def test_the_sockets_group_decides_who_connects_and_the_sandbox_sees_them(systemd, run):
    systemd.write("units/shmtensord.socket.d/team.conf", "[Socket]\nSocketGroup=team\n")
    systemd.boot()
    systemd.systemctl("start", SERVICE)
    member = run(None, HOLDER, prefix=systemd.python_of(ALICE, [TEAM]))
    member.hear()
    assert "/usr/bin/python3 -c" in systemd.ctl("leases", "--json")
    code = """
        try:
            shmtensor.connect("/run/shmtensor")
        except shmtensor.AccessDeniedError:
            say("refused")
    """
    assert run(None, code, prefix=systemd.python_of(BOB)).finish() == "refused"


@pytest.mark.parametrize("scope", SCOPES)
def test_readiness_waits_for_the_preload_list(systemd):
    save_file({"w": np.ones(3)}, systemd.folder / "m.safetensors")
    os.chmod(systemd.folder / "m.safetensors", 0o644)
    systemd.boot()
    preload(systemd, "/run/m.safetensors")
    systemd.systemctl("start", SERVICE)
    assert "preloaded 'm'" in systemd.log()


def test_a_first_start_whose_preload_fails_is_a_failure(systemd):
    systemd.boot()
    preload(systemd, "/run/missing.safetensors")
    systemd.systemctl("start", "--no-block", SERVICE)
    wait_until(lambda: systemd.show("SubState") in ("running", "failed"))
    assert "cannot preload 'm'" in systemd.log()
    assert systemd.show("ActiveState") == "failed"
