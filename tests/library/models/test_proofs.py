"""A skeleton becomes the model that a load gives, or else its caller loads."""

import base64
import collections
import enum
import functools
import random
import sys
import threading
import types
import zlib

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

from shmtensor import InvalidRequestError, unshared
from shmtensor._models.torch import proofs
from shmtensor._models.torch.portraits import Trait

X = torch.linspace(1, 2, 4)


class Style(enum.Enum):
    PLAIN = 1
    SHARP = 2


class Settings:
    def __init__(self, shift=0.0):
        self.shift = shift


class Other(Settings):
    pass


class Scorer(nn.Module):
    gain = 1.0

    def __init__(self, settings=None):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.act = nn.Identity()
        self.settings = self.layer.settings = settings or Settings()
        self.temperature = 1.0
        self.norms = torch.rand(3) + 1
        self.after = lambda y: y
        self.lock = threading.Lock()
        self.spare = 0

    def forward(self, x):
        y = self.act(self.layer(x)) / self.norms / self.temperature
        return self.after(y) * self.gain + self.layer.settings.shift


def share(client, change, skeleton=Scorer):
    """The models of two callers, and how many of them have loaded."""
    loads = []

    def load():
        loads.append(1)
        model = Scorer()
        model.layer.load_state_dict({"weight": torch.arange(12.0).view(3, 4), "bias": -X[:3] * 99})
        model.norms = model.layer.weight.detach().norm(dim=1)
        change(model)
        return model.eval()

    models = [
        client.get_or_create_module("m", load, skeleton=skeleton, fingerprint=1) for _ in "ab"
    ]
    assert torch.equal(models[0](X), models[1](X))
    assert (unshared(models), client.info("m").version) == ([], 1)
    return *models, len(loads)


