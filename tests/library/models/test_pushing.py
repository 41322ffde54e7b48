"""`update` with a trainer's module, and the followers that it must not strand."""

import copy
import os
import threading

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shmtensor
from shmtensor import InvalidRequestError, unshared
from tests.harness import child

TOKENS = torch.arange(8)[None]
CONFIG = hf.LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))


def wide():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))


def step(model, run=lambda model: model(torch.randn(8, 4))):
    run(model).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert (tensor.dtype, tensor.tolist()) == (second[key].dtype, second[key].tolist()), key


def checkpointed(model):
    model[0] = checkpoint_wrapper(model[0])
    return model


@pytest.mark.parametrize(
    "wrap", [checkpointed, nn.DataParallel, lambda model: torch.compile(model, backend="eager")]
)
def test_a_wrapped_fp32_trainer_feeds_a_bf16_entry(client, wrap):
    model = small()
    model[2].requires_grad_(False)
    trainer = wrap(model)
    client.put_module("w", trainer, dtype="bfloat16")
    follower = client.follow_module("w", small())
    step(trainer)
    model[2].weight.data += 1
    expected = copy.deepcopy(model).bfloat16().state_dict()
    client.update("w", trainer)
    with follower.current() as (actor, _):
        assert_same(actor.state_dict(), expected)


@pytest.mark.parametrize("published", ["base", "with adapters", "adapter file"])
def test_a_peft_trainer(client, published):
    base = hf.LlamaForCausalLM(CONFIG).eval()
    client.put_module("base", base)
    targets = {"target_modules": ["q_proj"], "modules_to_save": ["model.norm"], "use_dora": True}
    trainer = peft.get_peft_model(base, peft.LoraConfig(**targets))
    client.put_module("with adapters", trainer)
    client.put("adapter file", peft.get_peft_model_state_dict(trainer))
    for _ in range(2):  # a second merge must not add the first one again
        step(trainer, lambda model: model(TOKENS).logits)
        before = copy.deepcopy(trainer.state_dict())
        client.update(published, trainer)
        assert_same(trainer.state_dict(), before)
    expected = {
        "base": lambda: copy.deepcopy(trainer).merge_and_unload().state_dict(),
        "with adapters": trainer.state_dict,
        "adapter file": lambda: peft.get_peft_model_state_dict(trainer),
    }[published]()
    assert_same(client.get(published, keys=expected), expected)


def test_modules_that_do_not_fit_are_refused_and_put_module_cures_it(client):
    untied = hf.LlamaForCausalLM(CONFIG)
    client.put_module("w", untied)
    adapted = peft.get_peft_model(
        copy.deepcopy(untied), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    )
    untied.lm_head.weight = nn.Parameter(untied.lm_head.weight + 1)
    reasons = {"tied in the entry": [untied, adapted], "lacks 0.weight": [small()]}
    for reason, models in reasons.items():
        for model in models:
            with pytest.raises(InvalidRequestError, match=f"{reason}.*put_module"):
                client.update("w", model)
            client.put_module("cured", model)
    assert client.info("w").version == 1


