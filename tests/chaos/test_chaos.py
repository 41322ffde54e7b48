"""A short chaos run. For a long one: python -m tests.chaos --operations 10000 --kills 500"""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.timeout(900)  # the run finds hangs itself, and a loaded machine only slows it
@pytest.mark.slow
def test_no_wrong_byte_lost_update_hang_or_leak_under_kills_stops_forks_and_crashes():
    flags = ["--seed", "1", "--operations", "1000", "--kills", "34"]
    run = subprocess.Popen([sys.executable, "-m", "tests.chaos", *flags], cwd=ROOT, process_group=0)
    try:
        # Unreaped, so that its group is still ours.
        os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOWAIT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)
        status = run.wait()
    assert status == 0
