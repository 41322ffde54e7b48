"""Edits within a run that are too small for a comparison of a few hits to find."""

import dataclasses
import itertools
import marshal
import mmap
import os
import pickle
import tempfile
import types

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from shmtensor._items.dataset import contents, state
from shmtensor._units import MIB
from shmtensor.data import CachedDataset

EDITED = 37
settings = types.ModuleType("settings")
settings.__file__ = __file__
settings.LABEL = 0


@pytest.fixture
def wrap(client):
    return lambda dataset: CachedDataset(dataset, "d", max_bytes=4 * MIB, client=client)


class Rows:
    def __init__(self, rows, read):
        self.rows = rows
        self.read = read
        self.epoch = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.read(self.rows, index)


def epoch(dataset):
    return [dataset[index] for index in range(100)]


def item(rows, index):
    return int(rows[index])


def label(rows, index):
    return rows[index]["label"]


def records():
    return [{"label": 0, "kind": Rows} for _ in range(2000)]


def assert_takes_effect(wrap, source, edit):
    cached = wrap(source)
    before = epoch(cached)
    assert epoch(cached) == before
    assert cached.cache.stats().misses == 100
    edit()
    after = epoch(cached)[EDITED]
    assert before[EDITED] != after == source[EDITED]


@pytest.mark.parametrize("length", [100_000, 5_000_000])
def test_an_item_of_a_large_array(wrap, length):
    rows = np.zeros(length, np.int64)
    assert_takes_effect(wrap, Rows(rows, item), lambda: rows.put(EDITED, 1))


def test_a_record_in_a_long_list(wrap):
    rows = records()
    assert_takes_effect(wrap, Rows(rows, label), lambda: rows[EDITED].update(label=1))


def test_an_object_in_a_long_list(wrap):
    rows = [types.SimpleNamespace(label=0) for _ in range(2000)]
    source = Rows(rows, lambda rows, index: rows[index].label)
    assert_takes_effect(wrap, source, lambda: setattr(rows[EDITED], "label", 1))


@pytest.mark.parametrize("length", [100, 50_000])
@pytest.mark.parametrize("dtype", ["int64", "Int64", "object", "string", "category"])
def test_a_cell_of_a_frame(wrap, length, dtype):
    frame = pd.DataFrame({"label": pd.Series(np.arange(length) % 2).astype(dtype), "other": 1})

    def edit():
        frame.loc[EDITED, "label"] = frame.loc[0, "label"]

    source = Rows(frame, lambda rows, index: str(rows.iloc[index]["label"]))
    assert_takes_effect(wrap, source, edit)


@pytest.mark.parametrize("count", [1, 100, 2000])
def test_a_pixel_of_an_image(wrap, count):
    images = [Image.new("L", (8, 8)) for _ in range(count)]
    source = Rows(images, lambda images, index: images[index % count].getpixel((3, 3)))
    assert_takes_effect(wrap, source, lambda: images[EDITED % count].putpixel((3, 3), 9))


def test_a_small_column_beside_a_large_array(wrap):
    columns = {"label": np.ones(5000, np.int8), "features": np.zeros(1 << 20)}
    cached = wrap(Rows(columns, lambda rows, index: int(rows["label"][index])))
    epoch(cached)
    assert cached[0] == cached[1] == 1
    columns["label"][EDITED] = 2
    assert cached[EDITED] == 2


def test_an_edit_is_not_lost_behind_another_change_or_a_pickle(wrap):
    source = Rows(records(), label)
    cached = wrap(source)
    epoch(cached)
    for value in (1, 0):
        source.rows[EDITED]["label"] = 1
        source.epoch = value
        assert cached[0] == 0
    assert cached[EDITED] == 1
    source.rows[EDITED]["label"] = 2
    assert pickle.loads(pickle.dumps(cached))[EDITED] == 2


@pytest.mark.parametrize("step", [1, 7])
def test_what_reads_write_to_records_is_no_edit(wrap, step):
    def remember(rows, index):
        return rows[index * step].setdefault("decoded", index)

    cached = wrap(Rows(records(), remember))
    for _ in range(2):
        assert epoch(cached) == [*range(100)]
    misses = cached.cache.stats().misses
    assert epoch(cached) == [*range(100)]
    assert cached.cache.stats().misses == misses <= (100 if step == 1 else 110)


def test_a_setting_in_another_module(wrap, monkeypatch):
    source = Rows(None, lambda _, index: settings.LABEL if index == EDITED else 0)
    assert_takes_effect(wrap, source, lambda: monkeypatch.setattr(settings, "LABEL", 1))


def test_an_environment_variable(wrap, monkeypatch):
    source = Rows(None, lambda _, index: os.environ.get("LABEL") if index == EDITED else 0)
    assert_takes_effect(wrap, source, lambda: monkeypatch.setenv("LABEL", "1"))


def test_a_module_that_the_dataset_holds(wrap, monkeypatch):
    source = Rows(settings, lambda module, index: module.LABEL if index == EDITED else 0)
    assert_takes_effect(wrap, source, lambda: monkeypatch.setattr(settings, "LABEL", 1))


