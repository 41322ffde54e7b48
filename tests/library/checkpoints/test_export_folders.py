"""A folder loads what was last exported into it, and loses nothing else."""

import itertools
import json
import os

import pytest
import torch

from shmtensor import CheckpointError
from tests.library.checkpoints.samples import assert_same, weights
from tests.library.checkpoints.test_folder_choice import KEYS, Model, configure, fill, sharded

WAYS = [{}, {"format": "torch"}, {"max_shard_size": 8}, {"max_shard_size": 16}]


def state(number):
    return {key: torch.full([2], float(number)) for key in KEYS}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("is_model", [False, True])
def test_each_way_follows_every_other(client, load, tmp_path, is_model):
    try:
        os.setxattr(tmp_path, "user.probe", b"")
    except OSError:
        pytest.skip("this file system cannot say which files an export wrote")
    fill(tmp_path, ["model.fp16.safetensors", "optimizer.pt", "training_args.bin"])
    if is_model:
        configure(tmp_path)
    others = contents(tmp_path)
    for number, options in enumerate(itertools.chain(*itertools.product(WAYS, repeat=2))):
        client.put("net", state(number))
        client.export("net", tmp_path, **options)
        assert_same(load(tmp_path), state(number))
        if is_model:
            assert_same(Model.from_pretrained(tmp_path).state_dict(), state(number))
    assert others.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("files", "named", "name", "options"),
    [
        (["model.safetensors"], None, "", {"format": "torch"}),
        (sharded(), None, "", {"format": "torch"}),
        (["model.safetensors"], None, "pytorch_model.bin", {}),
        (["adapter_model.safetensors"], None, "adapter_model.bin", {}),
        (["new.safetensors"], "new.safetensors", "", {}),
        (["model.safetensors"], "model.safetensors", "", {"max_shard_size": 8}),
        (["model_index.json", "unet/model.safetensors"], None, "", {}),
        (["adapter_config.json", "adapter_model.safetensors"], None, "", {}),
        (["sharded/shard-00001-model-00001-of-00001.safetensors"], None, "", {"max_shard_size": 8}),
    ],
)
def test_an_export_that_others_files_would_hide_is_refused(
    client, tmp_path, files, named, name, options
):
    fill(tmp_path, files)
    configure(tmp_path, named)
    before = contents(tmp_path)
    client.put("net", state(9))
    with pytest.raises(CheckpointError, match="its folder"):
        client.export("net", tmp_path / name, **options)
    assert contents(tmp_path) == before


def test_another_entrys_export_is_not_removed(client, load, tmp_path):
    client.put("net", weights())
    client.put("optimizer", {"step": 1})
    client.export("net", tmp_path)
    with pytest.raises(CheckpointError, match=r"would still load 'model\.safetensors'"):
        client.export("optimizer", tmp_path)
    client.export("optimizer", tmp_path / "model.pt")
    assert_same(load(tmp_path), weights())


def test_a_diffusers_model_gets_its_librarys_name(client, load, tmp_path):
    fill(tmp_path, ["diffusion_pytorch_model.safetensors"])
    (tmp_path / "config.json").write_text(json.dumps({"_diffusers_version": "0.35.0"}))
    for number, limit in enumerate((8, None), 5):
        client.put("net", state(number))
        client.export("net", tmp_path, max_shard_size=limit)
        assert_same(load(tmp_path), state(number))
    assert sorted(os.listdir(tmp_path)) == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_transformers_finds_a_sharded_variant(client, tmp_path):
    configure(tmp_path)
    for number, limit in enumerate((None, 8, None)):
        client.put("net", state(number))
        client.export("net", tmp_path / "model.ema.safetensors", max_shard_size=limit)
        assert_same(Model.from_pretrained(tmp_path, variant="ema").state_dict(), state(number))
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.ema.safetensors"]
