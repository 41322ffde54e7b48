"""The units as shipped: checked by systemd's own tool, and run by a real systemd."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from shmtensor._wire import address as addresses
from shmtensord.service.manager import MAX_STORED_IN_SYSTEMD
from tests.daemon.gpu_stand_in import GpuClient
from tests.daemon.service.service_manager import (
    ALICE,
    BOB,
    DAEMON,
    PYTHON,
    SERVICE,
    TEAM,
    ServiceManager,
)
from tests.daemon.service.test_credentials import REFUSAL, SANDBOX
from tests.harness import ROOT, wait_until
from tests.released.conftest import RELEASES, SECOND, extract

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


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["system"])
def test_the_store_tells_apart_the_fds_of_one_device(systemd):
    systemd.boot()
    with contextlib.closing(GpuClient(systemd.folder / "shmtensor")) as raw:
        memories = {name: raw.put_on_gpu(name) for name in "abc"}
    pid = systemd.serving_pid()
    systemd.systemctl("daemon-reload")
    systemd.signal("KILL")
    systemd.serving_pid(other_than=pid)
    with contextlib.closing(GpuClient(systemd.folder / "shmtensor")) as raw:
        assert all(raw.reads(memory, name) for name, memory in memories.items())
        raw.ok("delete", name="b")
        wait_until(memories["b"].is_freed)
    assert not memories["a"].is_freed()


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("scope", SCOPES)
def test_entries_on_disk_lie_in_the_state_folder(systemd, scope, run):
    def in_client(code):
        program = f"client = shmtensor.connect(timeout=60); {code}"
        return run(None, program, prefix=systemd.python_of(ALICE, [DAEMON])).finish()

    systemd.boot()
    in_client("client.put('a', np.full(3, 7), strategy='disk')")
    systemd.systemctl("stop", "shmtensord.socket", SERVICE)
    systemd.systemctl("start", SERVICE)
    assert in_client("say(client.get('a', framework='numpy').sum())") == "21"
    assert len(list(systemd.folder.glob("*/shmtensor/*/*.segment"))) == 1


USE_RELEASE = "import sys; sys.path[:0] = ['/run/released', '/run/released/daemon']"


def boot_release(systemd, release, run):
    """With a released daemon, which has an entry of each strategy."""
    systemd.boot()
    (systemd.folder / "released").mkdir()
    extract(release, systemd.folder / "released")
    systemd.write("etc/shmtensord.toml", "")
    systemd.install_command(USE_RELEASE)
    prefix = [*systemd.inside(ALICE, [DAEMON]), "PYTHONPATH=/run/released:/run/packages"]
    holder = run(None, HOLDER, prefix=[*prefix, "sh", "-c", f'exec {PYTHON} "$@"'])
    holder.hear()
    systemd.install_command()


def listed(systemd):
    return [entry["name"] for entry in json.loads(systemd.ctl("list", "--json"))]


@pytest.mark.slow
@pytest.mark.parametrize(("scope", "release"), list(zip(SCOPES, RELEASES, strict=True)))
def test_restart_upgrades_a_released_daemon(systemd, run, release):
    boot_release(systemd, release, run)
    old = systemd.serving_pid()
    output = systemd.ctl("restart")
    assert output == f"The daemon has restarted, with pid {systemd.serving_pid(other_than=old)}."
    assert listed(systemd) == ["file_descriptor", "file_system"]


@pytest.mark.slow
def test_restart_sends_no_signal_that_the_unit_would_not_survive_and_its_cure_works(systemd, run):
    systemd.write(f"units/{SERVICE}.d/once.conf", "[Service]\nRestart=no\n")
    boot_release(systemd, SECOND, run)
    old = systemd.serving_pid()
    refusal = systemd.run("sh", "-c", f"! {PYTHON} -m shmtensor_ctl restart 2>&1")
    assert systemd.serving_pid() == old
    systemd.run(*re.search("'(systemctl .*)'", " ".join(refusal.split()))[1].split())
    assert listed(systemd) == ["file_descriptor", "file_system"]


@pytest.mark.slow
def test_a_run_of_crashes_does_not_drop_the_store(systemd, run):
    systemd.boot()
    holder = run(None, HOLDER, prefix=systemd.python_of(ALICE))
    before = holder.hear()
    systemd.install_command("raise SystemExit('half installed')")
    systemd.signal("KILL")
    wait_until(lambda: systemd.log().count("half installed") > 5)  # the usual limit
    systemd.install_command()
    holder.resume()
    assert holder.hear() == before


def test_a_broken_file_stops_only_a_first_start(systemd, run):
    systemd.boot()
    holder = run(None, HOLDER, prefix=systemd.python_of(ALICE))
    before = holder.hear()
    systemd.write("etc/shmtensord.toml", "max_bites = 1")
    systemd.signal("KILL")
    holder.resume()
    assert holder.hear() == before
    assert "last good settings" in systemd.log()
    systemd.systemctl("stop", "shmtensord.socket", SERVICE)
    systemd.systemctl("start", "--no-block", SERVICE)
    wait_until(lambda: "shmtensord: /run/etc/shmtensord.toml: unknown key" in systemd.log())


FILLER = f"""
client = shmtensor.connect(timeout=60, start=False)
names = [str(number) for number in range({MAX_STORED_IN_SYSTEMD + 9})]
for name in names:
    client.put(name, np.full(9000, int(name)))  # large enough to need an fd of its own
