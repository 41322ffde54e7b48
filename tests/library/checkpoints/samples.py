"""Small models and files, and what it means for two trees to be the same."""

import json
import warnings
import zipfile

import torch
from torch import nn

from tests.harness import torchscript


def assert_same(found, expected):
    """Bit for bit, in any key order."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(bits(found), bits(expected))
    else:
        assert found == expected


def bits(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "embed.weight": torch.randn(7, 5, generator=generator),
        "layers.0.weight": torch.randn(5, 3, generator=generator).half(),
        "layers.0.mask": torch.tensor([True, False, True]),
        "steps": torch.tensor(seed + 2**40),
        "empty": torch.empty(0, 3),
    }


def cast(state, dtype):
    return {
        key: each.to(dtype) if each.is_floating_point() else each for key, each in state.items()
    }


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.body = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 10)
        self.head.weight = self.embed.weight
        self.not_state = torch.ones(4)

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)) * self.not_state)


def save_script(path, make, **options):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        module = make()
        torchscript().save(module, path, **options)
    return module


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


class Calls:
    """Unpickling this calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
