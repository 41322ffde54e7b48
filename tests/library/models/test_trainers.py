"""After `update(name, module)`, followers compute what the module computes, or the call raises."""

import contextlib
import copy

import peft
import pytest
import torch
from torch import nn

from shmtensor import InvalidRequestError
from shmtensor._models.torch import comparing

TOKENS = torch.arange(12).reshape(2, 6)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(12, 8)
        self.attend = nn.MultiheadAttention(8, 2)
        self.a = nn.Linear(8, 8)
        self.b = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(8, 3)
        self.register_buffer("gain", torch.ones(3), persistent=False)
        self.eval()

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.attend(x, x, x)[0]
        return self.head(self.norm(self.b(self.a(x).tanh()))) * self.gain


class Tempered(Net):
    temperature = 1.0

    def forward(self, tokens):
        return super().forward(tokens) / self.temperature

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]


def heat(model):
    model.temperature = 3.0


def nudge(*tensors):
    for tensor in tensors:
        tensor.data.add_(torch.randn_like(tensor) / 8)


def config(targets=("a", "b"), **options):
    return peft.LoraConfig(target_modules=list(targets), **{"r": 2, "lora_alpha": 4} | options)


def trained(model):
    nudge(*(each for each in model.parameters() if each.requires_grad))
    return model.eval()


def lora(targets=("a", "b"), base=None, **options):
    return trained(peft.get_peft_model(base or Net(), config(targets, **options)))


def after(model, *steps):
    for step in steps:
        step(model)
    return model


def two(active, **options):
    """A model with the adapters "default" and "other"."""
    model = lora(**options)
    model.add_adapter("other", config(["b"], lora_alpha=6, **options))
    model.base_model.set_adapter(["other"])
    trained(model).base_model.set_adapter(active)
    return model


def disable(model):
    model.base_model.disable_adapter_layers()


def merge(model):
    model.merge_adapter()


def freeze(model):
    model.requires_grad_(False)


def average():
    online = trained(Net())
    ema = torch.optim.swa_utils.AveragedModel(Net())
    ema.update_parameters(online)
    return ema.module.requires_grad_(False)


def with_frozen_layer(model):
    model.head = nn.Sequential(model.head, nn.Linear(3, 3).requires_grad_(False))


def without_bias(model):
    model.b.bias = None


def weight_normed():
    return after(Net(), lambda model: nn.utils.parametrizations.weight_norm(model.a))


def ia3():
    settings = peft.IA3Config(target_modules=["a", "b"], feedforward_modules=["b"])
    return trained(peft.get_peft_model(Net(), settings))


def injected():
    return trained(peft.inject_adapter_in_model(config(), Net()))


def restarted(client, earlier, dtype=torch.float32):
    """A trainer that takes its base from the entry, and loads its adapter on top."""
    model = lora(base=client.bind("w", Net()).to(dtype))
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(earlier))
    return model


def trained_and_frozen():
    return after(trained(Net()), freeze)


