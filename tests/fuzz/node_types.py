"""Damaged labels and subclass recipes, which the daemon does not check, must be refused cleanly."""

import base64
import contextlib
import dataclasses
import enum
import functools
from collections import Counter, defaultdict, namedtuple

import msgpack
import torch
from tensordict import TensorDict
from torch.testing._internal.two_tensor import TwoTensor

import shmtensor
from shmtensor._tree import allowed, labels, node_types
from tests.daemon.raw_client import RawClient
from tests.fuzz import manifests, mutate
from tests.fuzz.serving import daemon_in

Pair = namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "train test")
Step = dataclasses.make_dataclass("Step", ["loss", "number"])
CLASSES = (Pair, Phase, Step, TwoTensor)
WORDS = [*node_types.TABLE, *map(allowed.name_of, CLASSES), "a", "b", "cpu", "meta", "os.system"]


def trees():
    ones = torch.ones(2, 3)
    for each in (
        torch.nn.BatchNorm1d(2).state_dict(),
        [Counter("aab"), defaultdict(list, a=[1]), Pair(ones, 1), ones.max(0)],
        [Phase.train, Step(ones, 3), torch.float16, ones.device, ones.shape],
        TensorDict({"x": ones, "inner": {"y": ones + 1}, "text": "a"}, [2]),
        Pair(TwoTensor(ones, ones + 1), TwoTensor(ones + 2, ones + 3)),
    ):
        yield {"a": each, "b": torch.ones(2)}


@contextlib.contextmanager
def target(folder):
    torch.set_num_threads(1)  # a forked child would wait for the parent's pool
    shmtensor.allow_types(*CLASSES)
    with daemon_in(folder) as daemon:
        with daemon.connect() as client, contextlib.closing(RawClient(daemon.address)) as raw:
            samples = [manifests.sample(client, raw, tree) for tree in trees()]
        connect = functools.cache(lambda: (daemon.connect(), RawClient(daemon.address)))

        def attempt(random):
            fields, segment = random.choice(samples)
            packed = msgpack.packb(_damaged(random, fields))
            return manifests.use(random, packed, segment, *connect())

        yield attempt


def _damaged(random, node, key=None):
    """The same manifest, but for what its notes of types and its recipes hold."""
    if key in ("types", "recipe") and random.random() < 0.7:
        data = msgpack.unpackb(base64.b64decode(node), strict_map_key=False)
        if key == "types" and random.random() < 0.6:
            label = random.choice(data)
            label[2] = mutate.packed(random, msgpack.unpackb(label[2]), WORDS)
            return labels.as_text(msgpack.packb(data))
        return labels.as_text(mutate.packed(random, data, WORDS))
    if type(node) is dict:
        return {key: _damaged(random, child, key) for key, child in node.items()}
    return [_damaged(random, child) for child in node] if type(node) is list else node
