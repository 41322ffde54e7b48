"""What `validate` accepts must be rebuilt within bounds or refused, by `get` and after `update`."""

import contextlib
import fcntl
import functools
import os

import msgpack
import numpy as np
import torch

from shmtensor._os import libc
from shmtensor._tree import dtypes, manifest
from shmtensor_ctl.inspection import report, targets
from tests.daemon.raw_client import SEALS, RawClient
from tests.fuzz import bounds, mutate
from tests.fuzz.runner import may_refuse
from tests.fuzz.serving import daemon_in

WORDS = [*dtypes.ITEMSIZES, "|S3", "<U1", "<U99999999", "<M8[ns]", "<m8[0s]", "<M8[999999999D]"]
WORDS += ["dict", "list", "tuple", "value", "int", "scalar", "composite", "new", "O", "nn"]
WORDS += ["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "quantized"] * 2
WORDS += ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"] * 2


def trees():
    dense = torch.arange(24.0).view(4, 6)
    scales, zero_points = torch.full([4], 0.5), torch.arange(4)
    for each in (
        [dense, dense[1:, ::2], dense.T, torch.empty(0, 3), torch.tensor(1).bfloat16()],
        (torch.ones(2, dtype=torch.complex64).conj(), torch.ones(1).expand(3, 3)),
        [np.array(["ab", "c"]), np.arange(2).astype("M8[s]"), np.ones((2, 0))],
        {"value": 1.5, 2: b"x", "big": 1 << 70, "scalar": np.float32(1), "text": np.str_("a")},
        dense.to_sparse(),
        dense.to_sparse(1),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
        torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
        torch.quantize_per_tensor(dense, 0.5, 1, torch.quint4x2),
        torch.quantize_per_channel(dense, scales, zero_points, 0, torch.quint8),
    ):
        yield {"a": each, "b": torch.ones(2)}


@contextlib.contextmanager
def target(folder):
    torch.set_num_threads(1)  # a forked child would wait for the parent's pool
    with daemon_in(folder) as daemon:
        with daemon.connect() as client, contextlib.closing(RawClient(daemon.address)) as raw:
            samples = [sample(client, raw, tree) for tree in trees()]
        connect = functools.cache(lambda: (daemon.connect(), RawClient(daemon.address)))
        yield lambda random: attempt(random, *random.choice(samples), *connect())


def sample(client, raw, tree):
    client.put("w", tree)
    reply = raw.call("get", name="w")
    return msgpack.unpackb(reply["manifest"]), os.pread(raw.fds[-1], reply["sizes"][0], 0)


def attempt(random, fields, segment, client, raw):
    if random.random() < 0.6:
        key = random.choice(["tree", "tree", "layouts"])
        packed = msgpack.packb(fields | {key: mutate.value(random, fields[key], WORDS)})
    else:
        packed = mutate.packed(random, fields, WORDS)
    return use(random, packed, segment, client, raw)


def use(random, packed, segment, client, raw):
    """Whether the daemon accepts the manifest."""
    with may_refuse():
        manifest.validate(packed, [len(segment)])
        _publish(raw, packed, segment)
        with may_refuse():
            report.of(targets.entry(client.connection, "w", None))
        _get(client)
        changed = random.choice([{"a": np.ones(3)}, {"b": np.ones(3)}, {"a": {0: 1}}, {"c": 1}, {}])
        with may_refuse():
            client.update("w", changed)
            _get(client)
        return True
    return False


def _publish(raw, packed, segment):
    raw.begin(len(segment))
    with open(raw.fds.pop(), "wb", buffering=0) as file:
        file.write(segment)
        fcntl.fcntl(file, libc.F_ADD_SEALS, SEALS)
    assert "entry" in raw.commit(packed)


def _get(client):
    for options in ({"framework": "torch"}, {"framework": "numpy"}, {"keys": ["a"]}):
        with may_refuse():
            bounds.check_mapped(client.get("w", **options))
    # The values of sparse indices are data, which `get` reads only when torch is set to.
    with may_refuse(), torch.sparse.check_sparse_tensor_invariants():
        bounds.expand_composites(client.get("w"))
