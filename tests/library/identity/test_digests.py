"""An identity follows what a result is made from, and nothing else."""

import os
import sqlite3
import subprocess
import sys
import textwrap
import tracemalloc
import types

import pytest
import torch

from shmtensor import _identity
from shmtensor.data import SharedList

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, logging, os, random, re, sys, threading
import typing
from pathlib import Path
import numpy as np, torch
"""

# Each defines `it`, and has an X where one edit goes.
PROGRAMS = {
    "attribute": "class A: pass\nit = A()\nit.size = X",
    "slot": "class A: __slots__ = ('a', 'b')\nit = A()\nit.a = X",
    "hidden": "class A:\n def __getstate__(self): return {}\nit = A()\nit.a = X",
    "base class": "class B: size = X\nclass A(B): pass\nit = A()",
    "property": "class A:\n @property\n def a(self): return X\nit = A()",
    "class method": "class A:\n @classmethod\n def a(cls): return X\nit = A.a",
    "dataclass": "@dataclasses.dataclass\nclass A:\n a: int | None = X\n"
    " b: list[int] = dataclasses.field(default_factory=list)\nit = A()",
    "named tuple": "class A(typing.NamedTuple):\n a: int\nit = A(X)",
    "generic": "T = typing.TypeVar('T')\nclass A(typing.Generic[T]): a = X\nit = A[int]()",
    "set": "it = {'a', 'b', 'c', (X, 'd'), frozenset('efg')}",
    "enum": "class E(enum.Enum):\n A = 0\n B = X\n C = 'c'\nit = {E.A, E.B, E.C}",
    "dict order": "it = dict.fromkeys([X, 1, 2])",
    "default dict": "it = collections.defaultdict(lambda: X)",
    "deque": "it = collections.deque([X])",
    "cycle": "it = [X] * 40\nit.append({'it': it})",
    "deep": "it = X\nfor _ in range(5000): it = [it]",
    "long": "it = [(str(n), {'a': n}) for n in range(999)] + [X]",
    "long dict": "it = {str(n): n for n in range(999)} | {'last': X}",
    "long tuple": "it = (list, tuple)[X - 1](range(999))",
    "regex": "it = re.compile('a{X}')",
    "partial": "it = functools.partial(max, X)",
    "default": "def it(a=X): return a",
    "keyword default": "def it(*, a=X): return a",
    "closure": "it = (lambda a: lambda: a)(X)",
    "global": "A = X\ndef f(): return [A for _ in 'a']\ndef it(): return f()",
    "global by name": "A = X\ndef it(): return globals()['A']",
    "argument": "args = argparse.Namespace(a=X)\ndef it(): return args.a",
    "decorator": "@torch.no_grad()\ndef it(): return X",
    "lru cache": "@functools.cache\ndef it(): return X",
    "dispatch": "@functools.singledispatch\ndef it(a): pass\nit.register(int, lambda a: X)",
    "tally that is read": "n = [X]\ndef it():\n n.append(0)\n return n",
    "library function": "from numpy import sin, cos\nit = [0, sin, cos][X]",
    "seed": "rng = np.random.default_rng(X)\ndef it(): return rng.random()",
    "held seed": "class A:\n def f(self): return self.rng.random()\n"
    "it = A()\nit.rng = random.Random(X)",
    "array": "it = np.full((9, 9), X).T[::2]",
    "object array": "it = np.array([X, 'a', None])",
    "masked array": "it = np.ma.array([1, 2], mask=[X == 1, 0])",
    "tensor": "it = torch.full((3, 3), X, dtype=torch.bfloat16).T",
    "sparse": "it = (torch.eye(3) * X).to_sparse()",
    "module": "it = torch.nn.Sequential(torch.nn.LayerNorm(2), torch.nn.ReLU())\n"
    "it[0].bias.data += X",
    "parametrized": "it = torch.nn.Linear(2, X, device='meta')\n"
    "torch.nn.utils.parametrize.register_parametrization(it, 'bias', torch.nn.ReLU())",
    "subset": "it = torch.utils.data.Subset(torch.utils.data.TensorDataset(torch.ones(3)), [X])",
    "image": "from PIL import Image\nit = Image.new('L', (2, 2), X)",
    "pandas": "import pandas\nit = pandas.DataFrame({'a': ['b', 'cX'], 'd': [0.5, 1]})",
    "rows": "import datasets\nit = datasets.Dataset.from_dict({'a': [X]}).with_format('numpy')",
    "selection": "import datasets\nit = datasets.Dataset.from_dict({'a': [3, 4, 5]})"
    ".select([X, 0])",
    "transform": "import datasets\nit = datasets.Dataset.from_dict({'a': [1]})"
    ".with_transform(lambda rows: {'a': [X]})",
    "tokenizer": "import tokenizers\n"
    "it = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': X, 'b': 0}, 'a'))",
}

# Here the edit is to something that the result does not depend on.
IRRELEVANT = {
    "line numbers": "exec('\\n' * X + 'def it(): return 0')",
    "other global": "A = X\ndef it(): return 0",
    "other argument": "args = argparse.Namespace(a=0, b=X)\ndef it(): return args.a",
    "other key": "config = {'a': 0, 'b': X}\ndef it(): return config['a']",
    "list of calls": "calls = [0] * X\ndef it(): calls.append(1)",
    "count of calls": "calls = X\ndef it():\n global calls\n calls += 1",
    "counts by key": "calls = {'a': X}\ndef it(): calls['a'] += 1",
    "helpers": "import tqdm\nit = [threading.Lock(), threading.RLock(), logging.getLogger('X'),"
    " tqdm.tqdm(total=X, disable=True), sys.stderr]",
    "idle generators": "class A: pass\nit = A()\nit.a = random.Random()\n"
    "it.b = np.random.RandomState(X)\nit.c = torch.Generator().manual_seed(X)",
    "sharing": "a = [1]\nit = [a, a if X == 1 else [1]]",
    "pickling": "import copyreg\nclass it: pass\nif X == 1: copyreg._slotnames(it)",
}


def made_by(program, edit=1):
    namespace = {"__name__": "__main__"}
    exec(PRELUDE + textwrap.dedent(program).replace("X", str(edit)), namespace)
    return namespace["it"]


def identity(program, edit=1):
    return _identity.of(made_by(program, edit))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_edit_changes_the_identity(name):
    program = PROGRAMS[name]
    assert identity(program, 1) == identity(program, 1) != identity(program, 2)


@pytest.mark.parametrize("name", IRRELEVANT)
def test_an_irrelevant_edit_does_not(name):
    assert identity(IRRELEVANT[name], 1) == identity(IRRELEVANT[name], 2)


@pytest.mark.slow
def test_processes_with_other_hash_seeds_agree():
    job = f"""
