"""One contract for entries on a GPU under both strategies, for real hardware and the simulator."""

import contextlib
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import shmtensor
from shmtensor import DeviceError, InvalidRequestError, NotFoundError, OutOfSpaceError
from shmtensor._frameworks.torch import storages
from shmtensor._segments import cuda
from tests.harness import MIB, ROOT, is_gone, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu", "under_each_strategy")]
only_ipc = pytest.mark.parametrize("strategy", ["cuda_ipc"])
only_vmm = pytest.mark.parametrize("strategy", ["cuda_vmm"])

SIZE = 24 * MIB


def on_gpu(tensor):
    return tensor.device == torch.device("cuda:0")


def free():
    return torch.cuda.mem_get_info(0)[0]


def keepers(daemon):
    found = []
    for child in psutil.Process(daemon.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "shmtensord.backends.keeper" in child.cmdline() else []
    return found


def test_round_trips_and_placement(gpu, daemon, client, strategy):
    base = torch.randn(300, 300)
    tree = {"a": base[:4], "tied": base[:4], "over": base[2:6].t(), "column": base[10:, 7]}
    tree |= {
        "bf16": base.bfloat16(),
        "empty": torch.empty(0, 2),
        "array": np.arange(4)[::-1],
        "n": 3,
    }
    entry = client.put("w", tree, device="cuda:0")
    is_writable = strategy == "cuda_ipc"
    mode = "shared" if is_writable else "read_only"
    assert (entry.strategy, entry.device, entry.writable) == (strategy, gpu, is_writable)
    got = client.get("w")
    assert (got.pop("n"), got["a"] is got["tied"]) == (3, True)
    assert all(on_gpu(got[key]) and got[key].tolist() == tree[key].tolist() for key in got)
    assert (shmtensor.unshared(got), got["bf16"].untyped_storage().nbytes()) == ([], 180_000)

    moved = base.cuda()
    mixed = {
        "gpu": moved[:9],
        "column": moved[10:, 7],
        "host": torch.arange(3),
        "again": got["bf16"],
    }
    for device, places in (
        (None, [True, True, False, True]),
        ("cpu", [False] * 4),
        ("cuda", [True] * 4),
    ):
        client.put("mixed", mixed, device=device)
        back = client.get("mixed", mode=mode if any(places) else None)
        assert list(map(on_gpu, back.values())) == places
        assert all(back[key].tolist() == mixed[key].tolist() for key in mixed)

    with client.create("made", 3, torch.int32, device="cuda") as made:
        made += 7
    arrived = pickle.loads(ForkingPickler.dumps(client.get("made")[1:]))
    assert (arrived.tolist(), storages.is_read_only(arrived)) == ([7, 7], not is_writable)
    if is_writable:
        arrived += 1
        assert made.tolist() == [7, 8, 8]
    client.put("placed", moved)
    assert client.get_or_create("placed", None, device="cuda:0").tolist() == base.tolist()
    with pytest.raises(InvalidRequestError, match="was deployed on cuda:"):
        client.get_or_create("placed", lambda: moved, device="cpu")
    assert client.get_or_create("host", lambda: torch.ones(1)).is_cpu
    assert on_gpu(client.get_or_create("host", lambda: torch.ones(1), device="cuda"))


def test_updates_stay_on_the_gpu_and_reach_a_following_model(gpu, client, strategy):
    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(5)))

    expected = layers().state_dict()
    (first,) = client.put("w", expected, device="cuda:0").segments
    follower = client.follow_module("w", layers())
    for step in range(6):
        changed = {f"{step // 2}.weight": torch.full((1024, 1024), float(step))}
        expected |= changed
        with follower.current():
            entry = client.update("w", changed)
            with follower.current() as (model, seen):
                got = model.state_dict()
                assert all(on_gpu(got[k]) and got[k].cpu().equal(expected[k]) for k in got)
        assert (seen.version, seen.strategy) == (entry.version, strategy)
        assert entry.bytes_by_device[gpu] <= 1.5 * entry.nbytes
        assert (first in entry.segments) == (step < 4)  # shared at first, and then moved out of
    follower.close()
    del model, got
    assert [entry.version for entry in client.list(all=True)] == [7]


