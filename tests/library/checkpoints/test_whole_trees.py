"""A tree goes to a torch file and comes back whole, and a sound file is never called corrupt."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import random
import re
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import shmtensor
from shmtensor import CheckpointError, InvalidRequestError
from shmtensor._tree import allowed


class Step(NamedTuple):
    seen: torch.Tensor
    done: bool


class Phase(enum.Enum):
    WARM_UP = 1


@dataclasses.dataclass
class Progress:
    phase: Phase
    best: torch.Tensor

    class Nested:
        def method(self):
            pass


class Tags(set):
    pass


class PackedWeight(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def nothing_allowed(monkeypatch):
    monkeypatch.setattr(allowed, "_by_name", {})


def training_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2, 4]).state_dict(),
        "generators": [random.getstate(), torch.get_rng_state()],
        "other": (torch.bfloat16, torch.Size([2]), torch.device("cpu"), b"", b"\xff", 1 << 70),
    }


@pytest.mark.parametrize("extra", [None, torch.eye(2).to_sparse()], ids=["read by us", "by torch"])
def test_torch_and_put_checkpoint_both_give_back_a_training_state(client, load, tmp_path, extra):
    client.put("run", state := training_state() | {"extra": extra}, metadata={"run": "a"})
    client.export("run", path := tmp_path / "last.pt", format="torch")
    as_bytes = client.export("run", format="torch")
    for back in (torch.load(path, weights_only=True), load(path), load(as_bytes)):
        assert repr(back) == repr(state)
        assert back["model"]._metadata == state["model"]._metadata
    assert client.info("model").metadata == {"run": "a"}


def test_what_torch_would_refuse_is_plain_for_torch_and_itself_for_us(client, load):
    one = torch.ones(1)
    tree = [Step(one, True), TensorDict({"a": one}, [1]), collections.defaultdict(list)]
    client.put("run", [*tree, np.float64(0.5), one.view(torch.uint8)])
    file = client.export("run", format="torch")
    plain = [(one, True), {"a": one}, {}, 0.5, one.view(torch.uint8)]
    assert repr(torch.load(io.BytesIO(file), weights_only=True)) == repr(plain)
    assert repr(load(file)[:3]) == repr(tree)


def test_allowed_classes_are_saved_as_themselves(client, load, refusal):
    shmtensor.allow_types(Step, Phase, Progress)
    client.put("run", tree := [Step(torch.ones(1), True), Progress(Phase.WARM_UP, torch.ones(2))])
    file = client.export("run", format="torch")
    with torch.serialization.safe_globals([Step, Phase, Progress]):
        assert repr(torch.load(io.BytesIO(file), weights_only=True)) == repr(tree)
    assert repr(load(file)) == repr(tree)
    assert load(file, dtype="bf16")[1].best.dtype == torch.bfloat16
    allowed._by_name.clear()
    assert re.search(r"tree\[0\] is a \S+Step.*allow_types", refusal(file))


def test_a_modules_version_follows_its_renamed_keys(load, tmp_path):
    inner = nn.Sequential(nn.BatchNorm1d(2))
    torch.save(nn.ModuleDict({"module": inner}).state_dict(), tmp_path / "m.pt")
    for options in ({"subtree": "module"}, {"strip_prefix": "module."}):
        assert load(tmp_path / "m.pt", **options)._metadata == inner.state_dict()._metadata


def test_what_a_torch_file_cannot_be_is_refused_and_nothing_is_written(client, tmp_path):
    client.put("run", {"when": np.datetime64("2020-01-01")})
    with pytest.raises(CheckpointError, match=r"tree\['when'\] is of type datetime64"):
        client.export("run", tmp_path, format="torch")
    with pytest.raises(InvalidRequestError, match="omit max_shard_size"):
        client.export("run", tmp_path, format="torch", max_shard_size=1)
    with pytest.raises(InvalidRequestError, match="'safetensors' or 'torch', not 'pt'"):
        client.export("run", tmp_path, format="pt")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("protocol", [2, 4])
def test_weights_load_beside_any_object(load, tmp_path, protocol):
    class Local:
        pass

    objects = [
        *(Progress.Nested(), Progress.Nested, Progress.Nested().method, Local(), lambda: 1),
        *(Tags({1}), functools.partial(print, 1), range(3), slice(1), ValueError("a"), Phase(1)),
        *(datetime.datetime.now(datetime.UTC), decimal.Decimal(1), re.compile("a"), {(1, 2): 3}),
        *(np.rec.array([(1, 2.0)]), np.ma.array([1]), np.array([{}]), np.random.default_rng()),
        *(np.random.RandomState(), np.dtype("f4"), nn.LSTM(1, 1), torch.Generator()),
        collections.defaultdict(Progress.Nested),
    ]
    for each in objects:
        saved = {"model": {"weight": torch.ones(2)}, "other": each}
        torch.save(saved, tmp_path / "last.ckpt", cloudpickle, protocol)
        assert load(tmp_path / "last.ckpt", subtree="model")["weight"].tolist() == [1, 1], each


def test_a_refusal_names_the_class(refusal, tmp_path):
    for value in (torch.ones(1).as_subclass(PackedWeight), Progress.Nested()):
        torch.save({"a": value}, tmp_path / "m.pt")
        assert f"{__name__}.{type(value).__qualname__};" in refusal(tmp_path / "m.pt")
