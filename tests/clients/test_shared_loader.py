"""The example in which one DataLoader feeds three training jobs, run as a user runs it."""

import os
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.slow
def test_three_jobs_learn_from_every_batch_of_one_loader(daemon):
    command = [sys.executable, ROOT / "clients/examples/shared_loader.py", "--epochs", "8"]
    environment = os.environ | {"SHMTENSOR_ADDRESS": str(daemon.address)}
    output = subprocess.check_output(command, env=environment, text=True)
    jobs = sorted(re.findall(r"rate (\S+): (\d+) batches, accuracy (\S+)", output))
    assert [job[:2] for job in jobs] == [("0.01", "256"), ("0.03", "256"), ("0.1", "256")]
    assert all(float(accuracy) > 0.7 for _, _, accuracy in jobs)  # a guess would get 0.25
    daemon.wait_until_empty()
