"""`shmtensor-ctl inspect`, `load` and `export`, as a user runs them."""

import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import safetensors.torch
import torch

from shmtensor._checkpoints import sources
from shmtensor._checkpoints.contents import ReadRequest
from shmtensor_ctl.inspection import report
from tests.harness import MIB, torchscript
from tests.library.checkpoints.samples import (
    Calls,
    Tied,
    assert_same,
    cast,
    rezip,
    save_script,
    weights,
)

HOSTILE = "<script>document.title='hacked'</script>\"><img src=x>\x1b[2J[bold]"


def described(source):
    return report.of(sources.read(source, ReadRequest()))


def facts(found):
    return {at.name: (at.dtype, at.shape, at.strides) for at in found.tensors}


def facts_of(state):
    return {
        key: (str(at.dtype).removeprefix("torch."), tuple(at.shape), at.stride())
        for key, at in state.items()
    }


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_load_and_export(daemon, client, tmp_path):
    torch.save({"state": {f"module.{k}": v for k, v in weights().items()}}, tmp_path / "in.pt")
    flags = ["--dtype=bf16", "--subtree=state", "--strip-prefix=module.", "--metadata=a=b=c"]
    assert "Loaded m (version " in daemon.ctl("load", "m", tmp_path / "in.pt", *flags).stdout
    assert client.info("m").metadata == {"a": "b=c"}
    daemon.ctl("export", "m", tmp_path / "out", "--max-shard-size=0.1KB")
    loaded = daemon.ctl("load", "again", tmp_path / "out", "--json")
    assert json.loads(loaded.stdout)["num_tensors"] == 5
    assert_same(client.get("again"), cast(weights(), torch.bfloat16))


@pytest.mark.parametrize("command", [["load", "m"], ["inspect"]])
def test_a_failure_is_one_line(daemon, tmp_path, command):
    (tmp_path / "bad").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, cause in ((tmp_path / "bad", "Git LFS"), (tmp_path / "absent", "file or folder")):
        result = daemon.ctl(*command, path, check=False)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr


def test_the_cli_starts_without_numpy_or_torch():
    code = "import sys, shmtensor_ctl.cli; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_live_entry(daemon, client):
    embed, other = torch.ones(256, 4), torch.ones(8, 2, dtype=torch.int8)
    state = {"a.embed": embed, "a.head": embed, "a.row": embed[1], "t": other.T, "step": 7}
    entry = client.put("m", state)
    found = json.loads(daemon.ctl("inspect", "m", "--json").stdout)
    assert found["nbytes"] == entry.nbytes == 4096 + 16
    assert found["memory"] == [
        {"dtype": "float32", "device": "cpu", "nbytes": 4096, "num_storages": 1},
        {"dtype": "int8", "device": "cpu", "nbytes": 16, "num_storages": 1},
    ]
    lines = rows(daemon.ctl("inspect", "m"))
    assert ["a", "4.0", "KiB", "█" * 10] in lines
    assert "a.head 4.0 KiB float32 [256, 4] [4, 1] tied to a.embed" in map(" ".join, lines)
    assert "t 16 B int8 [2, 8] [1, 2]" in map(" ".join, lines)
    assert ["step", "=", "7"] in lines
    assert not any("a.head" in line for line in rows(daemon.ctl("inspect", "m", "--depth=1")))


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files(tmp_path, zipped):
    state = Tied().state_dict() | {"t": torch.ones(3, 2).T, "meta": torch.ones(9, device="meta")}
    torch.save(state, tmp_path / "a", _use_new_zipfile_serialization=zipped)
    found = described(tmp_path / "a")
    assert facts(found) == facts_of(state)
    storages = {at.data_ptr(): at.nbytes for at in state.values() if not at.is_meta}
    assert found.nbytes == found.tree.nbytes == sum(storages.values())


def test_a_pickled_model_shows_its_tree_and_its_devices(tmp_path):
    torch.save(model := Tied(), tmp_path / "a")
    rezip(tmp_path / "a", lambda _, data: data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"))
    found = described(tmp_path / "a")
    assert facts(found) == facts_of(model.state_dict())
    assert {row.device for row in found.memory} == {"cuda:1"}


def test_objects_that_all_refer_to_each_other(tmp_path):
    modules = [torch.nn.Linear(1, 1) for _ in range(15)]
    for module in modules:
        module.others = torch.nn.ModuleList(modules)
    torch.save(modules, tmp_path / "a")
    assert described(tmp_path / "a").num_tensors == 30


def test_no_data_is_read(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    state = {"w": torch.zeros(MIB)}
    safetensors.torch.save_file(state, tmp_path / "a")
    torch.save(state, tmp_path / "b")
    torch.save(state, tmp_path / "c", _use_new_zipfile_serialization=False)
    np.savez(tmp_path / "d", w=state["w"].numpy())
    np.save(tmp_path / "e", state["w"].numpy())
    for path in tmp_path.iterdir():
        before = bytes_read()
        assert described(path).nbytes == 4 * MIB
        assert bytes_read() - before < MIB / 2


def test_no_code_runs_and_no_daemon_or_torch_is_needed(tmp_path):
    torch.save({"w": torch.ones(2), "x": Calls(os.mkdir, str(tmp_path / "ran"))}, tmp_path / "a")
    command = [sys.executable, "-X", "importtime", "-m", "shmtensor_ctl", "inspect", tmp_path / "a"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "posix.mkdir" in result.stdout
    assert " torch\n" not in result.stderr
    assert not (tmp_path / "ran").exists()


def test_torchscript_shows_its_archive_constants_code_and_extra_files(daemon, tmp_path):
    def trace():
        return torchscript().trace(Tied().eval(), torch.arange(3))

    module = save_script(tmp_path / "a", trace, _extra_files={"notes.txt": "hello"})
    found = described(tmp_path / "a")
    assert facts(found) == facts_of(module.state_dict()) | {"CONSTANTS.c0": ("float32", (4,), (1,))}
    assert found.extra_files == {"notes.txt": "hello"}
    daemon.ctl("inspect", tmp_path / "a", "--html", tmp_path / "page")
    for text in (daemon.ctl("inspect", tmp_path / "a").stdout, (tmp_path / "page").read_text()):
        for part in ("a/constants.pkl", "Constants", "def forward", "hello", "BatchNorm1d"):
            assert part in text


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def hostile_page(daemon, client, tmp_path):
    client.put("<b>", {HOSTILE: torch.ones(9), "text": HOSTILE}, metadata={HOSTILE: HOSTILE})
    daemon.ctl("inspect", "<b>", "--html", tmp_path / "page.html")
    return tmp_path / "page.html"


def assert_only_text(markup):
    page = Page(markup)
    assert not page.tags & {"script", "img", "b", "link", "src", "href"}
    assert page.text.count("<script>") == 5


def test_names_and_metadata_stay_text(daemon, hostile_page):
    assert_only_text(hostile_page.read_text())
    text = daemon.ctl("inspect", "<b>").stdout
    assert "\x1b" not in text
    assert text.count(r"<img src=x>\x1b[2J[bold]") == 4


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_agrees(hostile_page, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run([*command, hostile_page.as_uri()], capture_output=True, text=True)
    assert_only_text(shown.stdout)
    assert "<title>&lt;b&gt;</title>" in shown.stdout
