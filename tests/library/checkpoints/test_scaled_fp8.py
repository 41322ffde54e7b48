"""`dtype=` leaves scaled FP8 codes and their scales as they are, and casts the rest."""

import pytest
import safetensors.torch
import torch
from torch import nn

from shmtensor import InvalidRequestError
from tests.library.checkpoints.samples import assert_same, cast

CODES = torch.linspace(-448, 448, 16).view(4, 4).to(torch.float8_e4m3fn)
SCALE = torch.tensor([1.2345678e-4])
BYTES = torch.ones(4, 2, dtype=torch.uint8)
SCHEMES = {
    "DeepSeek, transformers": {"a.weight": CODES, "a.weight_scale_inv": SCALE},
    "DeepSeek's own": {"a.weight": CODES, "a.scale": SCALE},
    "experts": {"e.down_proj": CODES, "e.down_proj_scale_inv": SCALE},
    "compressed-tensors": {
        "a.q.weight": CODES,
        "a.q.weight_scale": SCALE,
        "a.q.weight_zero_point": CODES[0],
        "a.q.input_scale": SCALE,
        "a.k_scale": SCALE,
    },
    "ComfyUI": {"a.weight": CODES, "a.scale_weight": SCALE, "scaled_fp8": CODES[0]},
    "Mistral": {"a.weight": CODES, "a.qscale_weight": SCALE, "a.qscale_act": SCALE},
    "quanto": {"a.weight._data": CODES, "a.weight._scale": SCALE, "a.output_scale": SCALE},
    "torchao": {"a._weight_qdata": CODES, "a._weight_scale": SCALE},
    "TensorRT-LLM": {"a.weight": CODES, "a.weights_scaling_factor": SCALE},
    "ModelOpt": {"a.weight": CODES, "a.weight_quantizer._amax": SCALE},
    "NVFP4": {"a.weight": BYTES, "a.weight_scale": CODES, "a.weight_scale_2": SCALE},
    "a dict of scales": {"weights.a.weight": CODES, "scales.a.weight": SCALE},
    "no layer": {"w": CODES, "W_Scale": SCALE},
}
ORDINARY = {"a.bias": SCALE, "norm.scale": SCALE, "logit_scale": SCALE, "plain.weight": CODES}


def copies(state):
    return {key: tensor.clone() for key, tensor in state.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_naming_scheme(client, load, scheme):
    state = copies(SCHEMES[scheme] | ORDINARY)
    expected = SCHEMES[scheme] | cast(ORDINARY, torch.bfloat16)
    assert_same(load(safetensors.torch.save(state), dtype="bf16"), expected)
    client.update("model", state, dtype="bf16")
    assert_same(client.get("model"), expected)


def test_fp8_with_no_scale_is_cast(load):
    state = {"a.weight": CODES, "a.norm.scale": CODES[0], "a.scale_shift_table": SCALE}
    file = safetensors.torch.save(copies(state))
    assert_same(load(file, dtype="bf16"), cast(state, torch.bfloat16))


@pytest.mark.parametrize("extra", [None, torch.eye(2).to_sparse()], ids=["read by us", "by torch"])
def test_a_scale_counts_outside_the_subtree(load, tmp_path, extra):
    tree = {"weights": {"a": CODES, "b": SCALE.clone()}, "scales": {"a": SCALE}, "extra": extra}
    torch.save(tree, tmp_path / "file")
    found = load(tmp_path / "file", dtype="bf16", subtree="weights")
    assert_same(found, {"a": CODES, "b": SCALE.bfloat16()})


def test_a_module(client):
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(CODES.clone(), requires_grad=False)
    layer.register_buffer("weight_scale", SCALE.clone())
    client.put_module("model", layer, dtype="bf16")
    expected = {"weight": CODES, "weight_scale": SCALE, "bias": layer.bias.bfloat16()}
    assert_same(client.get("model"), expected)

    client.update("model", layer, dtype="bf16")
    layer.weight = torch.nn.Parameter(CODES.bfloat16() * 2)
    with pytest.raises(InvalidRequestError, match=r"weight is torch\.float8.* in the entry"):
        client.update("model", layer)
    assert_same(client.get("model"), expected)


@pytest.mark.parametrize("key", ["a.weight", "a.scale"])
def test_an_update_of_one_half_of_a_pair(client, key):
    client.put("model", state := SCHEMES["DeepSeek's own"])
    client.update("model", {key: state[key]}, dtype="bf16")
    assert_same(client.get("model"), state)
