"""Classes beyond dict, list and tuple come back as themselves, or are refused by their path."""

import collections
import dataclasses
import enum
import pickle
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn
from torch.optim import lr_scheduler

import shmtensor
from shmtensor import InvalidRequestError
from shmtensor._tree import allowed
from shmtensor._tree.labels import Label, Labelled


class Step(NamedTuple):
    observation: torch.Tensor
    done: bool


class Colour(enum.IntFlag):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Scaled:
    values: torch.Tensor
    colour: Colour
    scale: float = 1.0

    def __post_init__(self):
        object.__setattr__(self, "scale", self.scale * 2)


@pytest.fixture(autouse=True)
def nothing_allowed(monkeypatch):
    monkeypatch.setattr(allowed, "_by_name", {})


def through(client, tree, **options):
    client.put("tree", tree)
    return client.get("tree", **options)


VALUES = [
    collections.OrderedDict(b=1, a=collections.OrderedDict()),
    collections.Counter({30: 2, 10: 1}),
    collections.defaultdict(list, a=[1]),
    torch.Size([2, 3]),
    torch.bfloat16,
    torch.int4,
    torch.device("cuda", 1),
    torch.per_channel_affine,
    torch.channels_last,
]


@pytest.mark.parametrize("value", VALUES, ids=str)
def test_it_comes_back_as_itself_anywhere_in_a_tree(client, value):
    assert repr(through(client, value)) == repr(value)
    tree = {"a": [0, (value, {3: value})], "b": Step(value, True)}
    assert repr(through(client, tree)["a"]) == repr(tree["a"])
    assert repr(client.get("tree", keys=["b"])["b"].observation) == repr(value)


def test_a_reader_of_numpy_gets_plain_values_for_those_of_torch(daemon, client, run):
    client.put("tree", [torch.int8, torch.Size([1]), TensorDict({"a": torch.ones(1)}, [1])])
    code = "say(client.get('tree', framework='numpy'), 'torch' in sys.modules)"
    expected = "['torch.int8', (1,), {'a': array([1.], dtype=float32)}] False"
    assert run(daemon, code).finish() == expected


def test_training_resumes_bit_for_bit(client):
    def start():
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)
        stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 3])]
        scheduler = lr_scheduler.SequentialLR(optimizer, stages, [3])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(steps, model, optimizer, scheduler):
        for _ in range(steps):
            inputs = torch.randn(6, 4) * random.gauss() + np.random.standard_normal()
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()
            scheduler.step()

    first = start()
    train(2, **first)
    states = {key: each.state_dict() for key, each in first.items()}
    generators = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    client.put("run", states | {"generators": generators, "step": 2})
    train(6, **first)

    for _ in range(2):  # the first resumption must not have changed the entry
        saved, second = client.get("run"), start()
        assert saved["model"]._metadata == states["model"]._metadata
        for key, each in second.items():
            each.load_state_dict(saved[key])
        restore = [random.setstate, np.random.set_state, torch.set_rng_state]
        for set_state, state in zip(restore, saved["generators"], strict=True):
            set_state(state)
        train(8 - saved["step"], **second)
        weights = [run["model"].state_dict().values() for run in (first, second)]
        assert all(map(torch.equal, *weights))


def test_a_named_tuple_keeps_its_fields_and_if_allowed_its_class(client):
    step = through(client, Step(torch.ones(1), True))
    assert (type(step) is Step, step._fields, step.done) == (False, Step._fields, True)
    assert pickle.loads(pickle.dumps(step)).done
    client.put("again", step)
    shmtensor.allow_types(Step)
    assert type(client.get("tree")) is type(client.get("again")) is Step
    assert through(client, torch.arange(3).max(0)).indices == 2


def test_enums_and_dataclasses_must_be_allowed_on_both_sides(client):
    tree = {"a": [Scaled(torch.ones(2), Colour.RED | Colour.BLUE)]}
    refusal = r"tree\['a'\]\[0\].*test_node_types\.%s.*allow_types"
    with pytest.raises(InvalidRequestError, match=refusal % "Scaled"):
        client.put("tree", tree)
    shmtensor.allow_types(Scaled, Colour)
    (got,) = through(client, tree)["a"]
    assert (type(got), got.colour, got.scale) == (Scaled, Colour.RED | Colour.BLUE, 2)
    assert shmtensor.unshared(got) == []
    assert shmtensor.unshared(tree) == ["a.0.values"]
    del got
    allowed._by_name.clear()
    with pytest.raises(InvalidRequestError, match=refusal % "Colour"):
        client.get("tree")