from shmtensor import _identity
for name, program in {PROGRAMS!r}.items():
    namespace = {{"__name__": "__main__"}}
    exec({PRELUDE!r} + program.replace("X", "1"), namespace)
    print(name, _identity.of(namespace["it"]))
"""
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    lines = subprocess.check_output([sys.executable, "-c", job], env=environment, text=True)
    assert lines.splitlines() == [f"{name} {identity(each)}" for name, each in PROGRAMS.items()]


def test_a_spawned_process_agrees(tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing
from shmtensor import _identity
CONFIG = {"size": [1]}
class Photos:
    def __init__(self): self.config = CONFIG
    def __getitem__(self, index): return __name__, CONFIG
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(_identity.of, [Photos()]) == _identity.of(Photos())
""")
    subprocess.run([sys.executable, "job.py"], check=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda last: "a" * 2**20 + str(last),
        lambda last: bytes(2**20) + bytes([last]),
        lambda last: [*range(20_000), last],
        lambda last: [[last] * 140 for _ in range(140)],
    ],
    ids=["str", "bytes", "list", "table"],
)
def test_a_large_part_that_many_records_hold_is_read_once(make):
    def holding(parts):
        return _identity.of([{"index": index, "part": part} for index, part in enumerate(parts)])

    shared = [make(1)] * 400
    holding(shared[:1])  # imports what it needs
    tracemalloc.start()
    try:
        holding(shared)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20  # 400 copies of the smallest part would take 40 MB
    copies = [make(1) for _ in range(40)]
    assert holding(shared[:40]) == holding(copies) != holding([*copies[1:], make(2)])


def test_the_obstacle_is_named():
    dataset = made_by("class A:\n def __getitem__(self, index): pass\nit = A()")
    dataset.conn = sqlite3.connect(":memory:")
    with pytest.raises(_identity.Underivable, match=r"^dataset.conn \(a sqlite3.Connection\)$"):
        _identity.of(dataset)
    dataset.conn.close()


def test_only_the_variables_and_arguments_that_the_code_reads_count(monkeypatch):
    programs = ["it = lambda: os.environ['RANK']", "it = lambda: sys.argv[1]", "it = lambda: 0"]

    def changed_by(change):
        before = [identity(each) for each in programs]
        change()
        return [identity(each) != old for each, old in zip(programs, before, strict=True)]

    assert changed_by(lambda: monkeypatch.setenv("RANK", "71")) == [True, False, False]
    assert changed_by(lambda: monkeypatch.setenv("OTHER", "1")) == [False, False, False]
    assert changed_by(lambda: monkeypatch.setattr(sys, "argv", ["", "7"])) == [False, True, False]


