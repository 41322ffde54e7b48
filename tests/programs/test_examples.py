"""The examples and the manual's code, run as a user runs them."""

import re
import subprocess
import sys

import pytest

from shmtensor.sizes import MIB, parse_size
from tests.harness import ROOT

EXAMPLES = ROOT / "clients/examples"
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


@pytest.mark.timeout(900)  # the first run downloads the model
def test_inference_workers_share_one_copy_of_a_real_model():
    command = [sys.executable, EXAMPLES / "inference_workers.py", "--workers", "2"]
    output = subprocess.check_output(command, text=True)
    assert "The outputs equal those of the private loads." in output
    assert re.search(r"distilgpt2\S* +1 +156.2 MiB +\d+ +2 ", output)
    assert parse_size(re.search(r"saved +(.*)", output)[1]) > 80 * MIB


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(daemon, run, tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    code = f"os.chdir({str(tmp_path)!r})\n" + "\n".join(blocks) + "\nsay('done')"
    assert "done" in run(daemon, code).finish().splitlines()
