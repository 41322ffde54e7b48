"""`shmtensor-ctl`, run as a user runs it."""

import dataclasses
import json
import os
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import typer.main
from typer.testing import CliRunner

from shmtensor import Client, Entry, __version__
from shmtensor._wire.limits import HostStrategy
from shmtensor_ctl import arguments, cli, idle_entries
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
    stats = rows(daemon.ctl("stats"))
    assert ["memory", "1.5", "MiB", "of"] in [row[:4] for row in stats]
    assert ["daemon", "version", __version__] in stats


def test_every_reading_command_gives_json(daemon, holder):
    def read(*words):
        return json.loads(daemon.ctl(*words, "--json").stdout)

    (entry,) = read("list")
    assert list(entry) == [field.name for field in dataclasses.fields(Entry)]
    assert entry == read("wait", "llm/base")
    assert read("info", "llm/base") == entry | {"kept": [], "followers": []}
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
    client.put("free", np.ones(1))
    result = daemon.ctl("rm", "missing", "llm/base", "free", check=False)
    assert f"1.5 MiB of version 1 is still held by:\n  pid {holder.pid}: python" in result.stdout
    assert result.stdout.endswith("Deleted free (version 1, 8 B).\n")
    assert (result.returncode, client.list()) == (1, [])
    assert result.stderr == "shmtensor-ctl: there is no entry named 'missing'\n"


def test_rm_glob_deletes_the_matches_of_one_owner(daemon, client, holder):
    for name in ("tmp/a", "tmp/b/[c]", "kept"):
        client.put(name, None)
    for name in ("tmp/a", "tmp/theirs"):
        client.put(name, None, owner=61001)
    output = daemon.ctl("rm", "--glob", "tmp/*", "tmp/?", "llm/*").stdout
    assert output.count("Deleted") == 3
    assert f"still held by:\n  pid {holder.pid}" in output
    assert [entry.name for entry in client.list()] == ["kept", "tmp/a", "tmp/theirs"]
    daemon.ctl("rm", "--glob", "*", "--owner", "61001")
    assert [entry.name for entry in client.list()] == ["kept"]


def test_rm_glob_fails_for_a_pattern_that_matches_nothing(daemon, client):
    client.put("mine", None)
    client.put("tmp/theirs", None, owner=61001)
    result = daemon.ctl("rm", "--glob", "tmp/*", "m*", check=False)
    assert result.returncode == 1
    assert result.stderr == "shmtensor-ctl: no entry of yours matches 'tmp/*'\n"
    assert [entry.name for entry in client.list()] == ["tmp/theirs"]


def test_rm_glob_accepts_that_a_match_has_vanished(daemon, client, monkeypatch):
    client.put("tmp/a", None)
    delete = Client.delete

    def delete_too_late(self, name, **options):
        delete(client, name)
        return delete(self, name, **options)

    monkeypatch.setattr(Client, "delete", delete_too_late)
    result = CliRunner().invoke(cli.app, ["--address", str(daemon.address), "rm", "--glob", "t*"])
    assert (result.exit_code, result.output, client.list()) == (0, "", [])


def test_rm_takes_a_name_literally_without_glob(daemon, client):
    client.put("tmp/*", None)
    client.put("tmp/a", None)
    daemon.ctl("rm", "tmp/*")
    result = daemon.ctl("rm", "tmp/*", check=False)
    assert result.returncode == 1
    assert "no entry named 'tmp/*'" in result.stderr
    assert "add --glob" in result.stderr
    assert [entry.name for entry in client.list()] == ["tmp/a"]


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


@pytest.mark.parametrize("command", ["", *typer.main.get_command(cli.app).commands])
def test_help_shows_no_value_beside_a_flag(command):
    result = CliRunner().invoke(cli.app, [*command.split(), "--help"])
    assert result.exit_code == 0
    assert "--help Show this message" in " ".join(result.output.split())
    assert "bool" not in result.output.lower()


@pytest.mark.parametrize("strategy", get_args(HostStrategy))
def test_load_takes_every_strategy(daemon, client, tmp_path, strategy):
    np.save(tmp_path / "w.npy", np.ones(3))
    daemon.ctl("load", "w", tmp_path / "w.npy", "--strategy", strategy)
    assert client.info("w").strategy == strategy


def test_wrong_usage_exits_with_2(daemon):
    assert daemon.ctl("rm", check=False).returncode == 2
    assert daemon.ctl("frobnicate", check=False).returncode == 2
    assert daemon.ctl("prune", "--idle", "12", check=False).returncode == 2


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("10m", 600), (" 1.5 h", 5400), ("7D", 604800)]
)
def test_prune_takes_a_duration(text, seconds):
    assert arguments.parse_age(text) == seconds