# What the followers serve, and the trainers that push in turn. A string is the refusal that the
# trainer before it must get.
TRAINERS = {
    "frozen": (Net, [trained_and_frozen, Net]),
    "an average": (Net, [average]),
    "buffers": (Net, [lambda: after(Net(), lambda net: nudge(net.norm.running_mean, net.gain))]),
    "bf16": (Net, [lambda: trained(Net()).bfloat16(), lambda: lora().bfloat16(), lora]),
    "fp32 to bf16": (lambda: Net().bfloat16(), [lambda: trained(Net()), lora, lora]),
    "extra state": (
        Tempered,
        [lambda: after(Tempered(), heat), lambda: lora(base=Tempered()), Net, "lacks _extra_state"],
    ),
    "new extra state": (Net, [Tempered, "entry lacks _extra_state"]),
    "another layer": (Net, [lambda: after(Net(), with_frozen_layer), "entry lacks head.0"]),
    "one tensor less": (Net, [lambda: after(Net(), without_bias), "module lacks b.bias"]),
    "no values": (Net, [lambda: after(Net(), lambda net: net.a.to("meta")), "meta tensor"]),
    "other layers": (Net, [lora, lambda: lora(["a"]), lambda: lora(["embed", "attend"]), Net]),
    "another alpha": (Net, [lora, lambda: lora(lora_alpha=32), lambda: lora(use_rslora=True)]),
    "patterns": (Net, [lambda: lora(rank_pattern={"a": 4}, alpha_pattern={"b": 9}), lora]),
    "DoRA": (Net, [lambda: lora(use_dora=True), lambda: lora(["b"], use_dora=True)]),
    "biases": (Net, [lambda: lora(bias="all"), lambda: lora(lora_bias=True), lora]),
    "another base": (Net, [lora, lambda: lora(base=Net(seed=1))]),
    "a frozen adapter": (Net, [lambda: after(lora(), freeze)]),
    "IA3, injected": (Net, [ia3, injected]),
    "tokens": (Net, [lambda: lora(trainable_token_indices={"embed": [1, 2]}), lora]),
    "modules_to_save": (
        Net,
        [
            lambda: lora(modules_to_save=["head"]),
            lambda: after(lora(modules_to_save=["head"]), disable),
            lambda: two(["other"], modules_to_save=["head"]),
            lora,
        ],
    ),
    "several": (Net, [lambda: two(["default", "other"]), lambda: two(["other"])]),
    "several DoRAs": (Net, [lambda: two(["default", "other"], use_dora=True), "such as DoRA"]),
    "disabled": (
        Net,
        [lora, lambda: after(lora(), disable), lambda: after(lora(), merge, disable)],
    ),
    "merged": (
        Net,
        [
            lambda: after(lora(), merge),
            lambda: after(trained(lora()), merge),
            lambda: after(lora(use_dora=True), merge),
            lambda: lora().merge_and_unload(),
            lora,
        ],
    ),
    "a computed weight": (weight_normed, [lambda: lora(base=weight_normed()), "is computed"]),
    "PEFT": (lora, [lambda: trained(lora()), lambda: lora(base=Net(seed=1))]),
    "PEFT, DoRA": (
        lambda: lora(use_dora=True, modules_to_save=["head"]),
        [lambda: trained(lora(use_dora=True, modules_to_save=["head"])), lora, "lacks|differs"],
    ),
    "PEFT, another alpha": (lora, [lambda: lora(lora_alpha=32), "scaling.*lora_alpha"]),
    "PEFT, rsLoRA": (lora, [lambda: lora(use_rslora=True), "scaling"]),
    "PEFT, patterns": (lora, [lambda: lora(alpha_pattern={"b": 9}), "b differs in the scaling"]),
    "PEFT, another rank": (lora, [lambda: lora(r=4, lora_alpha=8), "differs in the r of"]),
    "PEFT, a DoRA": (lora, [lambda: lora(use_dora=True), "lacks a.lora_magnitude"]),
    "PEFT, fewer layers": (lora, [lambda: lora(["a"]), "entry lacks b.weight", Net, "lacks"]),
    "PEFT, more layers": (lambda: lora(["a"]), [lora, lambda: lora(["a"])]),
    "PEFT, disabled": (lora, [lambda: after(lora(), disable), "active adapters"]),
    "PEFT, merged": (lora, [lambda: after(lora(), merge), "merged adapters"]),
    "PEFT, an idle adapter more": (
        lora,
        [lambda: trained(two(["default"])), lambda: two(["other"]), "lacks b.lora_A.other"],
    ),
    "PEFT, an idle adapter less": (
        lambda: two(["default"]),
        [lambda: trained(lora()), lambda: two(["other"]), "active adapters"],
    ),
}


@pytest.fixture
def follow(client):
    with contextlib.ExitStack() as followers:
        yield lambda model: followers.enter_context(client.follow_module("w", model))


def assert_computes_the_same(follower, trainer):
    with follower.current() as (model, _), torch.no_grad():
        served = model(TOKENS)
        expected = trainer(TOKENS)
    tolerance = max(1e-5, *(4 * torch.finfo(each.dtype).eps for each in (served, expected)))
    torch.testing.assert_close(served.float(), expected.float(), atol=tolerance, rtol=0)


def assert_refused(client, trainer, reason):
    version = client.info("w").version
    with pytest.raises(InvalidRequestError, match=reason):
        client.update("w", trainer)
    assert client.info("w").version == version


@pytest.mark.parametrize("row", TRAINERS)
def test_followers_compute_what_the_trainer_does_or_the_call_raises(client, follow, row):
    served, steps = TRAINERS[row]
    client.put_module("w", served())
    follower = follow(served())
    for make, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(make, str):
            continue
        trainer = make()
        if isinstance(following, str):
            assert_refused(client, trainer, following)
            continue
        before = copy.deepcopy(trainer.state_dict())
        client.update("w", trainer)
        torch.testing.assert_close(trainer.state_dict(), before, atol=0, rtol=0)
        assert_computes_the_same(follower, trainer)


