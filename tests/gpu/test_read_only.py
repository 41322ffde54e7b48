"""What `cuda_vmm` adds to the contract: no write reaches another process, and no crash a holder."""

import copy
import gc
import inspect
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing import reductions
from torch.utils._python_dispatch import TorchDispatchMode

import shmtensor
from shmtensor import DeviceError, InvalidRequestError
from shmtensor._entries import read
from shmtensor._frameworks.torch import copying_calls, storages, tensors
from shmtensor._segments import cuda, cuda_memory
from shmtensor._wire.commands import Get
from tests.harness import MIB, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def free():
    return torch.cuda.mem_get_info(0)[0]


@pytest.mark.parametrize("writer", ["reader", "publisher"])
def test_a_write_fails_in_the_writer_alone(daemon, client, run, writer):
    code = f"""
        import torch
        with client.create("w", 4, torch.int32, device="cuda") as w:
            w += 7
        if {writer == "reader"}:
            w = client.get("w")
        say("ready"); pause()
        try:
            w.zero_()
            torch.cuda.synchronize()
        except RuntimeError as error:
            say("CUDA error" in str(error))
    """
    program = run(daemon, code)
    assert program.hear() == "ready"
    held = client.get("w")
    program.resume()
    assert program.finish() == "True"
    assert held.tolist() == client.get("w").tolist() == [7] * 4


def test_which_tensors_are_read_only(client):
    client.put("w", {"gpu": torch.ones(4).cuda(), "host": torch.ones(4)})
    got = client.get("w")
    weight = got["gpu"]
    ours = [weight, weight[1:], torch.from_dlpack(weight[2:]), sent(weight), sent(weight[1:])]
    assert all(map(storages.is_read_only, ours))
    private = [
        got["host"],
        weight.clone(),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
    ]
    assert not any(map(storages.is_read_only, private))
    assert all(each.add_(1).tolist() == [2] * 4 for each in private)
    with client.create("made", 2, torch.int32, device="cuda") as made:
        assert not storages.is_read_only(made)
        with pytest.raises(DeviceError, match="after the block"):
            sent(made)
    assert storages.is_read_only(made)


def test_entries_and_held_tensors_outlive_the_daemon(daemon, client, caplog):
    client.put("w", torch.arange(3), device="cuda")
    client.put("replaced", torch.ones(2), device="cuda")
    lease = client.lease("w")
    old = client.get("replaced")
    client.put("replaced", torch.zeros(2), device="cuda")
    for interrupt in (daemon.crash, lambda: daemon.ctl("restart")):
        interrupt()
        assert lease.tensors.tolist() == client.get("w").tolist() == [0, 1, 2]
        assert (sent(old).tolist(), client.get("replaced").tolist()) == ([1, 1], [0, 0])
        wait_until(lambda: client.stats().num_leases == 2)
    client.connection.channel.stop()
    daemon.kill()
    assert (lease.tensors.tolist(), old.tolist()) == ([0, 1, 2], [1, 1])
    with pytest.warns(RuntimeWarning, match="sending a copy"):
        arrived = sent(lease.tensors[1:])
    assert (arrived.is_cuda, arrived.tolist()) == (True, [1, 2])
    assert caplog.records == []


def test_no_byte_of_a_segment_is_left_over_from_earlier_use(client):
    client.put("w", [torch.ones(3, dtype=torch.uint8).cuda() for _ in range(2)])
    first, _ = client.get("w")
    whole = cuda_memory.find(first.data_ptr()).as_source().owner
    assert (whole.numel(), whole.sum().item()) == (2 * MIB, 6)


def test_any_thread_may_use_any_gpu(client):
    def on_a_new_thread(call):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call).result()

    last = torch.device("cuda", torch.cuda.device_count() - 1)
    tree = {"host": torch.ones(2), "first": torch.ones(2).cuda()}
    on_a_new_thread(lambda: client.put("w", tree, device=last))
    got = on_a_new_thread(lambda: client.get("w"))
    assert [(each.device, each.tolist()) for each in got.values()] == [(last, [1, 1])] * 2
    on_a_new_thread(got.clear)
    assert (client.stats().num_leases, torch.cuda.current_device()) == (0, 0)