def test_listings_and_refusals(gpu, daemon, client, strategy):
    client.put("w", {"gpu": torch.ones(MIB).cuda(), "host": torch.ones(256)})
    size = 10 if strategy == "cuda_ipc" else 4
    by_device = {gpu: size * MIB, "cpu": 1024}
    assert client.stats().bytes_by_device == client.info("w").bytes_by_device == by_device
    assert f"{gpu[:17]} {size}.0 MiB" in daemon.ctl("list").stdout
    assert [gpu, f"{size}.0", "MiB"] in map(str.split, daemon.ctl("stats").stdout.splitlines())
    assert not [m for m in psutil.Process(daemon.pid).memory_maps() if "/torch/" in m.path]
    if strategy == "cuda_ipc":
        (keeper,) = keepers(daemon)
        assert "expandable_segments:False" in keeper.environ()["PYTORCH_CUDA_ALLOC_CONF"]
    else:
        assert keepers(daemon) == []

    for mode in ("copy_on_write", "read_only" if strategy == "cuda_ipc" else "shared"):
        with pytest.raises(InvalidRequestError, match=r"omit mode=, and clone\(\)"):
            client.get("w", mode=mode)
    with pytest.raises(DeviceError, match="framework='torch'"):
        client.get("w", framework="numpy")
    assert client.get("w", framework="numpy", keys=["host"])["host"].sum() == 256
    with pytest.raises(DeviceError, match=r"tree\[0\].*put\(\)"):
        client.share("s", [torch.ones(1).cuda()])
    with pytest.raises(DeviceError, match=r"tree\['s'\] to a GPU"):
        client.put("s", {"s": torch.eye(2).to_sparse()}, device="cuda")
    with pytest.raises(DeviceError, match="there is no cuda:99"):
        client.put("s", torch.ones(1), device="cuda:99")
    assert [(entry.name, entry.num_leases) for entry in client.list(all=True)] == [("w", 0)]


