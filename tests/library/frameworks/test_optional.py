"""Paddle and JAX, each in one process of its own: their threads would upset tests that fork."""

import subprocess
import sys

import pytest

from tests.harness import ROOT

NO_PADDLE = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Paddle has no wheel for it")


@pytest.mark.parametrize("framework", [pytest.param("paddle", marks=NO_PADDLE), "jax"])
@pytest.mark.slow
def test_the_real_framework(framework):
    cases = f"tests/library/frameworks/optional/{framework}_cases.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_missing_framework_names_its_extra(daemon, run):
    code = """
        for framework in ("paddle", "jax"):
            sys.modules[framework] = None
            try:
                client.get("w", framework=framework)
            except shmtensor.InvalidRequestError as error:
                say(error)
    """
    paddle, jax = run(daemon, code).finish().splitlines()
    assert "pip install 'shmtensor[paddle]'" in paddle
    assert "pip install 'shmtensor[jax]'" in jax
