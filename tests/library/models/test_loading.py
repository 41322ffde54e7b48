"""Extra state, load hooks, a worker's mode, and the keys of a stock checkpoint."""

import numpy as np
import pytest
import torch
from torch import nn

from shmtensor import InvalidRequestError, unshared
from shmtensor._entries import read
from shmtensor._models.torch import extra_state
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.needs import Needs, why_not
from shmtensor._wire.commands import Get

X = torch.ones(2, 4)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale

    def refresh(self, *_):
        self.scale = 1 / self.weight.norm().item()


class ByState(Scaled):
    def get_extra_state(self):
        return {"scale": torch.tensor(self.scale, dtype=torch.float64), "unit": ("m", 1)}

    def set_extra_state(self, state):
        assert (state["unit"], state["scale"].dtype) == (("m", 1), torch.float64)
        self.scale = state["scale"].item()


class ByOverride(Scaled):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.refresh()


def with_hook(register, hook):
    module = Scaled()
    getattr(module, f"register_{register}_hook")(hook)
    return module


def from_the_state(module, state, prefix, *_):
    module.scale = 1 / state[f"{prefix}weight"].norm().item()


def copy_equal_values(module, _):
    module.weight.data = module.weight.data.clone()
    module.bias.clamp_(-9, 9)
    module.refresh()


HONOURED = {
    "extra state": ByState,
    "override": ByOverride,
    "post": lambda: with_hook("load_state_dict_post", Scaled.refresh),
    "pre": lambda: with_hook("load_state_dict_pre", from_the_state),
    "equal values": lambda: with_hook("load_state_dict_post", copy_equal_values),
}


@pytest.mark.parametrize("kind", HONOURED)
def test_a_module_computes_as_after_load_state_dict(client, kind):
    def make():
        return nn.Sequential(HONOURED[kind](), nn.BatchNorm1d(2)).eval()

    def trained():
        model = make()
        model[0].refresh()
        return model

    source = trained()
    client.put_module("m", source)
    follower = client.follow_module("m", make())
    for model in (
        client.bind("m", make()),
        client.get_or_create_module("m", None, skeleton=make),
        client.get_or_create_module("m", make),
    ):
        assert (torch.equal(model(X), source(X)), unshared(model)) == (True, [])
    with follower.current() as (model, _):
        client.put_module("m", second := trained())
        follower.refresh()
        assert torch.equal(model(X), source(X))
    with follower.current() as (model, _):
        assert torch.equal(model(X), second(X))


def double_the_state(module, state, prefix, *_):
    module.scale = 5
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


def double_in_place(module, _):
    module.weight.data.mul_(2)


def double_by_assignment(module, _):
    module.weight.data = module.weight.data * 2


def fail(module, _):
    module.scale = 5
    raise KeyError("oh")


def save_the_scale(module, state, prefix, _):
    state[f"{prefix}scale"] = module.scale


@pytest.mark.parametrize(
    ("register", "hook", "cause"),
    [
        ("load_state_dict_pre", double_the_state, "change weight"),
        ("load_state_dict_post", double_in_place, "change weight"),
        ("load_state_dict_post", double_by_assignment, "change weight"),
        ("load_state_dict_post", fail, r"raised KeyError\('oh'\)"),
        ("state_dict_post", save_the_scale, "add or change scale"),
    ],
)
def test_code_that_cannot_be_honoured_is_refused_and_changes_nothing(client, register, hook, cause):
    client.put_module("m", Scaled())
    model = with_hook(register, hook)
    weight = model.weight
    before = model(X)
    for call in (client.bind, client.follow_module):
        with pytest.raises(InvalidRequestError, match=cause):
            call("m", model)
        assert torch.equal(model(X), before)
        assert (model.weight is weight, unshared(model)) == (True, ["weight", "bias"])


def test_state_that_an_entry_cannot_hold_or_lacks_is_refused(client):
    with pytest.raises(InvalidRequestError, match="add or change scale"):
        client.put_module("m", with_hook("state_dict_post", save_the_scale))
    for state, cause in [(object(), "_extra_state"), ([np.ones(1)], "NumPy array")]:
        model = ByState()
        model.get_extra_state = lambda state=state: state
        with pytest.raises(InvalidRequestError, match=cause):
            client.put_module("m", model)
    client.put_module("m", Scaled())
    with pytest.raises(InvalidRequestError, match="the entry lacks _extra_state"):
        client.bind("m", ByState())
    client.put_module("m", ByState())
    with pytest.raises(InvalidRequestError, match="the module lacks _extra_state"):
        client.bind("m", Scaled())


def test_extra_state_is_not_cast_and_can_be_updated(client):
    source = ByState()
    client.put_module("m", source, dtype="bf16")
    source.scale = 0.1
    client.update("m", extra_state.changes(source, client.get("m")))
    assert client.bind("m", ByState()).scale == 0.1
    assert client.get_or_create_module("m", None, skeleton=ByState, dtype="float16").scale == 0.1
    with pytest.raises(InvalidRequestError, match="other keys"):
        extra_state.changes(source, {"_extra_state": {"gone": 1}})


