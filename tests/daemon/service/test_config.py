"""Settings from flags, the environment and a file."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from shmtensor import Client
from shmtensor._os import headroom
from shmtensor.errors import ShmTensorError
from shmtensord.service.config import Config, Preload, load
from shmtensord.service.settings import PRELOAD_KEYS, SETTINGS
from tests.harness import MIB, ROOT

EXAMPLE = ROOT / "daemon/shmtensord.toml"
TABLE = "[[preload]]\nname = 'm'\nsource = 'org/model'\n"


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch):
    for key in (*SETTINGS, "config"):
        monkeypatch.delenv(f"SHMTENSOR_{key.upper()}", raising=False)


@pytest.fixture
def load_file(tmp_path):
    def load_file(text, *flags, encoding="utf-8"):
        (tmp_path / "d.toml").write_bytes(text.encode(encoding))
        return load(["--config", str(tmp_path / "d.toml"), *flags])

    return load_file


def test_flags_beat_variables_which_beat_the_file(load_file, monkeypatch):
    monkeypatch.setenv("SHMTENSOR_MAX_LEASES", "2")
    monkeypatch.setenv("SHMTENSOR_MAX_ENTRIES", "2")
    monkeypatch.setenv("SHMTENSOR_MAX_CONNECTIONS", "")
    config = load_file("max_connections = 1\nmax_leases = 1\nmax_entries = 1", "--max-entries", "3")
    assert (config.max_connections, config.max_leases, config.max_entries) == (1, 2, 3)


def test_a_file_is_read_only_when_named(tmp_path, monkeypatch):
    (tmp_path / "shmtensord.toml").write_text("max_leases = 1")
    monkeypatch.chdir(tmp_path)
    assert load([]) == Config()
    monkeypatch.setenv("SHMTENSOR_CONFIG", "shmtensord.toml")
    assert load([]).max_leases == 1
    with pytest.raises(ShmTensorError, match=r"absent\.toml: cannot read it: No such file"):
        load(["--config", "absent.toml"])


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("max_bytes", "8GiB", 8 << 30),
        ("max_bytes", "8G", 8 << 30),
        ("max_bytes", "1.5 GB", 1_500_000_000),
        ("max_bytes", 4096, 4096),
        ("exit_when_idle", 0.5, 0.5),
        ("exit_when_idle", "10m", 600),
        ("grace", "0.25s", 0.25),
        ("users", "everyone", "everyone"),
        ("users", "root", 0),
        ("admin_group", 4321, 4321),
        ("metrics", 9464, ("127.0.0.1", 9464)),
        ("metrics", "localhost:9464", ("localhost", 9464)),
        ("metrics", "[::1]:9464", ("::1", 9464)),
        ("metrics", "off", None),
        ("log_level", "debug", "DEBUG"),
        ("shm_dir", "~/shm", Path.home() / "shm"),
    ],
)
def test_a_value_means_the_same_wherever_it_is_given(key, written, meant, load_file, monkeypatch):
    assert getattr(load_file(f"{key} = {written!r}"), key) == meant
    assert getattr(load(["--" + key.replace("_", "-"), str(written)]), key) == meant
    monkeypatch.setenv(f"SHMTENSOR_{key.upper()}", str(written))
    assert getattr(load([]), key) == meant


def test_a_percentage_is_of_the_tightest_limit(monkeypatch):
    limits = [headroom.Limit("the machine", 800 * MIB, 0), headroom.Limit("a cgroup", 100 * MIB, 0)]
    monkeypatch.setattr(headroom, "limits", lambda: limits)
    assert load(["--max-bytes", "50%"]).max_bytes == 50 * MIB
    assert load([]).max_bytes == 80 * MIB


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("max-bytes = 1", "unknown key 'max-bytes'; did you mean 'max_bytes'?"),
        ("[daemon]", "unknown key 'daemon'; choose from address,"),
        ("detach = true", "unknown key 'detach'"),
        ("max_bytes = 8GiB", "line 1"),
        ("max_bytes = 'lots'", "max_bytes: 'lots' is not a size"),
        ("max_bytes = '150%'", "max_bytes: '150%' is more than all"),
        ("max_leases = 0", "max_leases: 0 is not a whole number above 0"),
        ("max_entries = true", "max_entries: True is not"),
        ("exit_when_idle = nan", "exit_when_idle: 'nan' is not a duration"),
        ("grace = inf", "grace: a grace must end"),
        ("strategy = 'fd'", "strategy: 'fd' is not file_descriptor or file_system"),
        ("address = 'ipc://x'", "address: expected a folder"),
        ("shm_dir = 3", "shm_dir: expected some text"),
        ("users = 'no-such-group'", "users: there is no group 'no-such-group'"),
        ("admin_group = -1", "admin_group: there is no group -1"),
        ("metrics = 70000", "metrics: a port is from 1 to 65535"),
        ("log_level = 'loud'", "log_level: 'loud' is not debug,"),
        ("[preload]", "preload: write each checkpoint as a [[preload]] table"),
        ("[[preload]]\nname = 'm'", "[[preload]] number 1: source: this key is missing"),
        (TABLE + "dtyp = 'x'", "number 1: unknown key 'dtyp'; did you mean 'dtype'?"),
        (TABLE + "evictable = 'no'", "evictable: 'no' is not true or false"),
        (TABLE + "max_bytes = 1", "max_bytes: move this key above the first [[preload]]"),
        (TABLE + TABLE, "number 2: name: an earlier table is also named 'm'"),
    ],
)
def test_a_fault_in_the_file_is_named(text, complaint, load_file, tmp_path):
    with pytest.raises(ShmTensorError, match=re.escape(complaint)) as caught:
        load_file(text)
    assert str(caught.value).startswith(f"{tmp_path / 'd.toml'}: ")


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        ([], 1, "shmtensord: SHMTENSOR_MAX_BYTES: 'lots' is not a size"),
        (["--max-leases", "many"], 2, "--max-leases: 'many' is not a whole number"),
    ],
)
def test_the_command_names_a_bad_variable_or_flag(flags, status, complaint):
    command, env = [sys.executable, "-m", "shmtensord", *flags], {"SHMTENSOR_MAX_BYTES": "lots"}
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == status
    assert complaint in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works(encoding, load_file):
    assert load_file("max_bytes = '1M'\r\n# café\r\n", encoding=encoding).max_bytes == MIB


def test_paths_in_a_file_start_at_its_folder(load_file, tmp_path):
    (tmp_path / "m.pt").touch()
    config = load_file(f"address = 'run'\n{TABLE}[[preload]]\nname = 'n'\nsource = 'm.pt'")
    assert config.address == tmp_path / "run"
    assert config.preload == (Preload("m", "org/model", {}), Preload("n", f"{tmp_path}/m.pt", {}))


def test_the_annotated_file_sets_nothing_and_shows_every_key(load_file):
    assert load(["--config", str(EXAMPLE)]) == Config()
    text = re.sub(r"(?m)^#(?=\S)", "", EXAMPLE.read_text())
    shown = tomllib.loads(text)
    assert set(shown) == {field.name for field in dataclasses.fields(Config)} - {
        "detach",
        "unless_running",
    }
    assert set(shown["preload"][0]) == set(PRELOAD_KEYS)
    examples = {
        "data_dir": None,
        "address": Config().address,
        "users": None,
        "admin_group": None,
        "preload": (),
    }
    assert dataclasses.replace(load_file(text), **examples) == Config()


def test_preload_takes_the_options_of_put_checkpoint():
    arguments = inspect.signature(Client.put_checkpoint).parameters
    assert set(PRELOAD_KEYS) == arguments.keys() - {"self", "progress", "if_version"}


def test_the_docs_name_every_key():
    page = (ROOT / "docs/cli.md").read_text()
    assert [key for key in (*SETTINGS, *PRELOAD_KEYS) if f"`{key}`" not in page] == []
