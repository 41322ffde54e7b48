"""`share`: writable memory that every holder sees."""

import gc
import io
import os

import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError, OutOfSpaceError
from shmtensor._frameworks.torch import private
from tests.harness import MIB, STRATEGIES

pytestmark = pytest.mark.both_strategies


@pytest.mark.slow
@pytest.mark.parametrize("torch_strategy", STRATEGIES)
def test_a_tensor_that_torch_moved_is_adopted_and_outlives_its_producer(
    daemon, client, run, torch_strategy
):
    code = f"""
        import torch
        torch.multiprocessing.set_sharing_strategy({torch_strategy!r})
        tensor = torch.arange(6.0).share_memory_()
        address = tensor.data_ptr()
        client.share("w", {{"all": tensor, "tail": tensor[4:]}})
        say(tensor.data_ptr() == address)
        pause()
        tensor[0] = 10
        say(tensor.tolist())
    """
    producer = run(daemon, code)
    assert producer.hear() == "True"
    got = client.get("w")
    assert got["all"].is_shared()
    got["tail"] += 100
    producer.resume()
    expected = [10.0, 1.0, 2.0, 3.0, 104.0, 105.0]
    assert producer.finish() == str(expected)
    del got
    assert client.get("w")["all"].tolist() == expected
    client.delete("w")
    daemon.wait_until_empty()


@pytest.mark.parametrize("can_swap", [True, False], ids=["this torch", "older torch"])
def test_a_private_tensor_moves_in_place_with_all_its_views(client, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(private, "can_swap_memory", lambda: False)
    tensor = torch.arange(4.0)
    view_outside_the_tree = tensor[2:]
    entry = client.share("w", [tensor, torch.empty(0), "note"])
    assert tensor.is_shared()
    assert (entry.writable, entry.num_leases) == (True, 1)
    client.get("w")[0].add_(1)
    assert view_outside_the_tree.tolist() == [3, 4]


def loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("make", [torch.clone, loaded])
def test_a_tensor_that_an_array_views_is_refused_until_the_array_is_gone(client, make):
    tensor = make(torch.arange(4.0))
    array = tensor[1:].numpy()[1:]
    with pytest.raises(InvalidRequestError, match=r"tree\['w'\]: a NumPy array views it"):
        client.share("w", {"w": tensor})
    tensor += 1
    assert array.tolist() == [3, 4]
    del array
    client.share("w", {"w": tensor})
    tensor.numpy()[0] = 7
    assert client.get("w")["w"].tolist() == [7, 2, 3, 4]


def hidden_array(tensor):
    array = tensor.numpy()
    gc.freeze()
    return array


@pytest.mark.skipif(not private.can_swap_memory(), reason="this torch frees the memory itself")
@pytest.mark.parametrize(
    "view", [np.from_dlpack, lambda tensor: np.from_dlpack(tensor.detach()[1:]), hidden_array]
)
def test_a_view_that_cannot_be_identified_keeps_the_old_memory(client, view):
    tensor = torch.ones(1000)
    array = view(tensor)
    try:
        client.share("w", tensor)
    finally:
        gc.unfreeze()
    (old,) = storages_kept_by(tensor)
    assert old.data_ptr() <= array.ctypes.data < old.data_ptr() + old.nbytes()
    assert array.all()


def storages_kept_by(tensor):
    attributes = vars(tensor.untyped_storage()).values()
    return [each for each in attributes if isinstance(each, torch.UntypedStorage)]


def test_the_old_memory_is_freed_where_every_user_is_known(client):
    model = torch.nn.BatchNorm1d(2)
    model(torch.ones(2, 2)).sum().backward()
    whole = torch.ones(4, 4)
    rows = list(whole)
    tree = {**model.state_dict(), "row": rows[0], "slice": loaded(whole)[1:]}
    client.share("w", tree)
    assert not any(map(storages_kept_by, tree.values()))


def test_other_users_of_a_storage_are_not_taken_for_arrays(client):
    tensor = loaded(torch.zeros(8))[2:]
    in_a_variable = tensor.detach()
    in_a_list = [tensor.data]
    weight = torch.ones(6, requires_grad=True)
    saved_for_backward = weight * tensor.detach()
    garbage = [tensor.numpy()]
    garbage.append(garbage)
    del garbage
    client.share("w", tensor)
    client.get("w").fill_(3)
    saved_for_backward.sum().backward()
    assert in_a_variable.tolist() == in_a_list[0].tolist() == weight.grad.tolist() == [3] * 6


def test_a_module_keeps_its_parameters_and_trains_in_shared_memory(client):
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
    )
    model[2].weight = weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    client.share("model", model)
    got = client.get("model")
    before = got["0.weight"].clone()
    model(torch.randn(8, 2)).square().sum().backward()
    optimizer.step()
    assert model[0].weight is weight
    assert got["0.weight"] is got["2.weight"]
    assert not torch.equal(got["0.weight"], before)
    assert all(torch.equal(got[name], value) for name, value in model.state_dict().items())