@pytest.mark.parametrize(
    "statement",
    [
        "import kit.outer",
        "from kit import outer",
        "from kit.outer import size",
        "__import__('kit.outer')",
    ],
)
def test_a_module_that_is_yet_to_be_imported_counts(statement, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/outer.py").write_text("from .inner import size")
    found = []
    for source in ("size = 1", "# a comment\nsize = 1", "size = 2"):
        (tmp_path / "kit/inner.py").write_text(source)
        found.append(identity(f"def it(): {statement}"))
    assert found[0] == found[1] != found[2]
    assert "kit" not in sys.modules


@pytest.mark.parametrize(
    "program",
    [
        "import settings\nit = lambda: settings.size",
        "import settings\nit = lambda name: getattr(settings, name)",
        "def it(): from settings import size",
    ],
)
def test_an_attribute_of_the_users_module_counts(program, monkeypatch):
    settings = types.ModuleType("settings")
    monkeypatch.setitem(sys.modules, "settings", settings)
    settings.size = 1
    before = identity(program)
    settings.size = 2
    assert identity(program) != before


def test_a_library_counts_by_its_installed_release(tmp_path):
    site = tmp_path / "site-packages"
    (site / "some_kit-1.0.dist-info").mkdir(parents=True)
    (site / "kit.py").write_text("def load(): pass")
    job = "import kit, shmtensor._identity as identity; print(identity.of(lambda: kit.load()))"

    def derived():
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, "-c", job], env=environment)

    (site / "some_kit-1.0.dist-info/RECORD").write_text("kit.py,sha256=a,16\n")
    first = derived()
    (site / "kit.py").touch()
    assert derived() == first
    (site / "some_kit-1.0.dist-info/RECORD").write_text("kit.py,sha256=b,16\n")
    rebuilt = derived()
    (site / "some_kit-1.0.dist-info").rename(site / "some_kit-1.1.dist-info")
    assert len({first, rebuilt, derived()}) == 3


def rewrite(path, text):
    """Leave the size and the modification time as they were."""
    status = path.stat()
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "program",
    [
        "it = 'data/a.h5'",
        "it = b'data/a.h5'",
        "it = [Path('data/a.h5')]",
        "it = ['data/a.h5', *map(str, range(2000))]",
        "it = np.array(['data/a.h5'])",
        "import pandas\nit = pandas.Series(['data/a.h5'])",
        "it = 'data'",
        "it = 'data/*.h5'",
        "it = lambda read: read('data/a.h5')",
        "it = lambda read, name: read(f'data/{name}.h5')",
        "import ctypes\nroot = os.getcwd()\nit = lambda: ctypes.CDLL(None).open(root)",
        "it = np.memmap('data/a.h5', mode='r')",
    ],
)
def test_a_held_file_counts(program, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.h5").write_text("cat")
    before = identity(program)
    assert identity(program) == before
    rewrite(tmp_path / "data/a.h5", "dog")
    assert identity(program) != before


def test_an_open_file_counts(tmp_path):
    (tmp_path / "a").write_text("cat")
    with open("a") as file:
        before = _identity.of(file)
        assert _identity.of(file) == before
        rewrite(tmp_path / "a", "dog")
        assert _identity.of(file) != before


def test_a_large_mapped_file_counts_by_its_stamp_and_the_part_in_view():
    whole = made_by("it = np.memmap('big', mode='w+', shape=160 << 20)")
    first = _identity.of(whole[: 80 << 20])
    assert first == _identity.of(whole[: 80 << 20]) != _identity.of(whole[80 << 20 :])
    whole[0] = 1
    assert _identity.of(whole[: 80 << 20]) != first


def test_a_saved_hugging_face_dataset_counts_by_its_files():
    save = "import datasets\nit = datasets.Dataset.from_dict({'a': [X]}).save_to_disk('rows')"
    load = "import datasets\nit = datasets.load_from_disk('rows').rename_column('a', 'b')"
    made_by(save, 1)
    before = identity(load)
    assert identity(load) == before
    made_by(save, 2)
    assert identity(load) != before


@pytest.mark.parametrize(
    "program",
    [
        "def it():\n with open('builds.txt', 'a') as log: log.write('.')",
        "mark = Path('data/builds')\nroot = 'data'\ndef it(): return mark.write_text('.'), root",
        "root = Path('data')\ndef it(): return (root / 'builds').open('a').close(), root",
        "root = 'data'\ndef it(): return root",
        "roots = ['.', '/', '..', '/tmp', os.getcwd()]\ndef it(): return roots",
    ],
)
def test_what_a_job_writes_does_not_count(program, tmp_path):
    (tmp_path / "data/checkpoints").mkdir(parents=True)
    (tmp_path / "data/a.h5").write_text("cat")
    before = identity(program)
    made_by(program)()
    for name in ("data/train.log", "data/model.pt", "data/checkpoints/1.bin", "notes.txt"):
        (tmp_path / name).write_text("new")
    assert identity(program) == before


def test_our_own_objects_count_by_what_they_hold(client):
    def shared(records):
        return _identity.of(SharedList(records, client=client), client)

    assert shared(["a", 1]) == shared(["a", 1]) != shared(["a", 2])
    found = []
    for value in (1, 2):
        client.put("base", torch.full((2,), value))
        with client.lease("base") as lease:
            found += [_identity.of(lease), _identity.of(lambda: client.get("base"))]
    assert len(set(found)) == 4


@pytest.mark.parametrize("data", [b"~\0", "~\0/a*", b"~\xff", "~\ud800"])
def test_bytes_that_begin_like_a_home_folder_are_no_path(data):
    assert _identity.of([data]) != _identity.of([data[:1]])