def test_an_interrupt_after_any_call_leaks_nothing(client):
    ones = torch.ones(4, device="cuda")
    client.put("w", ones)
    files = ("cuda_vmm.py", "cuda_driver.py", "cuda_memory.py", "cuda_graphs.py")
    client.get("w")
    room = free()
    fds = len(os.listdir("/proc/self/fd"))
    calls_left = 0

    def interrupt(frame, event, _):
        nonlocal calls_left
        is_finalizer = frame.f_code.co_name == "_close_all"
        if is_finalizer or not frame.f_code.co_filename.endswith(files):
            return None
        # A generator "returns" at each yield too, where no real interrupt skips its clean-up.
        if event == "return" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls_left -= 1
            if calls_left == 0:
                raise KeyboardInterrupt
        return interrupt

    for count in range(1, 1000):
        calls_left = count
        sys.settrace(interrupt)
        try:
            client.put("w", ones)
            client.get("w")
        except KeyboardInterrupt:
            continue
        finally:
            sys.settrace(None)
        break
    assert 20 < count < 999
    assert [(entry.state, entry.num_leases) for entry in client.list(all=True)] == [("current", 0)]
    wait_until(lambda: free() >= room and len(os.listdir("/proc/self/fd")) <= fds)


def test_a_failed_put_frees_its_memory_though_its_traceback_is_kept(client, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    before = free()
    monkeypatch.setattr(cuda_memory, "upload", fail)
    with pytest.raises(KeyboardInterrupt) as kept:
        client.put("w", torch.ones(8 * MIB), device="cuda")
    assert (client.list(all=True), kept.tb is not None) == ([], True)
    wait_until(lambda: free() > before - 16 * MIB)


def test_a_failed_get_keeps_its_lease_for_as_long_as_its_memory_is_open(client, monkeypatch):
    def fail_at_the_second(storage, offset, layout):
        addresses.append(storage.data_ptr())
        if len(addresses) == 2:
            raise KeyboardInterrupt
        return over_storage(storage, offset, layout)

    addresses = []
    over_storage = tensors.over_storage
    client.put("w", [torch.ones(1), torch.ones(2)], device="cuda")
    monkeypatch.setattr(tensors, "over_storage", fail_at_the_second)
    with pytest.raises(KeyboardInterrupt) as kept:
        client.get("w")
    assert client.stats().num_leases == 1
    del kept
    gc.collect()
    assert (cuda_memory.find(addresses[0]), client.stats().num_leases) == (None, 0)


def test_memory_is_unmapped_only_after_the_work_that_uses_it(simulator, client):
    client.put("w", torch.ones(4), device="cuda")
    weight = client.get("w")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        doubled = weight * 2
    weight.record_stream(stream)
    del weight
    assert (simulator.simEarlyUnmaps(), client.stats().num_leases) == (0, 0)
    assert doubled.tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_no_fd_of_the_memory(client):
    client.put("w", torch.ones(4), device="cuda")
    grant = read.acquire(client.connection, Get("w"))
    (handle,) = grant.handles
    pid = os.fork()
    if pid == 0:
        os._exit(handle.fd != -1)
    assert (os.waitpid(pid, 0)[1], handle.fd >= 0) == (0, True)


@pytest.mark.parametrize(
    ("setup", "cure"),
    [
        ("os.environ['CUDA_SIM_NO_FDS'] = '1'", 'strategy="cuda_ipc"'),
        ("sys.modules['cuda.bindings'] = None", "pip install 'cuda-bindings==13.*'"),
        ("os.environ['CUDA_SIM_EXCLUSIVE'] = '1'", "--compute-mode=DEFAULT"),
    ],
)
def test_what_is_missing_is_named_with_its_cure(simulator, daemon, client, run, setup, cure):
    anchor = "client.put('anchor', np.ones(1), device='cuda'); say('ready'); pause()"
    if "EXCLUSIVE" in setup:
        assert run(daemon, f"{setup}\n{anchor}").hear() == "ready"
    code = f"""
        {setup}
        try:
            client.put("w", np.ones(1), device="cuda")
        except shmtensor.DeviceError as error:
            say(error)
    """
    assert cure in run(daemon, code).finish()
    assert client.list("w", all=True) == []


def test_the_other_ways_to_read(gpu, client, tmp_path):
    tree = {"a": torch.arange(6).cuda(), "b": torch.ones(2).cuda(), "host": torch.ones(1)}
    client.put_many({"x": tree, "y": tree})
    assert [each["a"].tolist() for each in client.get_many(["x", "y"])] == [[*range(6)]] * 2
    assert client.get("x", keys=["b"], mode="read_only")["b"].tolist() == [1, 1]
    lease = pickle.loads(pickle.dumps(client.lease("x")))
    view = lease.tensors["a"][2:]
    assert sent(torch.from_dlpack(view)).tolist() == [2, 3, 4, 5]
    assert shmtensor.unshared(sent(lease.tensors)) == []
    with pytest.raises(DeviceError, match="send the tensor itself"):
        reductions.reduce_tensor(view)
    torch.save(sent(lease.tensors), tmp_path / "w.pt")
    assert (tmp_path / "w.pt").stat().st_size < 10_000
    assert torch.load(tmp_path / "w.pt")["a"].add_(1).tolist() == [*range(1, 7)]
    with pytest.raises(InvalidRequestError, match="omit strategy="):
        client.clone("x", "z", strategy="cuda_ipc")
    with pytest.raises(shmtensor.ShmTensorError, match="readers"):
        client.clone("x", "z", readers="everyone")
    assert cuda.name_of(view.device) == gpu


def test_a_broadcast_of_weights_spares_equal_ones_and_refuses_to_write(client):
    def receive(value):
        def broadcast(group, targets, bucket_size, src):
            for target in targets:
                target.fill_(value)

        copying_calls._sparing_equal_tensors(broadcast)(None, [weight], MIB)

    client.put("w", torch.ones(4), device="cuda")
    weight = client.get("w")
    receive(1)
    with pytest.raises(DeviceError, match="bind every rank to the same version"):
        receive(2)
    assert weight.tolist() == [1] * 4


def test_tensors_are_aligned_wherever_they_lay_on_the_host(client):
    file = torch.arange(1000.0)
    tree = {"a": file[2:9], "b": file[9:100], "c": file[101:]}
    client.put("w", tree, device="cuda")
    for key, tensor in client.get("w").items():
        assert (tensor.data_ptr() % 512, tensor.tolist()) == (0, tree[key].tolist())


class CopiesBetweenGpus(TorchDispatchMode):
    """Counts those that have our memory at one end."""

    count = 0

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        result = call(*args, **kwargs or {})
        if call in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            ends = [each for each in (*args[:2], result) if torch.is_tensor(each) and each.is_cuda]
            if len({each.device for each in ends}) == 2:
                self.count += any(cuda_memory.find(each.data_ptr()) for each in ends)
        return result


@pytest.fixture
def trainer():
    """A module on the second GPU."""
    if torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    return torch.nn.Linear(5 * 1024, 1024).to("cuda:1")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pushed", ["module", "dict"])
def test_bytes_from_a_gpu_that_is_no_peer_pass_through_the_host(
    client, monkeypatch, trainer, dtype, pushed
):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: False)
    client.put_module("w", torch.nn.Linear(5 * 1024, 1024).to(dtype), device="cuda:0")
    with CopiesBetweenGpus() as copies:
        client.update("w", trainer if pushed == "module" else trainer.state_dict(), dtype=dtype)
    assert copies.count == 0
    got = client.get("w")["weight"]
    assert got.device.index == 0
    assert torch.equal(got.cpu(), trainer.weight.to(dtype).cpu())


def test_a_trainers_gpu_may_write_its_cast_to_a_peer(client, monkeypatch, trainer):
    from shmtensor._segments.cuda_vmm import VmmWriter

    client.put_module("w", torch.nn.Linear(5 * 1024, 1024).bfloat16(), device="cuda:0")
    admitted = set()
    admit = VmmWriter._admit

    def noting(writer, indexes):
        admitted.update(indexes)
        admit(writer, indexes)

    monkeypatch.setattr(VmmWriter, "_admit", noting)
    client.update("w", trainer)
    assert 1 in admitted
    assert torch.equal(client.get("w")["weight"].cpu(), trainer.weight.bfloat16().cpu())