def test_the_sharers_own_tensors_hold_a_lease(daemon, client):
    tensor = torch.ones(MIB)
    client.share("w", tensor)
    view = tensor[:1]
    del tensor
    client.delete("w")
    assert client.stats().retired_bytes == 4 * MIB
    del view
    daemon.wait_until_empty()


def test_memory_shared_under_two_names_counts_once(client):
    tensor = torch.ones(MIB)
    client.share("a", tensor)
    client.share("b", client.get("a"))
    assert client.stats().used_bytes == 4 * MIB
    client.delete("a")
    tensor += 1
    assert client.get("b")[0] == 2


def test_other_modes_and_numpy(client):
    tensor = torch.zeros(2)
    client.share("w", tensor)
    client.get("w", framework="numpy")[0] = 1
    client.get("w", mode="copy_on_write")[1] = 5
    watcher = client.get("w", mode="read_only")
    tensor += 1
    assert watcher.tolist() == tensor.tolist() == [2, 1]


def test_more_storages_than_fit_one_message(daemon, client):
    tensors = [
        torch.tensor([n]).share_memory_() if n % 2 else torch.tensor([n]) for n in range(600)
    ]
    client.share("w", dict(enumerate(tensors)))
    assert [tensor.item() for tensor in client.get("w").values()] == list(range(600))
    before = len(os.listdir("/proc/self/fd"))
    one = client.get("w", keys=[7])
    assert one[7].item() == 7
    assert len(os.listdir("/proc/self/fd")) <= before + 1


def test_a_reader_short_of_fds_is_told_so(daemon, client, run):
    client.share("w", [torch.ones(1) for _ in range(100)])
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        try:
            client.get("w", framework="numpy")
        except shmtensor.OutOfSpaceError as error:
            say(error)
        say(client.stats().num_leases)
    """
    message, leases = run(daemon, code).finish().splitlines()
    assert "out of file descriptors (its limit is 64)" in message
    assert leases == "0"


@pytest.mark.skipif(not private.can_swap_memory(), reason="this torch moves a storage at once")
def test_a_refusal_leaves_the_tensors_private(start_daemon, strategy, tmp_path):
    client = start_daemon("--max-bytes", "1MiB", "--strategy", strategy).connect()
    tensor = torch.ones(MIB)
    with pytest.raises(OutOfSpaceError):
        client.share("w", tensor)
    with pytest.raises(InvalidRequestError, match=r"tree\[1\].*put\(\)"):
        client.share("w", [tensor, np.ones(2)])
    with pytest.raises(InvalidRequestError, match="maps a file"):
        client.share("w", torch.from_file(str(tmp_path / "file"), shared=True, size=4))
    with pytest.raises(InvalidRequestError, match="separate storages over the same memory"):
        client.share("w", [tensor, torch.from_numpy(tensor.numpy())])
    assert not tensor.is_shared()
    assert client.list(all=True) == []