say("full"); pause()
assert all(client.get(name, framework="numpy")[-1] == int(name) for name in names)
"""


@pytest.mark.slow
def test_the_store_is_capped_and_what_was_stored_above_the_cap_stays(systemd, run):
    systemd.boot()
    systemd.install_command("import shmtensord.cli as c; c.manager.MAX_STORED_IN_SYSTEMD = 16384")
    code = """
client.put("in a file", np.ones(9000), strategy="file_system")
for name in names[:11]:
    try:
        client.put("more", np.ones(9000))
    except shmtensor.OutOfSpaceError:
        client.delete(name)
        while len(client.list(all=True)) > len(client.list()):
            time.sleep(0.05)
    else:
        sys.exit("the cap was passed")
say(client.put("more", np.ones(9000)).version)
"""
    filler = run(None, FILLER + code, prefix=systemd.python_of(ALICE))
    filler.hear()
    systemd.install_command()
    systemd.systemctl("restart", SERVICE)
    filler.resume()
    assert filler.finish() == "1"


@pytest.mark.slow
def test_a_unit_with_no_store_gets_a_supervisor_and_no_cap(systemd, run):
    no_store = "[Service]\nFileDescriptorStoreMax=0\nEnvironment=FDSTORE=0\n"
    systemd.write(f"units/{SERVICE}.d/no-store.conf", no_store)
    systemd.boot()
    filler = run(None, FILLER, prefix=systemd.python_of(ALICE))
    filler.hear()
    systemd.ctl("restart")
    filler.resume()
    filler.finish()


@pytest.mark.parametrize("scope", ["system"])
def test_sockets_open_to_others_are_refused_where_users_look_alike(systemd):
    systemd.boot()
    systemd.install_command(SANDBOX.format(pid="os.getpid()"))
    systemd.systemctl("start", "--no-block", SERVICE)
    wait_until(lambda: REFUSAL in systemd.log())
    assert "serving" not in systemd.log()
    (systemd.folder / "shmtensor/handles.sock").chmod(0o600)
    systemd.serving_pid()


@pytest.mark.slow
def test_doctor_warns_of_a_daemon_that_dies_with_its_starter_and_its_cure_works(systemd):
    def lifetime():
        found = json.loads(systemd.ctl("--address", "/run/alice/own", "doctor", "--json"))
        return next(each for each in found if each["check"] == "lifetime")

    def is_served():
        return addresses.is_served(systemd.folder / "alice/own")

    systemd.boot()
    # One that connect() starts would get a scope of its own here.
    script = "/run/bin/shmtensord --address /run/alice/own --detach && sleep 600"
    systemd.run("systemd-run", "--user", "--unit=web", "/bin/sh", "-c", script)
    wait_until(is_served)
    found = lifetime()
    assert (found["status"], "/web.service" in found["detail"]) == ("warning", True)
    systemd.systemctl("stop", "web")
    assert not is_served()

    systemd.run(
        "env", "PATH=/run/bin:/usr/bin", *re.search("'(systemd-run .*)'", found["fix"])[1].split()
    )
    wait_until(is_served)
    assert lifetime()["status"] == "ok"


@pytest.mark.slow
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
