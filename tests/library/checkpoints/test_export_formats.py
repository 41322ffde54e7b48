"""An export chooses a format that gives the tree back, or is refused."""

import collections
import dataclasses
import io
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import shmtensor
from shmtensor import CheckpointError, InvalidRequestError
from shmtensor._tree import allowed
from tests.library.checkpoints.samples import assert_same, weights

ONE = torch.ones(1)
NOT_FLAT = {
    "nested": {"model": {"w": ONE}},
    "a value": {"w": ONE, "step": 3},
    "an empty dict": {"w": ONE, "state": {}},
    "a number as key": {0: ONE},
    "a list": [ONE],
    "a lone tensor": ONE,
    "a Counter": collections.Counter(w=ONE),
}
ONLY_TORCH = NOT_FLAT | {
    "sparse": {"w": torch.eye(2).to_sparse()},
    "complex128": {"w": ONE.to(torch.complex128)},
    "a reserved key": {"__metadata__": ONE},
    "constants": [torch.strided, torch.per_tensor_affine, torch.int8],
    "long numbers": [(1 << 2039) - 1, 1 - (1 << 2039)],
    "an empty view": [ONE, ONE.view(torch.int32)[:0], torch.empty(0), torch.empty(0).int()],
}


@dataclasses.dataclass
class Holder:
    value: object


@pytest.mark.parametrize("kind", ONLY_TORCH)
def test_a_tree_that_safetensors_cannot_hold_is_written_for_torch(client, load, tmp_path, kind):
    client.put("run", tree := ONLY_TORCH[kind])
    for path in (tmp_path / "run", tmp_path / "run.PT"):
        client.export("run", path)
        assert repr(torch.load(path, weights_only=True)) == repr(load(path)) == repr(tree)
    client.export("run", f"{tmp_path}/folder/")
    assert repr(load(tmp_path / "folder")) == repr(load(client.export("run"))) == repr(tree)


@pytest.mark.parametrize("kind", NOT_FLAT)
def test_it_is_flattened_only_on_request(client, tmp_path, kind):
    client.put("run", NOT_FLAT[kind])
    (path := tmp_path / "run.SafeTensors").write_text("earlier")
    for target, limit in ((path, None), (tmp_path, 1)):
        with pytest.raises(CheckpointError, match='flatten it with format="safetensors"'):
            client.export("run", target, max_shard_size=limit)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    client.export("run", path, format="safetensors")
    assert list(safetensors.torch.load_file(path).values()) == [ONE]


@pytest.mark.parametrize("name", ["a.pt", "a.PTH", "a.Bin", "a.ckpt", "a.pth.tar"])
def test_a_torch_suffix_gives_a_torch_file(client, tmp_path, name):
    client.put("net", weights())
    client.export("net", tmp_path / name)
    assert_same(torch.load(tmp_path / name, weights_only=True), weights())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.safetensors", {"format": "torch"}),
        ("pytorch_model.bin", {"format": "safetensors"}),
        ("a.pt", {"max_shard_size": 8}),
        ("a.NPZ", {}),
    ],
)
def test_a_name_that_promises_another_format_is_refused(client, tmp_path, name, options):
    client.put("net", weights())
    with pytest.raises(InvalidRequestError):
        client.export("net", tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_values_that_torch_would_not_load_are_converted_or_refused(client, load, monkeypatch):
    monkeypatch.setattr(allowed, "_by_name", {})
    shmtensor.allow_types(Holder)
    client.put("run", Holder([np.float32(0.5), b""]))
    file = client.export("run")
    with torch.serialization.safe_globals([Holder]):
        assert torch.load(io.BytesIO(file), weights_only=True) == load(file) == Holder([0.5, b""])
    for value in (1 << 2039, torch.channels_last, Holder(collections.defaultdict(list))):
        client.put("run", {"a": value})
        with pytest.raises(CheckpointError, match=r"tree\['a'\].*torch.load refuses"):
            client.export("run")


@pytest.mark.slow
def test_the_command_chooses_as_the_call_does(daemon, client, tmp_path):
    client.put("run", tree := NOT_FLAT["a value"])
    daemon.ctl("export", "run", tmp_path / "run.pt")
    assert torch.load(tmp_path / "run.pt", weights_only=True) == tree
    flat = ["export", "run", tmp_path / "run.safetensors"]
    assert "--format safetensors" in daemon.ctl(*flat, check=False).stderr
    assert daemon.ctl(*flat, "--format", "safetensors").stderr == ""
