"""Our tensors and clients, passed through torch.multiprocessing."""

import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.harness import MIB, PATIENCE, START_METHODS, STRATEGIES, child, mapped_file, wait_until


@pytest.fixture(params=STRATEGIES)
def torch_strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield request.param
    torch.multiprocessing.set_sharing_strategy(before)


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def report(argument, inbox, outbox):
    for tensor in (argument, inbox.get()):
        outbox.put((mapped_file(tensor), tensor[:2].tolist(), tensor[-1].item()))


@pytest.mark.both_strategies
@pytest.mark.parametrize("method", START_METHODS)
def test_arguments_and_queues_carry_no_copy_and_the_values_that_the_sender_saw(client, method):
    client.put("w", torch.zeros(4 * MIB))
    tensor = client.get("w")
    tensor[1] = 7
    address, context = tensor.data_ptr(), multiprocessing.get_context(method)
    inbox, outbox = context.Queue(), context.Queue()
    with child(method, report, tensor, inbox, outbox):
        inbox.put(tensor[1:])
        assert outbox.get(timeout=PATIENCE) == (mapped_file(tensor), [0, 7], 0)
        assert outbox.get(timeout=PATIENCE) == (mapped_file(tensor), [7, 0], 0)
    assert tensor.data_ptr() == address
    assert "shmtensor" in mapped_file(tensor)
    wait_until(lambda: client.stats().num_leases == 1)


def test_only_changed_pages_travel(client):
    client.put("w", [torch.zeros(4 * MIB), torch.zeros(5)])
    big, small = client.get("w")
    assert big.sum() == 0
    assert len(ForkingPickler.dumps(big)) < 2000
    big[MIB] = small[0] = 1
    assert 4096 < len(ForkingPickler.dumps(big[:1])) < 70_000
    arrived = sent(big)
    assert torch.equal(arrived, big)
    arrived[0] = 5
    assert big[0] == 0
    assert sent(arrived)[[0, 1, MIB]].tolist() == [5, 0, 1]


def test_a_tensor_in_flight_keeps_its_version_with_one_lease(daemon, client):
    client.put("w", {n: torch.full((3,), n) for n in range(50)})
    packed = ForkingPickler.dumps(client.get("w"))
    assert client.delete("w").num_leases == 1
    arrived = pickle.loads(packed)
    assert (arrived[49].tolist(), client.stats().num_leases) == ([49] * 3, 1)
    del arrived
    daemon.wait_until_empty()


def test_an_unclaimed_transfer_ends_with_its_sender(daemon, client, run):
    client.put("w", torch.ones(2))
    code = """
        from multiprocessing.reduction import ForkingPickler
        ForkingPickler.dumps(client.lease("w", framework="numpy"))
        client.close()
        say("sent")
        pause()
    """
    sender = run(daemon, code)
    sender.hear()
    wait_until(lambda: client.info("w").num_leases == 1)
    assert client.delete("w").holders[0].pid == sender.pid
    sender.finish()
    daemon.wait_until_empty()


def test_every_kind_of_tensor_arrives_whole(client):
    z = torch.randn(4, dtype=torch.complex64)
    quantized = torch.quantize_per_tensor(torch.rand(4), 0.1, 1, torch.qint8)
    fp8 = torch.ones(3).to(torch.float8_e5m2)
    client.put("w", [z, z.conj(), z.conj().imag, quantized, torch.eye(3).to_sparse(), fp8])
    got = client.get("w")
    got.append(torch.nn.Parameter(got[0]))
    arrived = sent(got)
    assert repr(arrived) == repr(got)
    assert arrived[0].data_ptr() == arrived[1].data_ptr() == arrived[-1].data_ptr()
    assert all("shmtensor" in mapped_file(t) for t in (arrived[3], arrived[4].values(), arrived[5]))
    assert sent(got[5].untyped_storage()).tolist() == got[5].untyped_storage().tolist()


def test_ordinary_tensors_are_left_to_torch(client, torch_strategy):
    client.put("w", torch.ones(1))
    tensor = torch.zeros(3)
    sent(tensor).add_(1)
    assert tensor.tolist() == [1, 1, 1]