def test_callers_that_each_load_share_a_version_with_extra_state(client):
    for _ in range(2):
        client.get_or_create_module("m", ByState, fingerprint="f")
    assert client.info("m").version == 1


def test_a_follower_serves_on_when_its_hook_refuses_a_version(client):
    def refresh(module, _):
        module.refresh()
        assert module.bias[0] < 9

    client.put_module("m", source := Scaled())
    source.refresh()
    follower = client.follow_module("m", with_hook("load_state_dict_post", refresh))
    with follower.current():
        client.update("m", {"weight": torch.ones(2, 4), "bias": torch.full((2,), 9.0)})
        follower.refresh()
    assert "AssertionError" in str(follower.error)
    with follower.current() as (model, entry):
        assert (entry.version, torch.equal(model(X), source(X))) == (1, True)


class Resetting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 2), nn.Dropout())
        self.train()  # which is no choice of the worker's


@pytest.mark.parametrize("is_deployed", [False, True])
@pytest.mark.parametrize("theirs", [False, True])
@pytest.mark.parametrize("own", [False, True, None])
def test_a_workers_own_mode_stands(client, is_deployed, theirs, own):
    def skeleton():
        return Resetting() if own is None else Resetting().train(own)

    if is_deployed:
        client.put_module("m", Resetting().train(theirs))
    else:
        client.get_or_create_module("m", lambda: Resetting().train(theirs))
    model = client.get_or_create_module("m", None, skeleton=skeleton)
    expected = theirs and not is_deployed if own is None else own
    assert {each.training for each in model.modules()} == {expected}


def refusal(client, follower):
    """What can be told without the module. The follower itself must then find the same."""
    grant = read.acquire(client.connection, Get("m"))
    told = why_not(Needs.decode(follower._needs), Manifest.decode(grant.reply.manifest))
    if told is None:
        follower.refresh()
    else:
        with pytest.raises(InvalidRequestError) as caught:
            follower.refresh()
        assert told in str(caught.value)
    return told


class Headed(nn.Module):
    base_model_prefix = "base"
    _keys_to_ignore_on_load_unexpected = ("mask",)

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(2, 2)
        self.head = nn.Linear(2, 2, bias=False)
        self.head.weight = self.base.weight
        self.register_buffer("table", torch.ones(1), persistent=False)


W = torch.ones(2, 2)
B = torch.ones(2)


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"base.weight": W, "base.bias": B}, None),
        ({"weight": W, "bias": B, "mask": B}, None),
        ({"_orig_mod.head.weight": W, "base.bias": B}, None),
        ({"weight": W}, "the entry lacks base.bias"),
        ({"bias": B}, "the entry lacks base.weight, head.weight"),
        ({"weight": W, "bias": B, "more": B}, "the module lacks more"),
        ({"weight": W, "bias": B, "base.bias": B}, "the module lacks bias"),
        ({"weight": W, "bias": W}, "(2,) in the module, (2, 2) in the entry"),
        ({"weight": W.half(), "bias": B}, "was float32 and is now float16"),
        ({"weight": W, "bias": B, "step": 1}, "not a flat dict"),
        ([W], "not a flat dict"),
    ],
)
def test_a_followers_needs_tell_what_it_will_refuse(client, tree, cause):
    client.put_module("m", Headed())
    follower = client.follow_module("m", Headed())
    client.put("m", tree)
    told = refusal(client, follower)
    assert told is None if cause is None else cause in told


@pytest.mark.slow
@torch.no_grad()
def test_the_stock_distilgpt2_file_deploys_to_its_own_model(daemon, client):
    import huggingface_hub
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    plain = AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.tensor([[15496, 11, 616, 3290]])

    def make():
        return AutoModelForCausalLM.from_config(plain.config).eval()

    def assert_equal(model):
        expected = plain.state_dict()
        assert all(torch.equal(each, expected[key]) for key, each in model.state_dict().items())
        assert torch.equal(model(tokens).logits, plain(tokens).logits)
        assert (model.lm_head.weight is model.transformer.wte.weight, unshared(model)) == (True, [])

    daemon.ctl("load", "stock", huggingface_hub.hf_hub_download(name, "model.safetensors"))
    assert_equal(client.bind("stock", make()))
    client.put_module("m", model := make())
    follower = client.follow_module("m", model)
    client.clone("stock", "m")
    assert refusal(client, follower) is None
    assert_equal(model)
    bare = {key.removeprefix("transformer."): each for key, each in client.get("stock").items()}
    client.put("m", bare)
    assert refusal(client, follower) is None
    assert_equal(model)
    del bare["h.3.attn.c_attn.bias"]  # which the pattern of the dropped buffers matches too
    client.put("m", bare)
    assert "lacks transformer.h.3.attn.c_attn.bias" in refusal(client, follower)
