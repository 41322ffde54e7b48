"""Whole models on a GPU: they compute what plain torch does, and write only to their own memory."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import shmtensor
from shmtensor import InvalidRequestError, unshared
from shmtensor._models.torch import modules

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
    config = hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return hf.LlamaForCausalLM(config).eval()


def gpt2():
    config = hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=64, n_positions=16)
    return hf.GPT2LMHeadModel(config).eval()


def normed():
    return nn.Sequential(nn.Embedding(64, 4), nn.Flatten(0, 1), nn.BatchNorm1d(4), nn.Linear(4, 2))


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def output(model):
    result = model(torch.arange(6, device="cuda").view(1, 6))
    return getattr(result, "logits", result)


def assert_runs_alike(model, plain):
    for _ in range(2):
        assert torch.equal(output(model), output(plain))
    tensors = modules.named_tensors(model)
    assert all(each.is_cuda for each in tensors.values())
    torch.testing.assert_close(tensors, modules.named_tensors(plain), atol=0, rtol=0)


def buffers_of(model):
    return [name for name, _ in model.named_buffers()]


def train(model, parameters, kind=torch.optim.AdamW):
    optimizer = kind(parameters, lr=0.1)

    def loss():
        optimizer.zero_grad()
        value = output(model).square().mean()
        value.backward()
        return value

    for _ in range(2):
        optimizer.step(loss)


def with_adapter(base):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return seeded(lambda: peft.get_peft_model(base, config))


@pytest.mark.parametrize("build", [llama, gpt2, normed])
def test_each_way_to_a_model_gives_the_bits_of_plain_torch(client, build, strategy):
    options = {"device": "cuda", "strategy": strategy}
    assert client.put_module("put", seeded(build), **options).strategy == strategy
    models = [client.bind("put", seeded(build, 1))]
    for name, skeleton in {"loaded": None, "skeleton": build}.items():
        for _ in range(2):
            model = client.get_or_create_module(
                name, lambda: seeded(build), skeleton=skeleton, **options
            )
        assert (client.info(name).strategy, client.info(name).version) == (strategy, 1)
        models.append(model)
    for model in models:
        assert_runs_alike(model, seeded(build).cuda())
        assert unshared(model) == (buffers_of(model) if strategy == "cuda_vmm" else [])


@pytest.mark.parametrize("build", [llama, gpt2, normed])
def test_a_follower_computes_what_its_trainer_does(client, build, strategy):
    trainer = seeded(build).cuda()
    client.put_module("w", trainer, strategy=strategy)
    with client.follow_module("w", seeded(build, 1)) as follower:
        for _ in range(2):
            train(trainer, trainer.parameters())
            entry = client.update("w", trainer)
            with follower.current() as (model, seen):
                assert (seen.version, seen.strategy) == (entry.version, strategy)
                assert_runs_alike(model, trainer)


def test_a_follower_serves_through_a_crash_of_the_daemon(daemon, client):
    trainer = seeded(normed).cuda()
    client.put_module("w", trainer)
    with client.follow_module("w", normed()) as follower:
        with follower.current() as (model, _):
            daemon.crash()
            assert_runs_alike(model, trainer)
        train(trainer, trainer.parameters())
        client.update("w", trainer)
        follower.refresh(min_version=2)
        with follower.current() as (model, _):
            assert_runs_alike(model, trainer)


@pytest.mark.parametrize("build", [llama, gpt2])
def test_from_pretrained_gives_the_bits_of_a_plain_load(client, tmp_path, build, strategy):
    build().save_pretrained(tmp_path)
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda:0")
    for _ in range(2):
        model = shmtensor.hf.from_pretrained(
            hf.AutoModelForCausalLM, tmp_path, client=client, device_map="cuda:0", strategy=strategy
        )
        assert_runs_alike(model, plain)
        assert unshared(model) == (buffers_of(model) if strategy == "cuda_vmm" else [])
    assert [(each.strategy, each.version) for each in client.list()] == [(strategy, 1)]


def test_writable_weights_have_an_entry_of_their_own(client, tmp_path):
    gpt2().save_pretrained(tmp_path)
    for strategy in ("cuda_ipc", None):
        shmtensor.hf.from_pretrained(
            hf.GPT2LMHeadModel, tmp_path, client=client, device="cuda", strategy=strategy
        )
    assert {each.strategy for each in client.list()} == {"cuda_vmm", "cuda_ipc"}


def test_torchao_weights_stay_shared(client, strategy):
    quantization = pytest.importorskip("torchao.quantization")
    plain = seeded(llama).cuda()
    quantization.quantize_(plain, quantization.Int8WeightOnlyConfig())
    client.put_module("w", plain, strategy=strategy)
    model = client.bind("w", llama())
    assert torch.equal(output(model), output(plain))
    assert unshared(dict(model.named_parameters())) == []
    if strategy == "cuda_vmm":
        with pytest.raises(InvalidRequestError, match="read-only"):
            model.lm_head.load_state_dict(plain.lm_head.state_dict())
        with pytest.raises(InvalidRequestError, match="read-only"), torch.no_grad():
            model.lm_head.weight.copy_(plain.lm_head.weight)


def test_the_buffers_that_a_checkpoint_lacks_follow_the_weights_to_the_gpu(client, tmp_path):
    seeded(llama).save_pretrained(tmp_path)
    client.put_checkpoint("w", tmp_path, device="cuda")
    assert_runs_alike(client.bind("w", llama()), seeded(llama).cuda())


def test_a_view_of_a_parameter_follows_it_though_the_entry_has_it_on_the_host(client):
    model = nn.Linear(2, 2, bias=False)
    model.register_buffer("row", model.weight.detach()[1])
    client.put("w", {"weight": model.weight.detach().cuda(), "row": model.row.clone()})
    client.bind("w", model)
    assert model.row.is_set_to(model.weight[1])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 4, max_norm=0.5)
        self.new = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.old = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.rnn = nn.RNN(4, 4)
        self.head = nn.Linear(4, 64, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("qweight", torch.ones(4, dtype=torch.int8))
        self.register_buffer("cache", torch.zeros(3, 4, dtype=torch.int8))
        self.register_buffer("last_row", self.cache[2])
        self.register_buffer("first_input", self.rnn.weight_ih_l0.detach()[0])
        self.middle_row = self.cache[1]

    def forward(self, tokens):
        self.cache += self.qweight
        hidden = self.old(self.new(self.embedding(tokens))) + self.first_input
        return self.head(hidden + self.last_row + self.middle_row)


def test_what_a_model_changes_as_it_runs_is_private_and_the_rest_is_shared(client):
    client.put_module("w", seeded(Stateful), device="cuda")
    before = {name: each.clone() for name, each in client.get("w").items()}
    model = client.bind("w", Stateful())
    plain = seeded(Stateful).cuda()
    plain.last_row = plain.cache[2]
    plain.middle_row = plain.cache[1]
    assert_runs_alike(model, plain)
    vectors = [name for name in buffers_of(model) if name.endswith(("_u", "_v"))]
    expected = {"embedding.weight", "head.weight", "cache", "last_row", *vectors}
    assert set(unshared(model)) == expected
    model.rnn.flatten_parameters()
    torch.testing.assert_close(client.get("w"), before, atol=0, rtol=0)


def test_a_model_that_rescales_its_parameters_as_it_runs(client):
    def rwkv():
        config = hf.RwkvConfig(vocab_size=64, hidden_size=8, num_hidden_layers=2, rescale_every=1)
        return hf.RwkvForCausalLM(config).eval()

    client.put_module("w", seeded(rwkv), device="cuda")
    assert_runs_alike(client.bind("w", rwkv()), seeded(rwkv).cuda())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS])
def test_a_step_is_refused_and_the_cure_works(client, kind):
    client.put_module("w", seeded(normed), device="cuda")
    model = client.bind("w", normed())
    with pytest.raises(InvalidRequestError, match=r"step\(\) would write.*p\.data\.clone\(\)"):
        train(model, model.parameters(), kind)
    for p in model.parameters():
        p.data = p.data.clone()
    plain = seeded(normed).cuda()
    for each in (model, plain):
        train(each, each.parameters(), kind)
    assert_runs_alike(model, plain)


def test_a_compiled_step_is_refused_too(client):
    client.put_module("w", normed(), device="cuda")
    optimizer = torch.optim.SGD(client.bind("w", normed()).parameters())
    with pytest.raises(InvalidRequestError, match="would write"):
        torch.compile(optimizer.step, backend="eager")()


def test_a_step_on_writable_weights_reaches_the_entry(client):
    client.put_module("w", normed(), device="cuda", strategy="cuda_ipc")
    model = client.bind("w", normed())
    before = model[3].weight.clone()
    train(model, model.parameters())
    assert not torch.equal(client.get("w")["3.weight"], before)


def test_load_state_dict_is_refused_and_the_cure_works(client):
    client.put_module("w", seeded(normed), device="cuda")
    model = client.bind("w", normed())
    other = seeded(normed, 1).cuda()
    output(other)
    with pytest.raises(InvalidRequestError, match=r"load_state_dict\(\) would write.*deepcopy"):
        model.load_state_dict(other.state_dict())
    assert_runs_alike(model, seeded(normed).cuda())
    model.load_state_dict(dict(other.named_buffers()), strict=False)
    private = copy.deepcopy(model)
    private.load_state_dict(other.state_dict())
    assert_runs_alike(private, other)


def test_a_model_may_load_its_own_state_dict(client):
    client.put_module("w", seeded(normed), device="cuda")
    model = client.bind("w", normed())
    model.load_state_dict(model.state_dict())
    assert_runs_alike(model, seeded(normed).cuda())
    assert unshared(model) == buffers_of(model)


@pytest.mark.parametrize(
    "write", [nn.init.normal_, nn.init.zeros_, lambda p: p.data[0].lerp_(p.data[1], 0.5)]
)
def test_any_other_write_is_refused_and_the_cure_works(client, write):
    client.put_module("w", seeded(normed), device="cuda")
    with (
        client.follow_module("w", normed()) as follower,
        follower.current() as (followed, _),
        pytest.raises(InvalidRequestError, match="would write"),
    ):
        write(followed[3].weight)
    model = client.bind("w", normed())
    with pytest.raises(InvalidRequestError, match=r"_\(\) would write.*p\.data\.clone\(\)"):
        write(model[3].weight)
    plain = seeded(normed).cuda()
    for each in (model, plain):
        p = each[3].weight
        p.data = p.data.clone()
        seeded(partial(write, p))
    assert_runs_alike(model, plain)


def test_a_bound_model_compiles_whole_and_once(client):
    client.put_module("w", seeded(normed), device="cuda")
    model = client.bind("w", normed()).eval()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(output(compiled), output(seeded(normed).cuda().eval()))
    client.put_module("w", seeded(normed, 1), device="cuda")
    client.bind("w", model)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(output(compiled), output(seeded(normed, 1).cuda().eval()))


def test_a_model_with_a_load_hook_binds(client):
    client.put_module("w", seeded(normed), device="cuda")
    model = normed()
    heard = []
    model.register_load_state_dict_post_hook(lambda *_: heard.append(model[3].weight.is_cuda))
    assert_runs_alike(client.bind("w", model), seeded(normed).cuda())
    assert heard == [True]


def test_an_adapter_trains_beside_shared_weights_and_merges_into_a_copy(client):
    client.put_module("w", seeded(llama), device="cuda")
    model = with_adapter(client.bind("w", llama()))
    plain = with_adapter(seeded(llama).cuda())
    for each in (model, plain):
        train(each, each.parameters())
    assert all("lora_" in name for name in unshared(dict(model.named_parameters())))
    with pytest.raises(InvalidRequestError, match=r"merge\(\) would write.*deepcopy"):
        model.merge_and_unload()
    assert_runs_alike(model, plain)
    client.update("w", model)
    merged = plain.merge_and_unload()
    assert_runs_alike(copy.deepcopy(model).merge_and_unload(), merged)
    assert_runs_alike(client.bind("w", llama()), merged)


def test_a_head_trains_beside_shared_weights(client):
    client.put_module("w", seeded(normed), device="cuda")
    models = []
    for body in (client.bind("w", normed()), seeded(normed).cuda()):
        model = nn.Sequential(body.requires_grad_(False), seeded(lambda: nn.Linear(2, 2)).cuda())
        train(model, model.parameters())
        models.append(model)
    assert_runs_alike(*models)


def patched_load(client, folder, model_class=hf.AutoModelForCausalLM):
    with shmtensor.hf.patch(client, gpu=True):
        return model_class.from_pretrained(folder, device_map="cuda:0")


@pytest.mark.parametrize("change", ["step", "load", "merge"])
def test_an_unedited_program_may_change_its_shared_model(client, tmp_path, change):
    def changed(model):
        if change == "merge":
            return with_adapter(model).merge_and_unload()
        if change == "step":
            train(model, model.parameters())
        else:
            model.load_state_dict(seeded(llama, 1).state_dict())
        return model

    seeded(llama).save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        model = patched_load(client, tmp_path)
        other = patched_load(client, tmp_path)
    assert unshared(dict(model.named_parameters())) == []
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda:0")
    assert_runs_alike(changed(model), changed(plain))
    assert_runs_alike(other, seeded(llama).cuda())


def test_an_unedited_program_draws_its_new_head_as_a_plain_load_does(client, tmp_path):
    llama().save_pretrained(tmp_path)
    kind = hf.LlamaForSequenceClassification
    plain = seeded(lambda: kind.from_pretrained(tmp_path, device_map="cuda:0"))
    state = torch.get_rng_state()
    model = seeded(lambda: patched_load(client, tmp_path, kind))
    assert torch.equal(torch.get_rng_state(), state)
    assert_runs_alike(model, plain)
    assert unshared(dict(model.named_parameters())) == ["score.weight"]


def test_after_a_failure_the_private_model_is_where_the_program_asked(start_daemon, tmp_path):
    full = start_daemon("--max-entries", "1").connect()
    full.put("other", torch.ones(1))
    seeded(llama).save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match="its own copy"):
        model = patched_load(full, tmp_path)
    assert_runs_alike(model, seeded(llama).cuda())