def add_and_return(argument, inbox, outbox, torch_strategy):
    torch.multiprocessing.set_sharing_strategy(torch_strategy)
    queued = inbox.get()
    assert argument.is_shared()
    assert queued.is_shared()
    assert queued.tolist() == [1, 0]
    outbox.put(queued)
    inbox.get()
    argument[0] += queued[1]


@pytest.mark.parametrize("moved_by", [None, *STRATEGIES])
@pytest.mark.parametrize("sender", ["producer", "reader"])
def test_a_shared_tensor_stays_shared_after_sending(client, torch_strategy, moved_by, sender):
    original = torch.tensor([0, 1, 0])
    if moved_by:
        torch.multiprocessing.set_sharing_strategy(moved_by)
        original.share_memory_()
        torch.multiprocessing.set_sharing_strategy(torch_strategy)
    client.share("w", original)
    tensor = original if sender == "producer" else client.get("w")
    context = multiprocessing.get_context("forkserver")
    inbox, outbox = context.Queue(), context.Queue()
    with child("forkserver", add_and_return, tensor, inbox, outbox, torch_strategy):
        inbox.put(tensor[1:])
        returned = outbox.get(timeout=PATIENCE)
        tensor[2] = 5
        inbox.put("written")
    assert original.tolist() == tensor.tolist() == client.get("w").tolist() == [5, 1, 5]
    assert returned.tolist() == [1, 5]


def test_with_the_daemon_dead_a_snapshot_is_copied_and_shared_memory_stays_shared(
    daemon, client, torch_strategy
):
    client.put("snapshot", torch.arange(3))
    client.share("shared", torch.zeros(2))
    snapshot, shared = client.get("snapshot"), client.get("shared")
    daemon.kill()
    with pytest.warns(RuntimeWarning, match="sending a copy"):
        assert sent(snapshot).tolist() == [0, 1, 2]
    assert "shmtensor" in mapped_file(snapshot)
    sent(shared).add_(1)
    assert shared.tolist() == [1, 1]


class Rows(Dataset):
    def __init__(self, client):
        self.client, self.tensor = client, client.get("rows")
        self.lease = client.lease("rows", framework="numpy")

    def __len__(self):
        return 6

    def __getitem__(self, index):
        fetched = self.client.get("rows")
        assert mapped_file(self.tensor) == mapped_file(self.lease.tensors) == mapped_file(fetched)
        self.client.put(f"seen/{index}", index)
        return self.tensor[index] + fetched[index] + int(self.lease.tensors[index])


@pytest.mark.slow
@pytest.mark.both_strategies
@pytest.mark.parametrize("method", START_METHODS)
def test_inside_dataloader_workers(client, method):
    client.put("rows", torch.arange(6))
    loader = DataLoader(Rows(client), 2, num_workers=2, multiprocessing_context=method)
    assert torch.cat(list(loader)).tolist() == [0, 3, 6, 9, 12, 15]
    assert len(client.list("seen/*")) == 6
    wait_until(lambda: client.stats().num_leases == 2)


def test_a_forked_worker_can_return_slices_that_it_inherited(client):
    client.put("rows", torch.arange(8).view(4, 2))
    loader = DataLoader(client.get("rows"), None, num_workers=2, multiprocessing_context="fork")
    rows = list(loader)
    assert torch.stack(rows).flatten().tolist() == list(range(8))
    assert "shmtensor" in mapped_file(rows[0])


@pytest.mark.parametrize("publish", ["put", "share"])
def test_a_stream_of_views_costs_one_mapping_and_one_lease(client, publish):
    getattr(client, publish)("rows", torch.arange(600).view(300, 2))
    rows = [sent(row) for row in client.get("rows")]
    assert [row.data_ptr() - rows[0].data_ptr() for row in rows] == list(range(0, 4800, 16))
    assert client.stats().num_leases == 1


def test_what_the_receiver_wrote_does_not_show_in_the_next_arrival(client):
    client.put("w", torch.zeros(2))
    tensor = client.get("w")
    first = sent(tensor).add_(1)
    assert (first.tolist(), sent(tensor).tolist()) == ([1, 1], [0, 0])
