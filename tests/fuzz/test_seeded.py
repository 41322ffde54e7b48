"""The same few thousand inputs each time. `python -m tests.fuzz --seconds 300` tries more."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT, slow_except

INPUTS = {
    "wire": 150,
    "manifests": 400,
    "node_types": 300,
    "records": 600,
    "shared_lists": 2000,
    "caches": 300,
    "checkpoints": 400,
    "stored_files": 300,
    "streams": 200,
    "stamps": 100,
    "merges": 500,
    "needs": 1000,
    "proofs": 300,
    "samples": 100,
    "settings": 300,
    "queues": 200,
    "permits": 50,
}


@pytest.mark.parametrize("target", slow_except(["wire", "records"], INPUTS))
def test_bad_input_is_refused_and_costs_nothing_else(target):
    inputs = INPUTS[target]
    command = [sys.executable, "-m", "tests.fuzz", target, "--inputs", str(inputs)]
    env = os.environ | {"PYTHONHASHSEED": "0"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"{inputs} inputs" in result.stdout
    assert " 0 accepted" not in result.stdout, "no input gets past the first check"
