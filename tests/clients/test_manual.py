"""The manual's snippets run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.harness import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "systemd/README.md"]
SLOW_PAGES = {"checkpoints.md", "data.md", "guide.md", "models.md", "updates.md"}
# What torchrun gives a job of one rank.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def snippets(page, language):
    return "\n".join(re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL))


def commands(page):
    """Those that end by themselves. The tests of `run` start its servers."""
    return re.findall(r"(?m)^(?:\$ )?(shmtensor-ctl (?!run ).*)", snippets(page, "sh|console"))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name in SLOW_PAGES else ())
        for page in PAGES
        if snippets(page, "python") or commands(page)
    ],
)
def test_the_snippets_run(daemon, client, run, tmp_path, page):
    if page.name == "guide.md" and sys.version_info >= (3, 14):
        pytest.skip("Paddle has no wheel for it")
    client.put("tmp/a", np.ones(1))  # for the commands that delete by pattern
    start = f"os.chdir({str(tmp_path)!r}); os.environ |= {ONE_RANK}"
    code = f"{start}\n{snippets(page, 'python')}\nsay('done')"
    assert "done" in run(daemon, code).finish().splitlines()

    script = "\n".join(commands(page)).replace("--timeout 60", "--timeout 0.1")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"SHMTENSOR_ADDRESS": str(daemon.address), "PATH": path}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, check=True)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page, (page.parent / file) if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text())
    ]
    assert len(links) > 100
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