def train_sharded(rank, store, address):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    client, model, mesh = shmtensor.connect(address), small(), init_device_mesh("cpu", (2,))
    for part in (checkpointed(model)[0], model):
        fully_shard(part, mesh=mesh)
    step(model)
    state = model.state_dict()
    whole = {k: t.full_tensor() if hasattr(t, "full_tensor") else t for k, t in state.items()}
    with torch.no_grad():
        model.eval()(torch.ones(1, 4))  # which leaves the root's parameters unsharded
    assert client.update("w", model).version == 2
    assert_same(client.get("w"), whole)
    with pytest.raises(shmtensor.NotFoundError):
        client.update("absent", model)
    with pytest.raises(InvalidRequestError, match="full_tensor"):
        client.put("shards", state)
    frozen = fully_shard(wide().requires_grad_(False), mesh=mesh)
    before = client.info("wide").segments
    assert client.update("wide", frozen).segments == before
    if rank == 1:
        frozen[2].weight.to_local()[-1, -1] = 7
    assert set(client.update("wide", frozen).segments) > set(before)
    assert client.get("wide")["2.weight"][-1, -1] == 7
    adapted = peft.get_peft_model(
        small(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    expected = copy.deepcopy(adapted).merge_and_unload().state_dict()
    client.update("w", fully_shard(adapted, mesh=mesh))
    assert_same(client.get("w"), expected)
    dist.barrier()
    model = nn.parallel.DistributedDataParallel(small())
    step(model)
    if rank == 0:
        client.update("w", model)
        assert_same(client.get("w"), model.module.state_dict())
    dist.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_and_ddp_on_two_ranks(daemon, client, tmp_path):
    client.put_module("w", small())
    client.put_module("wide", wide())
    arguments = (tmp_path / "store", daemon.address)
    with child("spawn", train_sharded, 0, *arguments), child("spawn", train_sharded, 1, *arguments):
        pass
    assert client.info("w").version == 4


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"module.0.bias": torch.ones(6)}, "module lacks module.0.bias"),
        ({"0.bias": torch.ones(5)}, r"\(6,\) in the module, \(5,\) in the entry"),
        ({"0.bias": torch.ones(6).half()}, "was float32 and is now float16"),
        ({"0.bias": None}, "not a flat dict of tensors"),
    ],
)
def test_an_update_that_would_strand_a_follower_is_refused(client, changed, reason):
    client.put_module("w", small())
    with client.follow("w"):
        with client.follow_module("w", small()) as follower:
            with pytest.raises(InvalidRequestError, match=f"pid {os.getpid()}.*{reason}"):
                client.update("w", changed)
            client.update("w", {"0.bias": torch.ones(6).half()}, dtype="float32")
            with follower.current() as (model, entry):
                assert (entry.version, model[0].bias.tolist()) == (2, [1] * 6)
        assert client.update("w", changed).version == 3


def test_a_models_own_checkpoint_binds_and_lets_an_earlier_version_go(client, tmp_path):
    client.put_module("w", hf.LlamaForCausalLM(CONFIG))
    with shmtensor.empty_parameters():
        skeletons = [hf.LlamaForCausalLM(CONFIG).eval() for _ in range(2)]
    model = client.bind("w", skeletons[0])
    (trained := hf.LlamaForCausalLM(CONFIG).eval()).save_pretrained(tmp_path)
    client.put_checkpoint("w", tmp_path)
    for model in skeletons:
        assert torch.equal(client.bind("w", model)(TOKENS).logits, trained(TOKENS).logits)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert unshared(dict(model.named_parameters())) == []
    assert [entry.version for entry in client.list(all=True)] == [2]
    with torch.device("meta"), pytest.raises(InvalidRequestError, match=r"inv_freq.*put_module"):
        client.bind("w", hf.LlamaForCausalLM(CONFIG))


def test_an_entry_with_the_first_releases_checkpoint_wrapper_names_binds(client):
    trainer = checkpointed(small())
    client.put("w", dict(trainer.named_parameters()) | dict(trainer.named_buffers()))
    step(trainer)
    client.update("w", trainer)
    assert_same(client.bind("w", checkpointed(small())).state_dict(), trainer.state_dict())


@pytest.mark.slow
@pytest.mark.timeout(900)  # the first run downloads the model
def test_a_sentence_transformer_swaps_while_a_request_runs(client):
    from sentence_transformers import SentenceTransformer

    first = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    second = copy.deepcopy(first)
    next(second.parameters()).data.mul_(2)
    client.put_module("w", first)
    follower = client.follow_module("w", copy.deepcopy(first))  # with no other holder
    answers = []

    def request():
        with follower.current() as (model, entry):
            answers.append((entry.version, model.encode("one").tolist()))

    with follower.current():
        client.put_module("w", second)
        (thread := threading.Thread(target=request)).start()
        thread.join()
    assert answers == [(2, second.encode("one").tolist())]


def test_a_frozen_adapter_is_merged_too_and_another_shape_is_refused(client):
    client.put_module("w", base := small())
    settings = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    trainer = peft.get_peft_model(base, settings)
    trainer.base_model.model[0].requires_grad_(False)
    client.update("w", trainer)
    assert_same(client.get("w"), trainer.merge_and_unload().state_dict())
    client.put_module("w", torch.nn.Linear(4, 2))
    with pytest.raises(InvalidRequestError, match=r"\(2, 4\) in the entry, and \(3, 9\)"):
        client.update("w", torch.nn.Linear(9, 3))