def test_a_follower_with_another_alpha_says_so_and_the_cure_works(client, follow):
    client.put("w", dict(lora().named_parameters()) | dict(lora().named_buffers()))
    follower = follow(lora())
    trainer = lora(lora_alpha=32)
    for publish in (client.update, client.put_module):
        publish("w", trainer)
        with pytest.raises(InvalidRequestError, match="lora_alpha"):
            follower.refresh()
    client.update("w", trained(trainer))
    assert_computes_the_same(follow(lora(lora_alpha=32)), trainer)


RESTARTS = {
    "as it was": lambda trainer: trainer,
    "trained on": trained,
    "merged": lambda trainer: after(trainer, merge),
    "in bf16": lambda trainer: trainer.bfloat16(),
    "in fp16": lambda trainer: trainer.half(),
    "copied": copy.deepcopy,
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("restart", RESTARTS)
def test_a_restarted_trainer_never_merges_its_adapter_twice(client, follow, restart, dtype):
    client.put_module("base", Net(), dtype=dtype)
    client.clone("base", "w")
    follower = follow(Net())
    first = peft.get_peft_model(client.bind("w", Net()).float(), config())
    client.update("w", first)  # its adapter is still zero
    for _ in range(2):
        client.update("w", trained(first))
    client.update("w", {"head.bias": first.base_model.model.head.bias}, dtype=dtype)
    assert_refused(client, RESTARTS[restart](restarted(client, first)), "twice.*original weights")

    cured = lora(base=client.bind("base", Net()).float())
    client.update("w", RESTARTS[restart](cured))
    assert_computes_the_same(follower, cured)


def test_a_base_from_a_replaced_version_is_refused_and_put_module_accepts_it(client, follow):
    client.put_module("w", Net())
    follower = follow(Net())
    first = lora()
    client.update("w", first)
    second = restarted(client, first)
    base = client.bind("w", Net())
    for later in (trained(first), Net()):
        client.update("w", later)
        assert_refused(client, second, "twice.*put_module")
    client.put_module("w", base)
    stacked = lora(base=base)
    for _ in range(2):
        client.update("w", trained(stacked))
    assert_computes_the_same(follower, stacked)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("earlier", [None, "unloaded", "with its adapter"])
def test_an_adapter_that_the_trainer_merged_and_unloaded_is_not_merged_again(
    client, follow, earlier, dtype
):
    client.put_module("w", Net(), dtype=dtype)
    follower = follow(Net())
    first = lora()
    for _ in range(2 if earlier else 0):
        twin = copy.deepcopy(trained(first))
        client.update("w", twin.merge_and_unload() if earlier == "unloaded" else twin)
    client.update("w", copy.deepcopy(trained(first)).merge_and_unload())
    unloaded = client.bind("w", Net()).float()
    second = restarted(client, first)
    assert_refused(client, second, "twice")
    for weight in (each for each in second.parameters() if each.requires_grad):
        weight.data.add_(torch.randn_like(weight) / 50)
    assert_refused(client, second, "twice")

    for allowed in (lora(base=unloaded), first):
        client.update("w", allowed)
        assert_computes_the_same(follower, allowed)


def test_a_base_from_a_version_that_was_rolled_back_is_refused(client):
    client.put_module("w", Net(), keep=1)
    first = lora()
    client.update("w", first)
    second = restarted(client, first)
    client.rollback("w")
    assert_refused(client, second, "twice")


def test_restoring_the_base_with_a_dict_ends_the_merge(client, follow):
    client.put_module("w", Net())
    client.update("w", lora())
    client.update("w", Net().state_dict())
    trainer = trained(lora(base=client.bind("w", Net())))
    client.update("w", trainer)
    assert_computes_the_same(follow(Net()), trainer)


def test_fsdp1_inside_summon_full_params(client, follow, tmp_path, monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel as Sharded

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    client.put_module("w", Net())
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        trainer = Sharded(lora(), device_id=torch.device("cpu"), use_orig_params=True)
        assert_refused(client, trainer, "summon_full_params")
        with Sharded.summon_full_params(trainer):
            client.update("w", trainer)
    finally:
        torch.distributed.destroy_process_group()
    assert_computes_the_same(follow(Net()), lora())


def wide():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))


