"""A CachedDataset gives what its dataset does, whatever has happened to either."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.harness import ROOT, Program
from tests.library.data.edited_job import CODE, LENGTH, SETTINGS, SOURCE, TABLES

JOB = """
import torch
import shmtensor.data
sys.path.insert(0, {root!r})
from tests.library.data.edited_job import serve
serve({folder!r}, client)
"""

indices = st.integers(0, LENGTH - 1)
values = st.integers(0, 2)  # few, so that an edit often brings an earlier state back
edits = st.tuples(st.just("edit"), st.sampled_from(TABLES), st.integers(0, 2 * LENGTH - 1), values)
events = st.one_of(
    edits,
    st.tuples(st.just("set"), st.sampled_from(SETTINGS + CODE), indices),
    st.tuples(st.just("write_file"), indices, values),
    st.tuples(st.just("write_code"), indices),
    st.tuples(st.just("split"), st.sampled_from(["whole", "subset", "joined"]), indices),
    st.tuples(st.sampled_from(["clear", "restart_job", "crash_daemon", "restart_all"])),
)
ways = st.sampled_from(["indices", "batches", "worker"])


class History:
    """Events outside the job are its methods. The job carries out the others."""

    def __init__(self, daemon, folder):
        self.daemon = daemon
        self.folder = folder
        self.job = None
        (folder / "files").mkdir()
        (folder / "mapped").write_bytes(bytes(80 * 600 * 8))
        for index in range(LENGTH):
            self.write_file(index, 0)
        self.write_code(None)

    def happen(self, name, *arguments):
        if hasattr(self, name):
            return getattr(self, name)(*arguments)
        self.job.process.stdin.write(json.dumps([name, *arguments]))
        self.job.resume()
        return json.loads(self.job.hear())

    def write_file(self, index, value):
        (self.folder / f"files/{index}").write_text(str(value))

    def write_code(self, marked):
        (self.folder / "mixed.py").write_text(SOURCE.format(marked=marked))
        self.restart_job()

    def restart_job(self):
        if self.job:
            self.job.close()
        code = JOB.format(root=str(ROOT), folder=str(self.folder))
        self.job = Program(code, {"SHMTENSOR_ADDRESS": self.daemon.address})
        self.happen("split", "whole", 0)  # its answer shows that it has started

    def crash_daemon(self):
        self.daemon.crash()

    def restart_all(self):
        self.daemon.stop()
        self.daemon.start()
        self.restart_job()


def check(daemon, tmp_path, steps):
    history = History(daemon, Path(tempfile.mkdtemp(dir=tmp_path)))
    try:
        assert history.happen("epoch", "batches") == []
        for happenings, way in steps:
            for event in happenings:
                history.happen(*event)
            assert history.happen("epoch", way) == [], happenings
        before = history.happen("hits")
        for _ in range(2):
            assert history.happen("epoch", "indices") == []
        assert history.happen("hits") > before
    finally:
        history.job.close()


@pytest.mark.slow
@given(st.lists(st.tuples(st.lists(events, min_size=1, max_size=2), ways), min_size=4, max_size=8))
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_history(daemon, tmp_path, steps):
    check(daemon, tmp_path, steps)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["indices", "worker"])
def test_each_kind_of_edit_in_turn(daemon, tmp_path, way):
    each = [("edit", table, 61, 1) for table in TABLES]
    each += [("set", kind, number) for number, kind in enumerate(SETTINGS + CODE)]
    each += [("write_file", 18, 1), ("write_code", 18), ("write_code", 19)]
    check(daemon, tmp_path, [([event], way) for event in each])