@pytest.mark.parametrize("text", ["12", "1M", "inf", "-1s", "2w", ""])
def test_prune_refuses_a_duration_that_may_mean_another(text):
    with pytest.raises(typer.BadParameter, match="write it like 90s"):
        arguments.parse_age(text)


def test_prune_spares_what_is_held_recent_or_another_users(daemon, client, holder):
    client.put("idle", None)
    client.put("theirs", None, owner=61001)
    assert daemon.ctl("prune", "--idle", "12h").stdout == "Nothing to prune.\n"
    assert daemon.ctl("prune", "--idle", "0s", "--dry-run").stdout.startswith("Would delete idle (")
    (gone,) = json.loads(daemon.ctl("prune", "--idle", "0s", "--json").stdout)
    assert gone["name"] == "idle"
    assert "Deleted theirs of 61001" in daemon.ctl("prune", "--idle", "0s", "--all-users").stdout
    assert [entry.name for entry in client.list()] == ["llm/base"]


def test_prune_spares_an_entry_leased_since_it_looked(client):
    client.put("a", None)
    client.put("b", np.ones(1))
    wait_until(lambda: client.stats().num_leases == 0)
    gone = idle_entries.prune(client, "*", 0.0, owner=None, all_users=False, dry_run=False)
    assert next(gone).name == "a"
    with client.lease("b", framework="numpy"):
        assert list(gone) == []


def test_another_users_entry(daemon, client):
    client.put("w", None)
    client.put("w", None, owner=61001, readers="everyone")
    header, *listed = rows(daemon.ctl("list"))
    assert header[:2] == ["NAME", "OWNER"]
    assert ["w", "61001"] in [row[:2] for row in listed]
    assert ["readers", "everyone"] in rows(daemon.ctl("info", "w", "--owner", "61001"))
    assert "61001" in daemon.ctl("wait", "w", "--owner", "61001").stdout
    daemon.ctl("rm", "w", "--owner", "61001")
    assert [entry.readers for entry in client.list()] == [None]


def test_restart_keeps_the_entries(daemon, client):
    client.put("w", np.arange(3))
    output = daemon.ctl("restart").stdout
    assert f"with pid {client.stats().pid}." in output
    assert client.stats().pid != daemon.pid
    assert client.get("w", framework="numpy").tolist() == [0, 1, 2]


def test_a_bare_wait_waits_for_the_preload(start_daemon, tmp_path):
    np.save(tmp_path / "w.npy", np.ones(3))
    (tmp_path / "config.toml").write_text('[[preload]]\nname = "w"\nsource = "w.npy"')
    os.mkfifo(gate := tmp_path / "gate")
    hold_up = (
        f"import sys\nif 'shmtensord.service.preload' in sys.orig_argv: open({str(gate)!r}).read()"
    )
    (tmp_path / "sitecustomize.py").write_text(hold_up)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    daemon = start_daemon(
        "--config", tmp_path / "config.toml", prefix=["env", f"PYTHONPATH={path}"]
    )
    assert "not ready" in daemon.ctl("wait", "--timeout", "0.1", check=False).stderr
    gate.write_text("")
    assert json.loads(daemon.ctl("wait", "--json").stdout)["num_entries"] == 1


def test_version_and_completion(daemon, client):
    assert daemon.ctl("--version").stdout == f"shmtensor-ctl {__version__}\n"
    for name in ("llm/base", "llm/$(date)", "other"):
        client.put(name, None)

    def complete(line):
        words = f"shmtensor-ctl --address {daemon.address} {line}"
        shell = {"COMP_WORDS": words, "COMP_CWORD": str(len(words.split()) - 1)}
        env = os.environ | shell | {"_SHMTENSOR_CTL_COMPLETE": "complete_bash"}
        command = [sys.executable, "-m", "shmtensor_ctl"]
        return subprocess.check_output(command, env=env, text=True).split()

    assert (complete("doc"), complete("rm ll")) == (["doctor"], ["llm/base"])


@pytest.mark.slow
def test_a_timeout_may_be_endless(daemon, tmp_path):
    np.save(tmp_path / "w.npy", np.ones(2))
    daemon.ctl("--timeout", "inf", "load", "w", tmp_path / "w.npy")
    assert "has stopped" in daemon.ctl("--timeout", "inf", "shutdown").stdout


@pytest.mark.slow
def test_a_page_whose_name_is_too_long_is_one_line_of_error(daemon, tmp_path):
    np.save(tmp_path / "w.npy", np.ones(2))
    result = daemon.ctl("inspect", tmp_path / "w.npy", "--html", "a" * 300, check=False)
    assert "name another file" in result.stderr
    assert "Traceback" not in result.stderr
