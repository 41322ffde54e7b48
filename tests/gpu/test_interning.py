"""Interning on a GPU: one read-only copy, and a private one again before any write."""

import gc
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import shmtensor
from shmtensor import InvalidRequestError, OutOfSpaceError
from shmtensor._frameworks.torch.storages import is_read_only
from shmtensor._models.interning import entries, report
from tests.harness import MIB, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def net(width=8, layers=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).cuda()


def values(model):
    return [each.tolist() for each in model.state_dict().values()]


def shared(model):
    return [is_read_only(each) for each in model.parameters()]


def step(model):
    with torch.enable_grad():
        model(torch.ones(2, 8, device="cuda")).sum().backward()
    torch.optim.Adam(model.parameters()).step()


WRITES = {
    "step": step,
    "load_state_dict": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "init": lambda m: [nn.init.normal_(each) for each in m.parameters()],
    "data": lambda m: [each.data.mul_(0.5) for each in m.parameters()],
    "set_": lambda m: [each.new_empty(0).set_(each.data).zero_() for each in m.parameters()],
    "storage fill_": lambda m: [each.untyped_storage().fill_(0) for each in m.parameters()],
    "storage copy_": lambda m: [
        each.untyped_storage().copy_((each + 1).untyped_storage()) for each in m.parameters()
    ],
    "dlpack": lambda m: [torch.from_dlpack(each.detach()).add_(1) for each in m.parameters()],
    "foreach": lambda m: torch._foreach_add_(list(m.parameters()), 1),
    "out": lambda m: [torch.neg(each, out=each) for each in m.parameters()],
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_changes_only_its_own_model(daemon, client, write):
    plain, model, other = net(), net(), net()
    storages = [each.untyped_storage() for each in model.parameters()]
    for each in (model, other):
        assert client.intern(each).private_bytes == 0
    assert (len(client.list()), all(shared(model))) == (1, True)
    for each in (plain, model):
        torch.manual_seed(1)
        with torch.no_grad():
            write(each)
    assert values(model) == values(plain) != values(other) == values(net())
    assert all(a is b.untyped_storage() for a, b in zip(storages, model.parameters(), strict=True))
    assert (any(shared(model)), all(shared(other))) == (False, True)
    wait_until(lambda: client.stats().num_leases == 1)


def test_views_and_ties_follow_and_buffers_stay_private(client):
    model = nn.Sequential(*net(), nn.BatchNorm1d(8).cuda())
    model[1].weight = model[0].weight
    earlier = model.state_dict()
    assert client.intern(model).reasons == {report.NOT_A_PARAMETER: 72}
    model(torch.randn(4, 8, device="cuda"))  # which changes the running statistics
    assert (all(shared(model)), is_read_only(earlier["0.weight"])) == (True, True)
    earlier["0.weight"][0].zero_()
    assert model[1].weight[0].tolist() == [0] * 8
    assert shmtensor.unshared(dict(model.named_parameters())) == ["0.weight"]


def test_one_byte_that_no_sample_covers_keeps_models_apart(client):
    model, other = net(64), net(64)
    other[1].weight.data.view(torch.uint8)[10, 0] += 1
    before = values(other)
    client.intern(model)
    client.intern(other)
    assert [each.name[-2:] for each in client.list()] == ["/0", "/1"]
    assert values(other) == before != values(model)


def test_a_full_gpu_can_join_but_not_publish(simulator, client, monkeypatch):
    monkeypatch.setattr(entries, "BATCH_BYTES", 128 * MIB)
    first, second, third = (
        [nn.Parameter(torch.full([16 * MIB], fill, device="cuda")) for _ in range(2)]
        for fill in (1.0, 1.0, 2.0)
    )
    client.intern(first)
    filling = torch.empty(torch.cuda.mem_get_info()[0] - 40 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(OutOfSpaceError, match=r"128\.0 MiB is needed"):
        client.intern(third)
    assert (any(map(is_read_only, third)), third[0][-1].item()) == (False, 2)
    free = torch.cuda.mem_get_info()[0]
    assert client.intern(second).shared_bytes == 128 * MIB
    assert torch.cuda.mem_get_info()[0] >= free + 128 * MIB
    del filling
    torch.cuda.empty_cache()


def capture(model):
    x = torch.ones(2, 8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        model(x)
    return graph


def test_no_address_changes_under_a_graph(client):
    model = net()
    graph = capture(model)
    assert list(client.intern(model).reasons) == [report.IN_A_GRAPH]
    graph.reset()
    other = net()
    for each in (model, other):
        client.intern(each)
    addresses = [each.data_ptr() for each in model.parameters()]
    graph = capture(model)
    plain = net()
    for each in (plain, model):
        step(each)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert values(model) == values(plain) != values(other) == values(net())
    assert len(shmtensor.unshared(model)) == len(addresses)
    graph.reset()


def test_a_graph_may_not_capture_the_first_write(client):
    model = net()
    client.intern(model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(InvalidRequestError, match="before the capture"):
        model[0].bias.data.zero_()
    graph.reset()


def test_torch_multiprocessing_gets_memory_that_both_sides_can_write(daemon, client, run):
    model = net()
    client.intern(model)
    sent = bytes(ForkingPickler.dumps(model[0].weight))
    code = f"import pickle, torch; pickle.loads({sent!r}).data.zero_(); torch.cuda.synchronize()"
    run(daemon, code).finish()
    assert not model[0].weight.any()
    assert client.intern(model).reasons == {report.SHARED_FOR_WRITING: 256}


def test_a_quantized_model_and_a_merged_adapter_keep_their_bits(client):
    peft = pytest.importorskip("peft")
    quantization = pytest.importorskip("torchao.quantization")
    x = torch.ones(2, 32, device="cuda")
    outputs = []
    for intern in (lambda _: None, client.intern):
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        model = peft.get_peft_model(net(32), config)
        intern(model)
        model = model.merge_and_unload()
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        intern(model)
        outputs.append(model(x).tolist())
    assert (outputs[0], all(shared(model))) == (outputs[1], True)
    wait_until(lambda: len(client.list()) == 1)


def test_a_write_to_a_quantized_weight_changes_only_its_own_model(client):
    quantization = pytest.importorskip("torchao.quantization")
    model, other = net(32), net(32)
    for each in (model, other):
        quantization.quantize_(each, quantization.Int8WeightOnlyConfig())
        client.intern(each)
    with torch.no_grad():
        model[0].weight.copy_(model[1].weight)
    first, second, untouched = (each.weight.dequantize() for each in (*model[:2], other[0]))
    assert first.tolist() == second.tolist() != untouched.tolist()


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda p: p.data, lambda p: p.data[1:]])
def test_a_write_through_an_earlier_alias_is_heard(client, alias):
    model, plain = net(), net()
    aliases = [alias(each) for each in (*model.parameters(), *plain.parameters())]
    client.intern(model)
    assert all(shared(model))
    for each in aliases:
        each.mul_(2)
    assert values(model) == values(plain)


def test_a_weight_with_a_view_that_cannot_be_found_stays_private(client):
    model, plain = net(), net()
    aliases = [model[0].weight.data, plain[0].weight.data]
    gc.freeze()  # which hides them from a search
    try:
        result = client.intern(model)
    finally:
        gc.unfreeze()
    assert shared(model) == [False] + [True] * 5
    assert result.private_bytes == model[0].weight.nbytes
    for each in aliases:
        each.mul_(2)
    assert values(model) == values(plain)


def test_no_write_of_another_thread_is_lost(client):
    model = net()
    counter = model[0].bias.data.zero_()
    done = threading.Event()
    writes = []

    def count():
        while not done.is_set():
            writes.append(counter.add_(1) is counter)

    thread = threading.Thread(target=count)
    thread.start()
    try:
        for _ in range(3):
            client.intern(model)
    finally:
        done.set()
        thread.join()
    assert counter.tolist() == [len(writes)] * 8


def test_ddp_gives_an_interned_rank_the_weights_of_the_first(daemon, run, tmp_path):
    code = """
        import torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", "file://" + os.environ["STORE"], rank=rank, world_size=2)
        model = torch.nn.Linear(4, 4).cuda()
        torch.nn.init.constant_(model.weight, rank + 1)
        client.intern(model)
        torch.nn.parallel.DistributedDataParallel(model)
        say(model.weight.sum().item())
        dist.destroy_process_group()
    """
    ranks = [run(daemon, code, {"RANK": rank, "STORE": tmp_path / "store"}) for rank in (0, 1)]
    assert [each.finish() for each in ranks] == ["16.0", "16.0"]


SERVES_THEN_TRAINS = """
import hashlib, torch, transformers, warnings
warnings.filterwarnings("error", "shmtensor")
load = transformers.AutoModelForCausalLM.from_pretrained
folder = os.environ["FOLDER"]
models = [load(f"{folder}/gpt2").cuda(), load(f"{folder}/llama", device_map="cuda:0")]
models.append(load(f"{folder}/llama").to("cuda", torch.bfloat16))
ids = torch.arange(6, device="cuda")[None]

@torch.no_grad()
def evaluate():
    logits = [each.eval()(ids).logits.tolist() for each in models]
    say(hashlib.sha256(repr(logits).encode()).hexdigest())

evaluate()
pause()
if "TRAINS" in os.environ:
    torch.manual_seed(0)
    for model in models:
        optimizer = torch.optim.Adam(model.train().parameters())
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
evaluate()
pause()
"""


def test_an_unedited_program_shares_and_then_trains_to_the_same_bits(
    gpu, daemon, client, run, tmp_path
):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    configs = {
        "gpt2": transformers.GPT2Config(**sizes),
        "llama": transformers.LlamaConfig(**sizes, intermediate_size=64),
    }
    for name, config in configs.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
    prefix = [sys.executable, "-m", "shmtensor_ctl", "run", "--gpu", "--require", "--"]
    serves = {"FOLDER": tmp_path}
    trains = serves | {"TRAINS": 1}
    plain = run(daemon, SERVES_THEN_TRAINS, trains)
    trainer = run(daemon, SERVES_THEN_TRAINS, trains, prefix=prefix)
    server = run(daemon, SERVES_THEN_TRAINS, serves, prefix=prefix)

    def row(program):
        rows = daemon.ctl("leases").stdout.partition("WEIGHTS OF")[2].splitlines()
        return next((each for each in rows if each.split()[:1] == [str(program.pid)]), "")

    before = plain.hear()
    assert (trainer.hear(), server.hear()) == (before, before)
    assert [each.device for each in client.list()] == [gpu] * 3
    assert client.stats().num_leases == 6
    assert row(trainer).split()[1:5] == row(server).split()[1:5]
    assert report.NOT_A_PARAMETER in row(server)
    for each in (plain, trainer, server):
        each.resume()
    assert trainer.hear() == plain.hear() != before == server.hear()
    wait_until(lambda: client.stats().num_leases == 3)
    wait_until(lambda: row(trainer).split()[1:3] == ["0", "B"])
    for each in (plain, trainer, server):
        each.finish()
    daemon.wait_until_empty()