def test_an_entry_outlives_its_publisher_and_its_memory_returns(gpu, daemon, client, run, strategy):
    code = f"""
        client.put("w", np.ones({SIZE}, np.uint8), device="cuda", strategy={strategy!r})
        w = client.get("w")
        from shmtensor._wire.commands import Export, Get
        unopened = client.connection.call(Get("w")).reply.id
        if {strategy == "cuda_ipc"}:
            client.connection.call(Export(unopened, segment=0))
        say(w[-1].item()); pause()
    """
    client.put("anchor", torch.ones(1), device="cuda")
    before = free()
    publisher = run(daemon, code)
    assert publisher.hear() == "1"
    mine, other = client.get("w"), client.get("w")
    client.delete("w")
    publisher.kill()
    del other
    wait_until(lambda: client.stats().num_leases == 1)
    client.put("next", torch.zeros(SIZE, dtype=torch.uint8), device="cuda")
    assert (mine.min().item(), mine.max().item()) == (1, 1)
    client.delete("next")
    del mine
    wait_until(lambda: free() > before - SIZE // 2)

    started = keepers(daemon)
    client.delete("anchor")
    assert len(started) == (strategy == "cuda_ipc")
    for keeper in started:
        wait_until(lambda pid=keeper.pid: not psutil.pid_exists(pid))
        assert list(Path("/dev/shm").glob(f"torch_{keeper.pid}_*")) == []
    daemon.wait_until_empty()


def test_out_of_device_memory_evicts_or_leaves_nothing(gpu, daemon, client):
    client.put("anchor", torch.ones(1), device="cuda")
    with pytest.raises(OutOfSpaceError, match=r"'big': .* is needed, and cuda:GPU-.* free"):
        client.create("big", free() + SIZE, torch.uint8, device="cuda").__enter__()
    assert len(client.list(all=True)) == 1
    most = free() * 2 // 3
    for name in ("cached", "next"):
        with client.create(name, most, torch.uint8, device="cuda", evictable=True):
            pass
    assert [entry.name for entry in client.list(all=True)] == ["anchor", "next"]


@only_ipc
@pytest.mark.parametrize("victim", ["keeper", "daemon"])
def test_holders_learn_loudly_that_their_memory_is_gone(gpu, daemon, client, caplog, victim):
    client.put("host", torch.ones(1))
    client.put_module("net", torch.nn.Linear(2, 2), device="cuda")
    lease, net = client.lease("net"), client.bind("net", torch.nn.Linear(2, 2))
    inputs = torch.ones(2).cuda()
    net(inputs)
    (keeper,) = keepers(daemon)
    os.kill(keeper.pid if victim == "keeper" else daemon.pid, signal.SIGKILL)
    wait_until(lambda: [record.levelno for record in caplog.records] == [logging.CRITICAL] * 2)
    for use in (lambda: lease.tensors, lambda: net(inputs)):
        with pytest.raises(DeviceError, match=f"no longer valid, since .*{victim}"):
            use()
    wait_until(lambda: is_gone(keeper.pid))
    with pytest.raises(NotFoundError):
        client.get("net")
    assert [entry.name for entry in client.list(all=True)] == ["host"]
    assert client.put_module("net", torch.nn.Linear(2, 2), device="cuda").version == 2
    assert client.bind("net", net)(inputs).shape == (2,)


def test_other_visible_devices_and_a_fork(gpu, daemon, client, run):
    client.put("w", torch.ones(1), device="cuda:0")
    code = """
        def attempt():
            try:
                say(client.get("w").device.index)
            except shmtensor.DeviceError as error:
                say(error)
        attempt()
        if os.fork() == 0:
            attempt()
            os._exit(0)
        os.wait()
    """
    names = [name.removeprefix("cuda:") for name in cuda.visible()]
    found, forked = (
        run(daemon, code, {"CUDA_VISIBLE_DEVICES": ",".join(names[::-1])}).finish().splitlines()
    )
    assert (int(found), "after a fork" in forked) == (len(names) - 1, True)
    assert (
        "CUDA_VISIBLE_DEVICES"
        in run(daemon, code, {"CUDA_VISIBLE_DEVICES": ",".join(names[1:])}).hear()
    )
    wait_until(lambda: client.stats().num_leases == 0)


def save_llama(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 4096}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_models_and_checkpoints(gpu, daemon, client, tmp_path, strategy, family):
    transformers = pytest.importorskip("transformers")
    from tests.library.test_hf import TOKENS, save_tiny

    saved = (save_llama if family == "llama" else save_tiny)(tmp_path).cuda()
    key = "lm_head.weight" if family == "llama" else "transformer.wte.weight"
    tokens, model_class = TOKENS.cuda(), transformers.AutoModelForCausalLM
    for placed in ({"device_map": "cuda:0"}, {"device_map": {"": 0}}, {"device": "cuda"}):
        model = shmtensor.hf.from_pretrained(
            model_class, tmp_path, client=client, strategy=strategy, **placed
        )
        assert all(map(on_gpu, model.parameters()))
        assert torch.equal(model(tokens).logits, saved(tokens).logits)
    assert [(entry.version, entry.strategy) for entry in client.list()] == [(1, strategy)]
    assert client.put_module("half", model, dtype="float16").device == gpu

    client.put_checkpoint("called", tmp_path, device="cuda", dtype="bfloat16")
    daemon.ctl(
        "load",
        "typed",
        tmp_path,
        "--device",
        "cuda:0",
        "--strategy",
        strategy,
        "--dtype",
        "bfloat16",
    )
    for name in ("called", "typed"):
        weight = client.get(name)[key]
        assert on_gpu(weight)
        assert torch.equal(weight, saved.lm_head.weight.bfloat16())
    client.export("typed", tmp_path / "out.safetensors")
    assert client.put_checkpoint("back", tmp_path / "out.safetensors").device == "cpu"
    assert torch.equal(client.get("back")[key], weight.cpu())
    assert gpu in json.dumps(json.loads(daemon.ctl("inspect", "typed", "--json").stdout))


@only_vmm
def test_the_benchmark_runs(gpu):
    command = [sys.executable, "-m", "benchmarks.gpu", "--workers", "1", "--mib", "16"]
    assert "device MiB" in subprocess.check_output(command, text=True, cwd=ROOT)


@only_ipc
def test_queued_work_is_done_before_a_tensor_is_sent_and_its_handle_closed_before_its_release(
    gpu, client, monkeypatch
):
    client.put_module("rnn", torch.nn.GRU(2, 2), device="cuda")
    waits, synchronize = [], cuda.synchronize
    monkeypatch.setattr(cuda, "synchronize", lambda n: waits.append(synchronize(n)))
    with torch.device("meta"):
        rnn = torch.nn.GRU(2, 2)
    client.bind("rnn", rnn)
    assert not rnn._weights_have_changed()
    rnn(torch.ones(1, 2).cuda())
    assert shmtensor.unshared(rnn) == []

    tensor = client.get("rnn")["bias_hh_l0"]
    pickle.loads(ForkingPickler.dumps(tensor))
    assert len(waits) == 2  # before the send, and when what arrived died
    place = storages.locate(tensor.untyped_storage())
    memory, closed_first = StorageWeakRef(place.gpu_memory.storage), []
    weakref.finalize(place.hold, lambda: closed_first.append(memory.expired()))
    del tensor, place
    assert closed_first == [True]
