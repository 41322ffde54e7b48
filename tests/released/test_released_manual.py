"""Programs that follow the last release's manual run on today's code."""

import pytest

from tests.clients import test_manual as manual
from tests.released.conftest import SECOND, extract

QUICK = ["docs/queue.md"]
SLOW = [
    "README.md",
    "docs/checkpoints.md",
    "docs/cli.md",
    "docs/data.md",
    "docs/distributed.md",
    "docs/guide.md",
    "docs/models.md",
    "docs/servers.md",
    "docs/updates.md",
]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    extract(SECOND, folder, ["*.md"])
    return folder


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_its_snippets_run(daemon, client, run, tmp_path, pages, name):
    manual.test_the_snippets_run(daemon, client, run, tmp_path, pages / name)


def test_no_page_with_a_snippet_is_left_out(pages):
    with_snippets = [
        str(page.relative_to(pages))
        for page in pages.rglob("*.md")
        if manual.snippets(page, "python") or manual.commands(page)
    ]
    assert sorted(with_snippets) == sorted(QUICK + SLOW)
