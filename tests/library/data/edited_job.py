"""A job that edits a dataset as it is told to, and compares it with its CachedDataset."""

import json
import os
import sys
import warnings

import numpy as np
import torch
from torch.utils import data

from shmtensor._items.dataset import summaries
from shmtensor._units import KIB, MIB
from shmtensor.data import CachedDataset, DataLoader

LENGTH = 40

# Every edit changes one sample, so that a comparison of a few hits seldom finds it. Each sample
# reads its own row of every table, and another one.
SOURCE = """
import os
import numpy as np
import torch

SETTING = None

def helper(index):
    return index == {marked}

class Mixed(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder
        self.marked = None
        self.options = dict(marked=None)
        self.tables = dict(
            items=[0] * 80,
            small=np.zeros(80, np.int64),
            large=np.zeros((80, 600), np.int64),
            mapped=np.memmap(folder + "/mapped", np.int64, "r+", shape=(80, 600)),
            tensor=torch.zeros(80, 2),
            wide=torch.zeros(80, 600),
        )
        self.records = [dict(label=0) for _ in range(1100)]

    def __len__(self):
        return 40

    def method(self, index):
        return False

    def __getitem__(self, index):
        index = range(40)[index]
        with open(f"{{self.folder}}/files/{{index}}") as file:
            sample = [index, file.read(), helper(index), self.method(index)]
        marks = [self.marked, self.options["marked"], SETTING, os.environ.get("MARKED")]
        sample += [mark == str(index) for mark in marks]
        for row in (index, 79 - index):
            sample.append(self.records[row]["label"])
            for table in self.tables.values():
                sample.append(int(np.sum(table[row]) if type(table) is list else table[row].sum()))
        return sample
"""
TABLES = ["items", "small", "large", "mapped", "tensor", "wide", "records"]
SETTINGS = ["attribute", "through the wrapper", "option", "global", "variable"]
CODE = ["function", "method", "reloaded"]


def marking(number):
    scope = {}
    exec(f"def marks(*arguments): return arguments[-1] == {number}", scope)
    return scope["marks"]


class Job:
    def __init__(self, folder, client):
        sys.dont_write_bytecode = True
        sys.path.insert(0, folder)
        summaries.MOST_HASHED = 128 * KIB  # so that an array need not be slow to count as large
        self.module = __import__("mixed")
        self.client = client
        self.name = os.path.basename(folder)
        self.source = self.module.Mixed(folder)
        self.split("whole", 0)

    def split(self, kind, cut):
        left = data.Subset(self.source, range(cut + 1))
        right = data.Subset(self.source, range(LENGTH - 1, cut, -1))
        self.real = {"whole": self.source, "subset": left, "joined": right + left}[kind]
        self.cached = CachedDataset(self.real, self.name, max_bytes=4 * MIB, client=self.client)

    def clear(self):
        self.cached.clear()

    def set(self, kind, number):
        mark = str(number)
        if kind == "through the wrapper" and self.real is self.source:
            self.cached.marked = mark
        elif kind == "option":
            self.source.options["marked"] = mark
        elif kind == "global":
            self.module.SETTING = mark
        elif kind == "variable":
            os.environ["MARKED"] = mark
        elif kind == "function":
            self.module.helper = marking(number)
        elif kind == "method":
            self.module.Mixed.method = marking(number)
        elif kind == "reloaded":  # as IPython's autoreload does it
            self.module.helper.__code__ = marking(number).__code__
        else:
            self.source.marked = mark

    def edit(self, name, row, value):
        table = self.source.tables.get(name)
        if name == "records":
            self.source.records[row]["label"] = value
        elif isinstance(table, torch.Tensor):
            (table.data if value else table)[row, 1] = value
        elif np.ndim(table) == 2:
            table[row, 1] = value
        else:
            table[row] = value

    def epoch(self, way):
        """The samples that differ, each with the true one."""
        if way == "indices":
            found = [self.cached[index] for index in range(len(self.cached))]
        else:
            workers = int(way == "worker")
            options = {"num_workers": workers, "collate_fn": list, "client": self.client}
            found = [each for batch in DataLoader(self.cached, 7, **options) for each in batch]
        wanted = [self.real[index] for index in range(len(self.real))]
        return [pair for pair in zip(found, wanted, strict=True) if pair[0] != pair[1]]

    def hits(self):
        return self.cached.cache.stats().hits


def serve(folder, client):
    warnings.simplefilter("error", RuntimeWarning)  # with no cache, there is nothing to compare
    torch.set_num_threads(1)
    job = Job(folder, client)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(job, name)(*arguments)), flush=True)