def test_an_unloaded_adapter_is_recognised_when_it_has_grown(client):
    client.put_module("w", wide())
    layers = list(map(str, range(8)))
    first = lora(layers, base=wide())
    client.update("w", copy.deepcopy(first).merge_and_unload())
    unloaded = client.bind("w", wide())
    second = lora(layers, base=client.bind("w", wide()))
    peft.set_peft_model_state_dict(second, peft.get_peft_model_state_dict(first))
    for name, weight in second.named_parameters():
        if "lora_B" in name:
            weight.data.mul_(5).add_(torch.randn_like(weight) / 4)
    assert_refused(client, second, "twice")
    torch.manual_seed(1)
    assert client.update("w", lora(layers, base=unloaded)).version == 3


@pytest.mark.parametrize("kind", ["private", "bound", "fp64", "adapted"])
def test_only_what_has_changed_is_copied(client, kind):
    model = wide()
    model[1].weight.data[0, 0] = torch.nan
    client.put_module("w", model)
    first = client.get("w")
    if kind == "bound":
        model = client.bind("w", wide())
    if kind == "adapted":
        model = lora(["3"], base=model)
    else:
        model[3].weight.data[-1, -1] += 1
    used = client.stats().used_bytes
    for _ in range(2):
        client.update("w", model.double() if kind == "fp64" else model)
        assert client.stats().used_bytes - used == first["3.weight"].nbytes
    assert not torch.equal(client.get("w")["3.weight"], first["3.weight"])


def test_a_clean_view_of_the_entry_is_not_read(client, monkeypatch):
    client.put_module("w", wide())
    trainer = client.bind("w", wide())
    client.update("w", {"0.weight": torch.zeros(256, 256)})
    trainer[5].weight.data[100, 100] = 7
    trainer[6].weight.data, trainer[7].weight.data = trainer[7].weight.data, trainer[6].weight.data
    read = []
    pieces = comparing.pieces
    monkeypatch.setattr(comparing, "pieces", lambda *two: read.append(two[0]) or pieces(*two))
    client.update("w", trainer)
    assert list(map(id, read)) == [id(trainer[index].weight) for index in (0, 5, 6, 7)]
    torch.testing.assert_close(client.get("w"), dict(trainer.state_dict()), atol=0, rtol=0)


def test_a_dict_of_modules_answers_for_its_own_parts(client):
    client.put_module("w", {"actor": Net(), "critic": Net()})
    actor = lora()
    client.update("w", {"actor": actor})
    parts = client.bind("w", {"actor": Net(), "critic": Net(seed=1)})
    torch.testing.assert_close(parts["actor"](TOKENS), actor(TOKENS))
    assert torch.equal(parts["critic"](TOKENS), Net()(TOKENS))


def test_an_entry_from_a_stock_file_with_no_prefix_and_an_old_buffer(client, follow):
    import transformers

    def gpt2():
        torch.manual_seed(0)
        settings = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(settings).eval()

    client.put("w", dict(gpt2().transformer.state_dict()) | {"h.0.attn.bias": torch.ones(1, 4, 4)})
    follower = follow(gpt2())
    for trainer in (lora(["c_attn"], gpt2(), fan_in_fan_out=True), trained(gpt2())):
        client.update("w", trainer)
        with follower.current() as (model, _):
            torch.testing.assert_close(model(TOKENS).logits, trainer(TOKENS).logits)
    assert_refused(client, lora(["wte"], gpt2()), "tied in the entry")


def test_views_of_one_buffer_and_sparse_buffers(client):
    model = nn.Module()
    model.register_buffer("whole", torch.zeros(8))
    model.register_buffer("half_of_it", model.whole[:4])
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    client.put_module("w", model)
    model.whole[-1] = 1
    for _ in range(2):
        client.update("w", model)
        torch.testing.assert_close(client.get("w"), dict(model.state_dict()))
        model.sparse = model.sparse * 2


def test_a_quantized_base_is_shared_and_a_change_in_it_is_pushed(client):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = wide()
    quantize_(model, Int8WeightOnlyConfig())
    first = client.put_module("w", model)
    assert client.update("w", model).segments == first.segments
    model[0].weight = model[1].weight
    client.update("w", model)
    inputs = torch.ones(1, 256)
    assert torch.equal(client.bind("w", wide())(inputs), model(inputs))


def test_a_change_in_a_weight_that_stays_private_is_refused(client):
    def quantized(seed):
        return torch.ao.quantization.quantize_dynamic(Net(seed), {"a"})

    client.put_module("w", quantized(0), keep_private=True)
    client.update("w", quantized(0))
    assert_refused(client, quantized(1), "own copy of a._packed_params")