def test_a_reader_imports_nothing_that_a_manifest_names(daemon, client, run):
    shmtensor.allow_types(Colour)
    client.put("tree", Colour.RED)
    code = """
        try:
            client.get("tree", framework="numpy")
        except shmtensor.InvalidRequestError:
            say([name for name in sys.modules if name.startswith("tests")])
    """
    assert run(daemon, code).finish() == "[]"


@pytest.mark.parametrize("value", [dict, print, Colour.RED, torch.Tensor])
def test_allow_types_takes_only_what_it_can_rebuild(value):
    with pytest.raises(InvalidRequestError, match="none of those classes"):
        shmtensor.allow_types(value)


def rollout():
    fields = {"seen": torch.randn(4, 3), "next": {"reward": torch.ones(4)}, "env": "pong"}
    return TensorDict(fields, [4], device="cpu", names=["time"])


def test_a_tensordict_keeps_its_batch_size_names_and_other_data(client):
    got = through(client, sent := rollout())
    assert repr(got) == repr(sent)
    assert (got.names, got["env"], got["next"].batch_size) == (["time"], "pong", (4,))
    assert torch.equal(got[1:]["seen"], sent["seen"][1:])
    assert shmtensor.unshared(got) == []
    assert shmtensor.unshared({"a": sent}) == ["a.seen", "a.next.reward"]


def with_attribute(value):
    tree = collections.OrderedDict()
    tree.extra = value
    return tree


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1, 2}, "set"),
        (collections.deque([1], maxlen=2), "deque"),
        (with_attribute(print), "attributes include a builtin"),
        (with_attribute(torch.ones(1)), "attributes include a Tensor"),
        (lazy_stack([TensorDict({"a": torch.ones(n)}) for n in (1, 2)]), "LazyStacked.*to_dict"),
    ],
)
def test_what_would_lose_its_meaning_is_refused_by_its_path(client, value, cause):
    with pytest.raises(InvalidRequestError, match=rf"tree\['a'\]\[0\]: .*{cause}"):
        client.put("tree", {"a": [value]})
    assert client.list(all=True) == []


def test_a_default_that_cannot_travel_is_not_dropped_in_silence(client):
    with pytest.warns(UserWarning, match=r"tree\['a'\] is a defaultdict"):
        assert through(client, {"a": collections.defaultdict(lambda: 1)}) == {"a": {}}


def test_an_update_keeps_the_types_that_it_does_not_replace(client):
    model = nn.BatchNorm1d(2).state_dict()
    tree = {"model": model, "dtype": torch.int8, "size": torch.Size([1]), "step": Step(1, False)}
    client.put("tree", tree | {"rollout": rollout()})
    changes = {"model": {"bias": torch.ones(2)}, "dtype": "int8", "step": {1: True}}
    client.update("tree", changes | {"rollout": {"seen": torch.zeros(4)}, "new": torch.uint8})
    got = client.get("tree")
    assert (got["model"]._metadata, got["model"]["bias"].sum()) == (model._metadata, 2)
    assert (got["dtype"], got["size"].numel(), got["new"]) == ("int8", 1, torch.uint8)
    assert (got["step"].done, got["rollout"][0]["seen"]) == (True, 0)

    other = collections.namedtuple("Other", "left right")(1, 2)
    client.update("tree", {"step": other, "rollout": TensorDict({"a": torch.ones(2)}, [2])})
    got = client.get("tree")
    assert (got["step"].right, len(got["rollout"]), [*got["rollout"].keys()]) == (2, 2, ["a"])


def test_an_update_that_readers_could_not_rebuild_is_refused(client):
    client.put("tree", rollout())
    with pytest.raises(InvalidRequestError, match=r"tree\['seen'\].*pass a whole TensorDict"):
        client.update("tree", {"seen": torch.ones(5)})
    assert client.info("tree").version == 1


@pytest.mark.parametrize(
    ("label", "cause"),
    [(Label("future"), "'future'.*upgrade"), (Label("namedtuple", b"\xc1"), "cannot be rebuilt")],
)
def test_a_label_that_cannot_be_read_names_its_place(client, label, cause):
    with pytest.raises(InvalidRequestError, match=rf"tree\['a'\].*{cause}"):
        through(client, {"a": Labelled((1,), label)})