VALUES = [
    *(0.07, -0.0, 1 << 80, None, True, "é" * 999, b"\0", torch.bfloat16, torch.Size([2])),
    *(Style.SHARP, np.float16(2), {1: "a"}, {"a": [1, (2, {3})]}, {(1, 2): [3]}),
    *(collections.OrderedDict(b=1, a=[2]), collections.defaultdict(list, a=[1])),
    *(types.SimpleNamespace(a=1), np.arange(6).reshape(2, 3), torch.eye(3).bfloat16().T[1:]),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_data_that_a_load_sets_is_carried(client, value):
    def change(model):
        model.layer.added = value
        del model.spare

    _, second, loads = share(client, change)
    assert (loads, hasattr(second, "spare")) == (1, False)
    assert (type(second.layer.added), repr(second.layer.added)) == (type(value), repr(value))


def test_an_object_is_changed_in_a_copy_that_all_its_users_get(client):
    common = Settings()
    _, second, loads = share(
        client, lambda model: setattr(model.settings, "shift", 5.0), lambda: Scorer(common)
    )
    assert (loads, second.settings.shift, common.shift) == (1, 5.0, 0.0)
    assert second.settings is second.layer.settings


def test_the_mode_of_a_module_that_is_not_registered_is_carried(client):
    def skeleton():
        model = Scorer()
        model.listed = [nn.Dropout()]
        return model

    _, second, loads = share(
        client, lambda model: setattr(model, "listed", [nn.Dropout().eval()]), skeleton
    )
    assert (loads, second.listed[0].training) == (1, False)


CODE = {
    "after": lambda model: setattr(model, "after", lambda y: y * 2),
    "act": lambda model: setattr(model, "act", nn.ReLU()),
    "layer.<hooks>": lambda model: model.layer.register_forward_hook(lambda *each: each[2] + 1),
    "forward": lambda model: setattr(model, "forward", functools.partial(torch.mul, 3)),
    "layer.settings": lambda model: setattr(model.layer, "settings", Other(2.0)),
    "row": lambda model: setattr(model, "row", model.layer.weight.detach()[0]),
    "stream": lambda model: setattr(model, "stream", (each for each in "ab")),
    "large": lambda model: setattr(model, "large", torch.zeros(5 << 20)),
}


@pytest.mark.parametrize("place", CODE)
def test_for_what_cannot_be_carried_every_caller_loads(client, place, caplog):
    assert share(client, CODE[place])[2] == 2
    assert place in caplog.text
    leases = client.info("m").num_leases
    with pytest.raises(InvalidRequestError, match=f"{place} .*pass the function that loads it"):
        client.get_or_create_module("m", None, skeleton=Scorer)
    assert client.info("m").num_leases <= leases


def test_a_later_skeleton_that_differs_is_not_trusted(client):
    first, _, _ = share(client, lambda _: None)
    _, second, loads = share(client, lambda _: None, lambda: Scorer(Settings(3.0)))
    assert (loads, torch.equal(first(X), second(X))) == (2, True)


def test_a_load_that_changes_the_class_runs_in_each_process(client, monkeypatch):
    def change(_):
        monkeypatch.setattr(Scorer, "gain", 2.0)

    expected = share(client, change)[0](X)
    monkeypatch.setattr(Scorer, "gain", 1.0)  # as in a new process
    model, _, loads = share(client, change)
    assert (loads, torch.equal(model(X), expected)) == (1, True)


def test_a_publisher_with_no_skeleton_serves_a_caller_with_one(client):
    first, _, _ = share(client, lambda model: setattr(model, "temperature", 0.5), None)
    assert torch.equal(client.get_or_create_module("m", None, skeleton=Scorer)(X), first(X))


def test_the_proof_draws_no_numbers(client):
    def skeleton():
        random.random(), np.random.rand()
        return Scorer()

    def draws(name, **options):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        client.get_or_create_module(name, Scorer, fingerprint=1, **options)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws("proved", skeleton=skeleton) == draws("plain")


@pytest.mark.parametrize(
    "node",
    [
        Trait("code", "os.system"),
        Trait("object", "subprocess.Popen"),
        Trait("enum", '["this", "Colour", "RED"]'),
        Trait("array", '["object", [1], "0"]'),
    ],
    ids=lambda node: node.kind,
)
def test_a_manifest_cannot_name_code_or_cause_an_import(node):
    notes = {proofs.NOTE: proofs.note_on(nn.Identity(), None)}
    proof = msgspec.msgpack.decode(zlib.decompress(base64.b64decode(notes[proofs.NOTE])))
    proof["loaded"][2]["added"] = node
    proof["contents"][node.text] = bytes(8)
    notes[proofs.NOTE] = base64.b64encode(zlib.compress(msgspec.msgpack.encode(proof))).decode()
    with pytest.raises(proofs.Mismatch, match="added"):
        proofs.complete(nn.Identity(), notes, exactly=False)
    assert "this" not in sys.modules


class Tables(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("inv_freq", 1e4 ** -torch.linspace(0, 1, 4))
        self.register_buffer("schedule", torch.linspace(0.999, 0.99, 50), persistent=False)
        self.register_buffer("exact", torch.arange(8.0))
        self.register_buffer("mean", torch.tensor([0.1, 0.3] * 4), persistent=False)

    def forward(self, x):
        return super().forward(x - self.mean + self.exact)


@pytest.mark.parametrize("way", ["put", "built", "deployed"])
def test_a_cast_spares_the_buffers_that_need_their_precision(client, way):
    if way != "built":
        client.put_module("m", Tables(), dtype="bf16" if way == "put" else None)
    for _ in range(2):
        model = client.get_or_create_module("m", Tables, dtype="bf16")
    wide = [name for name, each in model.named_buffers() if each.dtype == torch.float32]
    assert (wide, client.info("m").version) == (["inv_freq", "schedule"], 1)
    assert torch.equal(model.schedule, Tables().schedule)
    assert model(torch.ones(8).bfloat16()).dtype == torch.bfloat16
