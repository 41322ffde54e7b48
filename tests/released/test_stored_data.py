"""What a released daemon stored keeps opening. The files in format-N/ are never made again."""

import pickle
import shutil
from collections import Counter, OrderedDict
from fractions import Fraction
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch

from shmtensor.data import SharedList

OWNER = 0  # of the stored entries, which everyone may read

BASE = torch.arange(12, dtype=torch.float32).reshape(3, 4)
TENSORS = {
    "tied": BASE,
    "again": BASE,
    "overlapping": BASE[1:].t(),
    "bf16": BASE.bfloat16(),
    "conj": torch.tensor([1 + 2j]).conj(),
    "empty": torch.empty(0, 2, dtype=torch.int8),
    "coo": BASE.to_sparse(),
    "csr": BASE.to_sparse_csr(),
    "quantized": torch.quantize_per_tensor(BASE, 0.5, 3, torch.quint8),
}
PLAIN = {1: [None, True, 2.5], "text": ("é", b"\0"), "big": 1 << 70, "scalar": np.float16(1.5)}
TYPED = OrderedDict(dtype=torch.float16, size=torch.Size([2]), counts=Counter(a=BASE))
RECORDS = [
    {"tuple": (1, [2]), "big": -(1 << 70), "complex": 1j, "scalar": np.int8(3)},
    [Path("a/b"), PurePosixPath("c"), Fraction(1, 3)],
    {"array": np.arange(3, dtype=np.int16), "tensor": BASE[0].bfloat16()},
]


def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.Dropout())


def store(client):
    """What made the files of format-1."""
    terms = {"strategy": "file_system", "readers": "everyone", "owner": OWNER}
    client.put("tensors", TENSORS, metadata={"k": [1]}, idle_ttl=1e9, evictable=True, **terms)
    client.put("plain", PLAIN, **terms)
    client.put("updated", {"kept": np.array(["ab", "c"] * 40), "changed": np.zeros(1)}, **terms)
    client.update("updated", {"changed": np.ones(1)}, owner=OWNER)
    SharedList(RECORDS, name="records", client=client, codec=pickle, **terms)
    trained = model().eval()
    trained[0].weight.data = BASE
    client.get_or_create_module("model", lambda: trained, fingerprint=("v", 1), **terms)
    for _ in range(3):
        client.put("deleted", None, **terms)
    client.delete("deleted", owner=OWNER)


def store_more(client):
    """What format-2 has besides: kept versions, clones, batches, and trees with types."""
    terms = {"strategy": "file_system", "readers": "everyone", "owner": OWNER}
    for number in range(3):
        client.put("kept", np.full(2, number), keep=1, **terms)
    client.clone("updated", "clone", source_owner=OWNER, **terms)
    client.put_many({f"many/{number}": np.full(3, number) for number in range(4)}, **terms)
    client.delete("many/1", owner=OWNER)
    client.put("typed", TYPED, **terms)
    SharedList([TYPED, BASE.to_sparse()], name="typed records", client=client, **terms)


@pytest.fixture(params=["format-1", "format-2", "format-3", "today"])
def client(request, daemon, client):
    if request.param == "today":
        store(client)
        store_more(client)
        daemon.stop()
    else:
        stored = Path(__file__).with_name(request.param)
        client.put("folder", None, strategy="file_system")
        folder = daemon.files()[0].parent
        daemon.stop()
        shutil.copytree(stored / "shm", folder, dirs_exist_ok=True)
        folder.chmod(0o700)
        shutil.copy(stored / "numbers", daemon.address / "state")
    daemon.start()
    return client


def test_everything_opens_whole(client):
    with client.lease("tensors", owner=OWNER) as lease:
        entry, tensors = lease.entry, lease.tensors
    assert (entry.metadata, entry.idle_ttl, entry.evictable) == ({"k": [1]}, 1e9, True)
    assert repr(tensors) == repr(TENSORS)
    assert tensors["tied"] is tensors["again"]
    assert tensors["overlapping"].data_ptr() == tensors["tied"][1].data_ptr()
    assert repr(client.get("plain", owner=OWNER)) == repr(PLAIN)

    updated = client.lease("updated", owner=OWNER, framework="numpy")
    assert (updated.entry.version, len(updated.entry.segments)) == (2, 2)
    assert [each.tolist() for each in updated.tensors.values()] == [["ab", "c"] * 40, [1]]

    records = SharedList.get_or_create("records", None, client=client, codec=pickle, owner=OWNER)
    assert repr(list(records)) == repr(RECORDS)
    bound = client.get_or_create_module(
        "model", None, skeleton=model, fingerprint=("v", 1), owner=OWNER
    )
    assert (bound[0].weight.tolist(), bound.training) == (BASE.tolist(), False)
    assert client.put("deleted", None, owner=OWNER).version == 4


@pytest.mark.parametrize("client", ["format-2", "format-3", "today"], indirect=True)
def test_what_came_with_format_2_opens_whole(client):
    assert client.rollback("kept", owner=OWNER).version == 4
    assert client.get("kept", owner=OWNER).tolist() == [1, 1]
    assert client.get("clone", owner=OWNER, framework="numpy")["changed"].tolist() == [1]
    names = [entry.name for entry in client.list("many/*")]
    assert [each.tolist() for each in client.get_many(names, owner=OWNER)] == [
        [n] * 3 for n in (0, 2, 3)
    ]
    assert repr(client.get("typed", owner=OWNER)) == repr(TYPED)
    records = SharedList.get_or_create("typed records", None, client=client, owner=OWNER)
    assert repr([*records]) == repr([TYPED, BASE.to_sparse()])
