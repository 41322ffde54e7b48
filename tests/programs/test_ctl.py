"""`shmtensor-ctl`, run as a user runs it."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from shmtensor import Entry
from tests.harness import MIB, PATIENCE, wait_until


@pytest.fixture
def holder(daemon, client, run):
    client.put(
        "llm/base", [np.ones(MIB, np.uint8), np.ones(MIB // 2, np.uint8)], metadata={"step": 7}
    )
    program = run(daemon, "w = client.get('llm/base', framework='numpy'); say('held'); pause()")
    program.hear()
    return program


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_list(daemon, client, holder):
    header, row = rows(daemon.ctl("list"))
    assert header[:5] == ["NAME", "VERSION", "SIZE", "TENSORS", "LEASES"]
    assert row == [
        "llm/base",
        "1",
        "1.5",
        "MiB",
        "2",
        "1",
        "file_descriptor",
        "now",
        str(holder.pid),
    ]
    client.put("llm/base", None)
    assert [row[1:3] for row in rows(daemon.ctl("list", "--all"))[1:]] == [
        ["1", "retired"],
        ["2", "current"],
    ]
    assert daemon.ctl("list", "other/*").stdout == "No entries.\n"


def test_info_leases_and_stats(daemon, holder):
    info = daemon.ctl("info", "llm/base").stdout
    assert "1.5 MiB in 2 tensors" in info
    assert '{"step": 7}' in info
    (row,) = rows(daemon.ctl("leases"))[1:]
    assert row[:5] == ["llm/base", "1", "current", str(holder.pid), "1"]
    assert os.path.basename(sys.executable) in row
    assert ["memory", "1.5", "MiB", "of"] in [row[:4] for row in rows(daemon.ctl("stats"))]


def test_every_reading_command_gives_json(daemon, holder):
    def read(*arguments):
        return json.loads(daemon.ctl(*arguments, "--json").stdout)

    (entry,) = read("list")
    assert list(entry) == [field.name for field in dataclasses.fields(Entry)]
    assert entry == read("info", "llm/base") == read("wait", "llm/base")
    assert entry["holders"][0]["pid"] == read("leases")[0]["pid"] == holder.pid
    assert read("stats")["used_bytes"] == entry["nbytes"] == 3 * MIB // 2


def test_names_and_metadata_stay_text(daemon, client):
    client.put(
        "[red]x[/]", None, metadata={"k": "\x1b[2J\x9b", "raw": b"\xff", "loss": float("nan")}
    )
    info = daemon.ctl("info", "[red]x[/]").stdout
    assert "[red]x[/]" in info
    assert all(line.isprintable() for line in info.splitlines())
    metadata = json.loads(daemon.ctl("list", "--json").stdout)[0]["metadata"]
    assert metadata == {"k": "\x1b[2J\x9b", "raw": "ff", "loss": None}


def test_rm_says_who_still_holds_the_memory(daemon, client, holder):
    client.put("free", None)
    result = daemon.ctl("rm", "missing", "llm/base", "free", check=False)
    assert f"1.5 MiB of version 1 is still held by:\n  pid {holder.pid}: python" in result.stdout
    assert result.stdout.endswith("Deleted free (version 1, 0 B).\n")
    assert (result.returncode, client.list()) == (1, [])
    assert result.stderr == "shmtensor-ctl: there is no entry named 'missing'\n"


def test_wait(daemon, client):
    assert daemon.ctl("wait").stdout == ""
    assert daemon.ctl("wait", "w", "--timeout", "0.1", check=False).returncode == 1
    wait_until(lambda: client.stats().num_connections == 1)
    command = [sys.executable, "-m", "shmtensor_ctl", "--address", daemon.address, "wait", "w"]
    with subprocess.Popen(
        [*command, "--min-version", "2", "--json"], stdout=subprocess.PIPE
    ) as waiter:
        wait_until(lambda: client.stats().num_connections == 2)
        client.put("w", 1)
        client.put("w", 2)
        assert json.loads(waiter.communicate(timeout=PATIENCE)[0])["version"] == 2


def test_shutdown_returns_once_the_folder_is_free_and_reading_starts_no_daemon(daemon):
    daemon.ctl("shutdown")
    assert list(daemon.address.glob("*.sock")) == []
    assert daemon.process.wait(PATIENCE) == 0
    result = subprocess.run(
        [sys.executable, "-m", "shmtensor_ctl", "list"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no daemon is running" in result.stderr
    assert os.listdir(os.environ["XDG_RUNTIME_DIR"]) == []


def test_wrong_usage_exits_with_2(daemon):
    assert daemon.ctl("rm", check=False).returncode == 2
    assert daemon.ctl("frobnicate", check=False).returncode == 2
