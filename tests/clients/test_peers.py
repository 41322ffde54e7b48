"""The comparison with other tools, at a tiny scale and with those that `dev` installs."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.harness import ROOT

CONTESTANTS = ["shmtensor", "safetensors", "torch-fd", "torch-fs"]


@pytest.mark.slow
def test_the_comparison_fills_every_cell_and_leaves_nothing_behind(tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    temporary = tmp_path_factory.mktemp("t")
    command = [sys.executable, "-m", "benchmarks.peers", "--scale", "tiny", "--output", output]
    command += ["--rows", "workers", "entries", "--only", *CONTESTANTS]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TMPDIR": str(temporary)}, check=True)

    rows = json.loads((output / "peers.json").read_text())
    assert {(row["group"], row["tenfold"]) for row in rows} == {
        (group, tenfold) for group in ("workers", "entries") for tenfold in (False, True)
    }
    for row in rows:
        assert list(row["cells"]) == CONTESTANTS
        assert not any(isinstance(cell, str) for cell in row["cells"].values()), row
        if row["measure"] == "memory added" and row["tenfold"]:  # one copy of 10 MiB
            assert all(8 << 20 < cell < 16 << 20 for cell in row["cells"].values()), row
    assert "| 20 entries of 128 KiB | get + first read |" in (output / "peers.md").read_text()
    labels = {element.text for element in ElementTree.parse(output / "peers.svg").iter()}
    assert {"2 entries of 128 KiB", "get + first read", "memory added, 1 worker"} <= labels
    assert not list(temporary.iterdir())
