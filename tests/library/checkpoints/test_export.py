"""Entries written out as safetensors."""

import json
import os
import resource

import numpy as np
import pytest
import safetensors.torch
import torch

from shmtensor import CheckpointError, InvalidRequestError
from shmtensor._checkpoints.formats.safetensors import DTYPES
from tests.library.checkpoints.samples import assert_same, weights


@pytest.fixture
def export(client):
    def export(tree, path=None, **options):
        client.put("model", tree, metadata={"step": 7})
        return client.export("model", path, **options)

    return export


def test_the_library_reads_every_dtype_and_view(export, tmp_path):
    raw, grid = torch.arange(48, dtype=torch.uint8).view(2, 24) % 2, torch.randn(4, 6)
    state = {
        name: raw.view(getattr(torch, name)) for name in DTYPES.values() if hasattr(torch, name)
    } | weights()
    state |= {"grid": grid, "tied": grid, "transposed": grid.T, "column": grid[:, 1]}
    state |= {"one": grid[:1, 1], "expanded": grid[0].expand(3, 6), "conj": (grid * 1j).conj()}
    state |= {"neg": state["conj"].imag}
    assert export(state, tmp_path / "new" / "file") is None
    assert_same(safetensors.torch.load_file(tmp_path / "new" / "file"), state)
    assert export(state) == (tmp_path / "new" / "file").read_bytes()


def test_a_nested_tree_gets_dotted_keys_and_its_values_become_metadata(export, tmp_path):
    tree = {"layers": [{"w": np.ones(2, "f4")}], "epoch": 3, "best": np.float32(0.5), "run": "a"}
    export(tree, tmp_path / "file", format="safetensors", metadata={"by": "me"})
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert list(file.keys()) == ["layers.0.w"]
        values = {"epoch": "3", "best": "0.5", "run": "a"}
        assert file.metadata() == values | {"step": "7", "format": "pt", "by": "me"}
    lone = export(torch.ones(2), format="safetensors")
    assert_same(safetensors.torch.load(lone), {"tensor": torch.ones(2)})


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 64}])
def test_tied_tensors_are_tied_again_by_a_load(client, export, tmp_path, options):
    weight = torch.randn(4, 4)
    state = {"embed": weight, "equal": weight.clone(), "head": weight.detach()}
    export(state, tmp_path, **options)
    assert client.put_checkpoint("back", tmp_path).metadata == {"step": "7", "format": "pt"}
    back = client.get("back")
    assert_same(back, state)
    assert back["head"] is back["embed"] is not back["equal"]


def test_a_copy_that_another_program_has_edited_is_not_tied(client, export, tmp_path):
    weight = torch.ones(300_000)
    export({"embed": weight, "head": weight}, tmp_path / "old")
    state = {"embed": weight, "head": weight.clone()}
    state["head"][-1] = 2
    with safetensors.safe_open(tmp_path / "old", "pt") as file:
        safetensors.torch.save_file(state, tmp_path / "new", file.metadata())
    client.put_checkpoint("back", tmp_path / "new")
    assert_same(client.get("back"), state)


def test_a_retired_version(client, export):
    version = client.put("model", weights(1)).version
    with client.lease("model"):
        assert_same(safetensors.torch.load(export(weights(2), version=version)), weights(1))


def test_transformers_reads_a_file_and_shards(export, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    config.save_pretrained(tmp_path)
    for limit in (None, "10KB"):
        state = transformers.GPT2LMHeadModel(config).state_dict()
        export(state, tmp_path, max_shard_size=limit)
        assert_same(transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), state)


def test_shards_replace_an_earlier_export_and_nothing_else(export, load, tmp_path):
    export(weights(), tmp_path / "model.fp16.safetensors")
    for seed, (limit, count) in enumerate([(None, 1), (32, 4), (150, 3), (None, 1)]):
        export(weights(seed), tmp_path, max_shard_size=limit)
        assert len(os.listdir(tmp_path)) == 1 + count
        assert_same(load(tmp_path), weights(seed))
        if limit:
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            assert index["metadata"]["total_size"] == sum(at.nbytes for at in weights().values())


@pytest.mark.parametrize("limit", [None, 100])
def test_a_failed_write_leaves_what_was_there(client, export, tmp_path, limit):
    export(weights(), tmp_path, max_shard_size=limit)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    client.put("model", weights(1) | {"large": torch.ones(1 << 22)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot write .* file too large"):
            client.export("model", tmp_path, max_shard_size=limit)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two things would have the key 'a.b'"),
        ({"w": torch.eye(2).to_sparse()}, "'w' is sparse"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, "'w' is torch.complex128"),
    ],
)
def test_what_the_format_cannot_hold_is_named(export, tmp_path, tree, cause):
    with pytest.raises(CheckpointError, match=cause):
        export(tree, tmp_path / "file", format="safetensors")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "options", [{"max_shard_size": 5}, {"max_shard_size": "big"}, {"metadata": {"step": 1}}]
)
def test_options_are_checked(export, options):
    with pytest.raises(InvalidRequestError):
        export(weights(), **options)


def test_a_replaced_file_keeps_its_permissions(client, tmp_path):
    client.put("model", weights())
    (path := tmp_path / "private.safetensors").touch(0o600)
    client.export("model", path)
    assert path.stat().st_mode & 0o777 == 0o600