def test_the_file_behind_a_memory_map(wrap, tmp_path):
    path = tmp_path / "labels.npy"
    np.save(path, np.zeros(100, bool))
    os.utime(path, (0, 0))  # the next write may come within one tick of the clock
    source = Rows(np.load(path, mmap_mode="r"), item)
    assert_takes_effect(wrap, source, lambda: np.save(path, np.arange(100) == EDITED))


def test_weights_that_are_updated_through_data(wrap):
    weights = torch.nn.Parameter(torch.zeros(100))
    assert_takes_effect(wrap, Rows(weights, item), lambda: weights.data.add_(1))


def last_rows(rows, index):
    return int(rows[-1 - index].sum())


@pytest.mark.parametrize("shape", [(5_000_000,), pytest.param((1, 5_000_000), id="one long row")])
def test_another_samples_row_of_a_large_array(wrap, shape):
    rows = np.zeros(shape, np.int64)
    source = Rows(rows, lambda rows, index: last_rows(rows.ravel(), index))
    assert_takes_effect(wrap, source, lambda: rows.put(-1 - EDITED, 1))


def test_another_samples_record_in_a_long_list(wrap):
    rows = records()
    source = Rows(rows, lambda rows, index: rows[-1 - index]["label"])
    assert_takes_effect(wrap, source, lambda: rows[-1 - EDITED].update(label=1))


@pytest.mark.parametrize("length", [1000, 100_000])
@pytest.mark.parametrize("step", [1, 2])
def test_one_item_of_a_tensor_through_data(wrap, length, step):
    rows = torch.zeros(length)[::step]
    assert_takes_effect(wrap, Rows(rows, last_rows), lambda: rows.data[-1 - EDITED].add_(1))


def test_one_item_of_a_large_writable_memory_map(wrap, tmp_path):
    rows = np.memmap(tmp_path / "labels", np.int64, "w+", shape=5_000_000)
    assert_takes_effect(wrap, Rows(rows, item), lambda: rows.put(EDITED, 1))


@dataclasses.dataclass(slots=True)
class Box:
    label: int = 0
    owner: object = None


def linked():
    """Each leads to all the others."""
    boxes = [Box() for _ in range(1100)]
    for box, following in itertools.pairwise(boxes):
        box.owner = following
    return [{"box": box} for box in boxes]


NESTED = {
    "in a list": lambda: [{"box": Box()} for _ in range(1100)],
    "in a tuple": lambda: tuple({"box": Box()} for _ in range(1100)),
    "in a dict": lambda: {number: {"box": Box()} for number in range(1100)},
    "in an array": lambda: np.array([{"box": Box()} for _ in range(1100)]),
    "linked": linked,
    "far from the dataset": lambda: [{"a": [1], "b": [2], "box": Box()} for _ in range(1000)],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", NESTED)
def test_an_object_within_a_record(wrap, monkeypatch, kind):
    monkeypatch.setattr(state, "_MOST_THINGS", 50)
    rows = NESTED[kind]()
    source = Rows(rows, lambda rows, index: rows[index]["box"].label)
    assert_takes_effect(wrap, source, lambda: setattr(rows[EDITED]["box"], "label", 1))


@pytest.mark.slow
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_an_array_within_a_record_is_noticed_at_once(wrap, zeros):
    rows = [(zeros(2), "text") for _ in range(1100)]
    cached = wrap(Rows(rows, lambda rows, index: int(rows[index][0][0])))
    epoch(cached)
    assert cached[0] == cached[1] == 0
    rows[EDITED][0][0] = 1
    assert cached[EDITED] == 1


def test_a_table_that_all_records_share_is_summed_once(wrap, monkeypatch):
    table = dict.fromkeys(range(1000), 0)
    rows = {number: {"word": number, "table": table} for number in range(1100)}
    source = Rows(rows, lambda rows, index: rows[index]["table"][rows[index]["word"]])
    assert_takes_effect(wrap, source, lambda: table.update({EDITED: 1}))
    sizes = []
    dumps = marshal.dumps

    def measured(*arguments):
        sizes.append(len(dumps(*arguments)))
        return dumps(*arguments)

    monkeypatch.setattr(marshal, "dumps", measured)
    state.Inventory(source)
    assert 0 < sum(sizes) < 20 * len(dumps(table))


class Subclass(torch.Tensor):
    """As with a tensor on a GPU, its memory is read only through torch."""


def test_a_tensor_that_is_not_plain_memory(wrap):
    rows = torch.zeros(1000).as_subclass(Subclass)
    assert_takes_effect(wrap, Rows(rows, item), lambda: rows.data[EDITED].add_(1))


def test_the_array_under_a_read_only_view(wrap):
    rows = np.zeros(100)
    assert_takes_effect(wrap, Rows(np.broadcast_to(rows, 100), item), lambda: rows.put(EDITED, 1))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "tmpfs", "no file"])
@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_a_mapped_tensor_that_is_too_large_to_read(wrap, monkeypatch, tmp_path, place, flags):
    monkeypatch.setattr(contents, "_MOST_MAPPED", 0)
    with tempfile.NamedTemporaryFile(dir="/dev/shm" if place == "tmpfs" else tmp_path) as file:
        file.truncate(MIB)
        memory = mmap.mmap(-1 if place == "no file" else file.fileno(), MIB, flags)
        rows = torch.frombuffer(memory, dtype=torch.uint8)
        assert_takes_effect(wrap, Rows(rows, item), lambda: rows.data[EDITED].add_(1))
