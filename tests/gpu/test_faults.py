"""What real programs do around entries on a GPU: graphs, compilers, errors, forks and pinning."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import shmtensor
from shmtensor import InvalidRequestError
from shmtensor._segments import cuda_graphs, mapping
from tests.harness import MIB, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
under_each_strategy = pytest.mark.usefixtures("under_each_strategy")


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).requires_grad_(False)


@pytest.mark.parametrize("when", ["capture", "sticky error", "sticky error, at exit", "fork"])
@under_each_strategy
def test_dropping_the_last_tensor_never_aborts(request, daemon, client, run, when):
    if "sticky" in when:
        request.getfixturevalue("simulator")
    client.put("w", torch.ones(4), device="cuda")
    steps = {
        "capture": "with torch.cuda.graph(torch.cuda.CUDAGraph()): del w; ones + 1",
        "sticky error": "ctypes.CDLL(None).simSetStickyError(700); del w",
        "sticky error, at exit": "ctypes.CDLL(None).simSetStickyError(700)",
        "fork": "if not os.fork(): del w; sys.exit()\nassert os.wait()[1] == 0; del w",
    }
    start = "import ctypes, torch; w, ones = client.get('w'), torch.ones(1, device='cuda')"
    program = run(daemon, f"{start}\n{steps[when]}\nsay('alive'); pause()")
    assert program.hear() == "alive"
    if "sticky" not in when:
        wait_until(lambda: client.stats().num_leases == 0)
    program.finish()


@under_each_strategy
def test_a_worker_may_have_an_older_torch_than_the_publisher(daemon, client, run):
    if not (older := Path(sys.prefix, "older")).exists():
        pytest.skip("scripts/gpu-check --simulated installs the older torch")
    client.put("w", torch.arange(3), device="cuda")
    code = f"""
        sys.path.insert(0, {str(older)!r})
        import torch
        say(torch.__version__ < {str(torch.__version__)!r}, client.get("w").tolist())
        client.put("back", torch.ones(2).cuda())
    """
    assert run(daemon, code).finish() == "True [0, 1, 2]"
    assert client.get("back").tolist() == [1, 1]


def test_a_failure_to_open_names_its_cause(daemon, client, run):
    client.put("w", torch.ones(1), device="cuda", strategy="cuda_ipc")
    code = """
        try:
            client.get("w")
        except shmtensor.DeviceError as error:
            say(error)
    """
    said = run(daemon, code, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}).finish()
    assert "backend:native" in said
    assert "container" not in said


@under_each_strategy
def test_a_captured_graph_keeps_its_weights_and_an_update_is_refused_by_name(client):
    client.put_module("net", net(), device="cuda")
    model, inputs, graph = net(), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    follower = client.follow_module("net", model)
    model(inputs)
    with torch.cuda.graph(graph):
        model[0](inputs)
    address = model[0].weight.data_ptr()
    client.put_module("net", net(), device="cuda")
    wait_until(lambda: follower.error)
    assert re.search(r"CUDA graph .*0\.weight", str(follower.error))
    with pytest.raises(InvalidRequestError, match="CUDA graph"):
        client.bind("net", model)
    with follower.current() as (serving, entry):
        assert (entry.version, serving[0].weight.data_ptr()) == (1, address)
    del graph
    client.put_module("net", net(), device="cuda")
    with follower.current() as (_, entry):
        assert entry.version == 3
    follower.close()


@pytest.mark.parametrize("pin", [False, True])
@under_each_strategy
def test_a_graph_keeps_the_entry_of_a_tensor_that_it_captured(client, pin):
    client.put("w", torch.ones(4), device="cpu" if pin else "cuda")
    weight = client.get("w", pin=pin)
    result = torch.empty(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result.copy_(weight, non_blocking=True)
    del weight
    client.delete("w")
    assert client.stats().num_leases == 1
    graph.replay()
    graph.reset()
    wait_until(lambda: client.stats().num_leases == 0)


@under_each_strategy
def test_a_graph_from_before_our_first_call_protects_the_private_weights(daemon, client, run):
    client.put_module("net", nn.Linear(4, 4), device="cuda")
    code = """
        import torch
        model, graph = torch.nn.Linear(4, 4).cuda(), torch.cuda.CUDAGraph()
        model(inputs := torch.ones(4, device="cuda"))
        with torch.cuda.graph(graph):
            model(inputs)
        other = client.bind("net", torch.nn.Linear(4, 4))
        client.put_module("next", other)
        client.bind("next", other)
        try:
            client.bind("net", model)
        except shmtensor.InvalidRequestError as error:
            say(error)
        graph.reset()
        client.bind("net", model)
    """
    assert "CUDA graph" in run(daemon, code).finish()


@under_each_strategy
def test_a_compiled_module_can_be_captured(client):
    client.put_module("net", net(), device="cuda")
    model, inputs = client.bind("net", net()), torch.ones(4, device="cuda")
    model.compile(backend="eager")
    model(inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(inputs)
    client.put_module("net", net(), device="cuda")
    with pytest.raises(InvalidRequestError, match="CUDA graph"):
        client.bind("net", model)
    graph.reset()


@under_each_strategy
def test_memory_is_not_opened_while_another_thread_captures(client, monkeypatch):
    client.put("w", ones := torch.ones(4, device="cuda"))
    is_waiting = threading.Event()
    monkeypatch.setattr(cuda_graphs, "sleep", lambda _: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            got = pool.submit(client.get, "w")
            wait_until(lambda: is_waiting.is_set() or got.done())
            assert not got.done()
            ones + 1
        assert torch.equal(got.result(), ones)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@under_each_strategy
def test_a_bound_model_keeps_its_parameters_and_can_be_scripted_and_compiled(client):
    client.put_module("net", published := net().cuda())
    model, inputs = net(), torch.ones(4, device="cuda")
    before, views = [*model.parameters()], [each.view(-1) for each in model.parameters()]
    client.bind("net", model)
    assert all(
        old is new and old.is_cuda for old, new in zip(before, model.parameters(), strict=True)
    )
    assert views[0].is_cpu
    for each in (torch.jit.script(model), torch.compile(model, backend="eager", fullgraph=True)):
        assert torch.equal(each(inputs), published(inputs))


def test_the_cure_for_a_module_on_another_device_works(client):
    client.put_module("net", published := net())
    model, inputs = net().cuda(), torch.ones(4)
    with pytest.raises(shmtensor.DeviceError, match=r"module\.to\('meta'\)"):
        client.bind("net", model)
    assert torch.equal(client.bind("net", model.to("meta"))(inputs), published(inputs))


@under_each_strategy
def test_an_empty_tensor_can_be_saved(client, tmp_path):
    client.put("w", {"empty": torch.empty(0, 2, dtype=torch.float64)}, device="cuda")
    torch.save(client.get("w"), tmp_path / "w.pt")
    assert torch.load(tmp_path / "w.pt")["empty"].shape == (0, 2)


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@under_each_strategy
def test_a_cast_synchronizes_a_few_times_and_not_for_each_tensor(simulator, client, source):
    model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(150)), nn.Linear(3000, 7001)).to(source)
    before = simulator.simWaits()
    client.put_module("net", model, device="cuda", dtype="bfloat16")
    assert simulator.simWaits() - before <= 5
    got = client.get("net")
    assert all(torch.equal(got[k], v.bfloat16().cuda()) for k, v in model.state_dict().items())


@under_each_strategy
def test_a_trainer_updates_in_the_entrys_dtype_on_each_tensors_device(simulator, client):
    model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(150))).cuda()
    model[0].cpu()
    client.put_module("net", model, dtype="bfloat16")
    with torch.no_grad():
        for each in model.parameters():
            each += 1
    before = simulator.simWaits()
    client.update("net", model)
    assert simulator.simWaits() - before <= 8
    got = client.get("net")
    assert all(torch.equal(got[k], v.bfloat16()) for k, v in model.state_dict().items())


def test_a_loader_pins_its_batches(client):
    rows = torch.arange(40.0)[:, None].expand(40, MIB // 16)
    kept = list(shmtensor.data.DataLoader(rows, num_workers=2, pin_memory=True, client=client))
    assert [batch.unique().item() for batch in kept] == list(range(40))
    assert all(batch.is_pinned() for batch in kept)


def copied_pages(tensor):
    found = mapping.find(tensor.data_ptr())
    region = re.search(
        rf"^{found.address:x}-.*?^Anonymous: +(\d+)",
        Path("/proc/self/smaps").read_text(),
        re.S | re.M,
    )
    return int(region[1])


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_pinning_copies_nothing_and_ends_with_the_last_tensor(client, strategy):
    client.put("w", {"a": torch.ones(4 * MIB), "b": torch.arange(3)}, strategy=strategy)
    for _ in range(3):  # a range that stayed registered could not be registered again
        tensors = client.get("w", pin=True)
        assert all(tensor.is_pinned() for tensor in tensors.values())
        assert (copied_pages(tensors["a"]), shmtensor.unshared(tensors)) == (0, [])
        assert tensors["a"].to("cuda", non_blocking=True).sum() == 4 * MIB
        del tensors
        assert client.stats().num_leases == 0
    client.put_many({"x": torch.ones(2), "y": torch.ones(2)})
    assert all(tensor.is_pinned() for tensor in client.get_many(["x", "y"], pin=True))
    assert not client.get("w")["a"].is_pinned()
    with pytest.raises(InvalidRequestError, match="read-only"):
        client.get("w", pin=True, mode="copy_on_write")


@under_each_strategy
def test_clones_and_rollbacks_share_the_memory(client, strategy):
    client.put("w", torch.ones(3), device="cuda", keep=1)
    client.put("w", torch.zeros(3), device="cuda")
    used = client.stats().used_bytes
    client.clone("w", "zeros")
    client.rollback("w")
    assert (client.get("w").tolist(), client.get("zeros").tolist()) == ([1] * 3, [0] * 3)
    assert (client.get("w").is_cuda, client.get("zeros").is_cuda) == (True, True)
    assert client.stats().used_bytes == used
    assert [entry.strategy for entry in client.list()] == [strategy] * 2


@under_each_strategy
def test_torchao_weights(client):
    quantization = pytest.importorskip("torchao.quantization")
    model, inputs = nn.Sequential(nn.Linear(64, 64)).cuda(), torch.ones(2, 64, device="cuda")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    client.put_module("net", model)
    with shmtensor.empty_parameters():
        skeleton = nn.Sequential(nn.Linear(64, 64))
    assert torch.equal(client.bind("net", skeleton)(inputs), model(inputs))
    assert (type(skeleton[0].weight), shmtensor.unshared(skeleton)) == (type(model[0].weight), [])


def test_run_shares_a_model_on_the_gpu_only_if_asked(gpu, daemon, client, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from tests.library.test_hf import save_tiny

    save_tiny(tmp_path)
    code = (
        "import sys, torch, transformers; load = transformers.AutoModelForCausalLM.from_pretrained;"
        "model = load(sys.argv[1], device_map='cuda:0');"
        "print(model(torch.ones(1, 3, dtype=int, device='cuda')).logits.sum().item())"
    )
    private = daemon.ctl("run", "--", sys.executable, "-c", code, tmp_path)
    assert ("run --gpu" in private.stderr, client.list()) == (True, [])
    # The entry goes with its last holder, so the first program runs the second.
    show = "import shmtensor; print(*((e.device, e.version) for e in shmtensor.connect().list()))"
    second = [sys.executable, "-c", f"{code}; {show}", str(tmp_path)]
    first = f"{code}; import subprocess; sys.stdout.flush(); subprocess.run({second}, check=True)"
    shared = daemon.ctl("run", "--gpu", "--", sys.executable, "-c", first, tmp_path)
    assert shared.stdout == f"{private.stdout * 2}{(gpu, 1)}\n"
    daemon.wait_until_empty()


def test_queues_and_caches_copy_to_the_host(client):
    item = {"x": torch.arange(6, device="cuda").reshape(2, 3).t()}
    queue = shmtensor.Queue(client=client)
    cache = shmtensor.data.SharedCache("c", max_bytes="1MiB", client=client)
    queue.put(item)
    cache[0] = item
    for got in (queue.get()["x"], cache[0]["x"]):
        assert (got.is_cpu, got.tolist()) == (True, item["x"].tolist())
