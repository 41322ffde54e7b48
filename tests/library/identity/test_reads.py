"""`Reads` notices each way in which code can depend on a file, and ignores what it only writes."""

import glob
import multiprocessing
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch

from shmtensor._identity import Reads, are_unchanged, random_state


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("cat\n")


def stamps_of(work):
    with Reads() as reads:
        work()
    return reads.stamps


def read():
    return Path("a.txt").read_text()


def wait_for(worker):
    worker.start()
    worker.join()


def read_elsewhere():
    os.mkdir("inner")
    os.chdir("inner")
    Path("../a.txt").read_text()
    os.chdir("..")


READERS = {
    "open": read,
    "size": lambda: os.path.getsize("a.txt"),
    "nested": lambda: stamps_of(read),
    "thread": lambda: wait_for(threading.Thread(target=read)),
    "nested in a thread": lambda: wait_for(threading.Thread(target=stamps_of, args=[read])),
    "fork": lambda: wait_for(multiprocessing.get_context("fork").Process(target=read)),
    "program": lambda: subprocess.check_output(["cat", "a.txt"]),
    "shell": lambda: os.system("cat *.txt >/dev/null"),
    "torch": lambda: torch.from_file("a.txt", size=3, dtype=torch.uint8),
    "arrow": lambda: pyarrow.csv.read_csv("a.txt"),
    "chdir": read_elsewhere,
}


@pytest.mark.parametrize("name", READERS)
def test_a_rewrite_with_the_same_size_and_time_is_noticed(name):
    stamps = stamps_of(READERS[name])
    assert are_unchanged(stamps)
    status = os.stat("a.txt")
    Path("a.txt").write_text("dog\n")
    os.utime("a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not are_unchanged(stamps)


def try_to_open():
    with suppress(FileNotFoundError):
        Path("b.txt").read_text()


@pytest.mark.parametrize(
    "look",
    [
        try_to_open,
        lambda: os.path.exists("b.txt"),
        lambda: Path("b.txt").is_file(),
        os.listdir,
        lambda: glob.glob("*.txt"),
        lambda: list(Path().rglob("*.txt")),
    ],
)
def test_a_file_that_appears_is_noticed(look):
    stamps = stamps_of(look)
    assert are_unchanged(stamps)
    Path("b.txt").touch()
    assert not are_unchanged(stamps)


def test_a_glob_ignores_names_that_do_not_match():
    stamps = stamps_of(lambda: glob.glob("*.txt"))
    Path("train.log").touch()
    assert are_unchanged(stamps)


@pytest.mark.parametrize("resolve", [str, os.path.abspath, os.path.realpath])
def test_another_target_or_working_directory_is_noticed(resolve):
    os.mkdir("other")
    Path("other/link").write_text("dog")
    os.symlink("a.txt", "link")
    stamps = stamps_of(lambda: Path(resolve("link")).read_text())
    os.chdir("other")
    assert not are_unchanged(stamps)
    os.chdir("..")
    assert are_unchanged(stamps)
    os.remove("link")
    os.symlink("other/link", "link")
    assert not are_unchanged(stamps)


def test_safetensors_is_seen_even_if_it_is_imported_inside():
    from safetensors.numpy import save_file

    save_file({"a": np.ones(1)}, "weights")
    job = """
import sys
from shmtensor._identity import Reads
with Reads() as reads:
    from safetensors import safe_open
    safe_open("weights", "numpy")
assert safe_open("weights", "numpy").keys() == ["a"]
sys.stdout.buffer.write(reads.stamps)
"""
    stamps = subprocess.check_output([sys.executable, "-c", job])
    assert are_unchanged(stamps)
    save_file({"a": np.zeros(1)}, "weights")
    assert not are_unchanged(stamps)


def test_a_hugging_face_cache_stays_unchanged_when_it_is_used_again():
    import datasets

    def load():
        datasets.Dataset.from_text("a.txt", cache_dir="cache")

    load()
    stamps = stamps_of(load)
    load()
    assert are_unchanged(stamps)
    Path("a.txt").write_text("dog\n")
    assert not are_unchanged(stamps)


def test_loading_an_extension_does_not_import_its_package_again():
    # OpenCV takes itself out of sys.modules, and then loads an extension of the same name.
    assert stamps_of(lambda: sys.audit("import", "cv2", "cv2.so", None, None, None)) == b""
    assert "cv2" not in sys.modules


def test_a_database_is_seen():
    def execute(statement):
        with closing(sqlite3.connect("rows.db", isolation_level=None)) as database:
            database.execute(statement)

    execute("create table a (b)")
    stamps = stamps_of(lambda: execute("select * from a"))
    assert are_unchanged(stamps)
    execute("insert into a values (1)")
    assert not are_unchanged(stamps)


def test_a_variable_with_a_computed_name_is_seen(monkeypatch):
    stamps = stamps_of(lambda: os.getenv("shard".upper()))
    monkeypatch.setenv("OTHER", "1")
    assert are_unchanged(stamps)
    monkeypatch.setenv("SHARD", "1")
    assert not are_unchanged(stamps)


def test_outputs_imports_and_system_files_are_ignored(tmp_path, monkeypatch):
    Path("fresh_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        __import__("fresh_module")
        Path("/proc/self/status").read_text()
        Path("out.txt").write_text("a")
        with open("a.txt", "a") as log:
            log.write("a")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "a").write_text("a")
            Path(folder, "a").read_text()

    assert stamps_of(work) == b""
    del sys.modules["fresh_module"]


def test_a_pool_counts_but_another_threads_own_reads_do_not():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert stamps_of(lambda: pool.submit(read).result()) == stamps_of(read)
        assert stamps_of(lambda: pool.submit(stamps_of, read).result()) == b""


def test_a_hit_passes_its_stamps_to_the_reads_around_it():
    stamps = stamps_of(read)
    assert stamps_of(lambda: are_unchanged(stamps)) == stamps


def test_no_spy_outlasts_the_reads():
    before = (os.stat, torch.from_file, dict(vars(threading.Thread)))
    with pytest.raises(FileNotFoundError), Reads():
        os.stat("missing")
    assert os.stat is before[0]
    assert torch.from_file is before[1]
    assert vars(threading.Thread)["start"] is before[2]["start"]


def test_damaged_stamps_count_as_changed():
    assert not are_unchanged(stamps_of(read)[:-1])


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_draw_moves_the_random_state(draw):
    before = random_state()
    assert random_state() == before
    draw()
    assert random_state() != before
