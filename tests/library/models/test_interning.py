"""`intern` shares equal bytes, and changes nothing that a program can see."""

import copy
import ctypes
import dataclasses
import gc
import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shmtensor
from shmtensor import unshared
from shmtensor._frameworks.torch import private, storage_fields
from shmtensor._models import interning
from shmtensor._models.interning import entries, report
from tests.harness import slow_except, torchscript, wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning"
)

INPUT = torch.linspace(-1, 1, 3 * 128).reshape(3, 128)
WEIGHT = 128 * 128 * 4


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 128)).eval()


def size_of(model):
    return sum(each.nbytes for each in model.state_dict().values())


def reloaded(value, save=torch.save, load=lambda file: torch.load(file, weights_only=False)):
    file = io.BytesIO()
    save(value, file)
    file.seek(0)
    return load(file)


def leases(client):
    return sorted(entry.num_leases for entry in client.list())


@pytest.fixture(params=["swapping", "old torch"])
def any_torch(request, monkeypatch):
    if request.param == "old torch":
        monkeypatch.setattr(private, "can_swap_memory", lambda: False)


@pytest.fixture
def swapping():
    if not private.can_swap_memory():
        pytest.skip("this torch cannot exchange a storage's memory")


def test_equal_models_share_one_entry_which_goes_with_the_last(client, any_torch):
    models = [build(), build()]
    expected = models[0](INPUT).detach()
    objects = list(map(id, models[0].parameters()))
    for model in models:
        result = client.intern(model)
        assert result == shmtensor.InternReport(size_of(model), 0, {}, {})
        assert torch.equal(model(INPUT), expected)
        assert unshared(model) == []
    assert list(map(id, models[0].parameters())) == objects
    assert leases(client) == [2]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.shared_bytes = 0
    del model, models[0]
    wait_until(lambda: leases(client) == [1])
    models.clear()
    wait_until(lambda: client.stats().used_bytes == 0)


def test_a_second_call_needs_no_daemon(client, daemon):
    model = build()
    client.intern(model)
    daemon.stop()
    assert client.intern(model).already_shared == {report.IN_AN_ENTRY: size_of(model)}


def test_names_and_order_do_not_matter(client):
    first = build().state_dict()
    second = [*reversed(build().state_dict().values())]
    client.intern(first)
    client.intern({"other": second, "note": "text"})
    assert leases(client) == [2]


@pytest.mark.parametrize("place", [0, 1234, -1])
def test_models_that_differ_in_one_bit_each_keep_their_own(client, place):
    def changed():
        model = build()
        model[2].weight.data.view(torch.int32).view(-1)[place] ^= 1
        return model

    makers = [build, changed, build, changed]
    models = [make() for make in makers]
    for model in models:
        assert client.intern(model).private_bytes == 0
    for model, make in zip(models, makers, strict=True):
        assert torch.equal(model[2].weight, make()[2].weight)
    wait_until(lambda: leases(client) == [2, 2])
    assert [entry.version for entry in client.list()] == [1, 1]
    del models[::2]  # the entry that is left must still be found
    wait_until(lambda: leases(client) == [2])
    models.append(changed())
    client.intern(models[-1])
    assert leases(client) == [3]


def test_a_buffer_that_differs_does_not_keep_the_weights_apart(client):
    first = build()
    second = build()
    second[1].running_mean += 1
    client.intern(first)
    assert client.intern(second).private_bytes == 0
    assert (first[1].running_mean.sum(), second[1].running_mean.sum()) == (0, 128)
    assert sorted(entry.nbytes for entry in client.list())[0] == 512
    assert leases(client) == [1, 2]


class Tagged(nn.Parameter):
    pass


def test_views_ties_subclasses_and_loose_tensors_follow(client, swapping):
    model = build()
    model[2].weight = model[0].weight
    model[0].bias = Tagged(torch.ones(128))
    model.table = {"rows": [torch.arange(500)]}
    model.sparse = torch.eye(9).to_sparse()
    model.later = nn.LazyLinear(3)
    model.absent = torch.empty(9, device="meta")
    view = model[0].weight.detach()[1:]
    with torch.inference_mode(), torch.device("meta"):
        assert client.intern(model).private_bytes == 0
    assert unshared([view, model.table, model[0].bias, model.sparse.values()]) == []
    assert type(model[0].bias) is Tagged
    view[0, 0] = 5
    assert model[2].weight[1, 0] == 5


def test_an_old_torch_moves_only_storages_whose_users_it_sees(client, monkeypatch):
    monkeypatch.setattr(private, "can_swap_memory", lambda: False)
    model = build()
    model.row = model[2].weight.detach()[3]
    outside = model[0].weight.detach()[1:]
    assert client.intern(model).reasons == {report.UNSEEN_USERS: WEIGHT}
    assert unshared(model) == ["0.weight"]
    outside[0, 0] = model.row[0] = 5
    assert model[0].weight[1, 0] == model[2].weight[3, 0] == 5


def quantized():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = build()
    quantize_(model, Int8WeightOnlyConfig())
    return model


KINDS = {
    "loaded": lambda: reloaded(build()),
    "scripted": lambda: torch.jit.script(build()),
    "traced": lambda: torch.jit.trace(build(), INPUT),
    "jit.load": lambda: reloaded(torch.jit.script(build()), torch.jit.save, torch.jit.load),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(build())),
    "frozen, loaded": lambda: reloaded(KINDS["frozen"](), torch.jit.save, torch.jit.load),
    "exported": lambda: reloaded(
        torch.export.export(build(), (INPUT,)), torch.export.save, torch.export.load
    ),
    "torchao": quantized,
}


@pytest.mark.parametrize("kind", slow_except(["loaded", "jit.load", "frozen"], KINDS))
def test_each_kind_of_model_moves_whole(client, swapping, kind):
    if kind not in ("loaded", "exported", "torchao"):
        torchscript()
    with torch.no_grad():
        models = [KINDS[kind](), KINDS[kind]()]
        for model in models:
            call = model.module() if kind == "exported" else model
            expected = [call(INPUT) for _ in range(3)][-1]
            result = client.intern(model)
            assert (result.reasons, result.already_shared) == ({}, {})
            assert result.shared_bytes > WEIGHT // 2
            assert client.intern(call).already_shared == {report.IN_AN_ENTRY: result.shared_bytes}
            assert torch.equal(call(INPUT), expected)
    assert leases(client) == [2]


def test_the_weights_that_freezing_has_put_in_a_list_move_too(client, swapping):
    model = nn.LSTM(128, 32).eval()
    frozen = torchscript().freeze(torch.jit.trace(model, INPUT))
    expected = frozen(INPUT)[0]
    assert client.intern(frozen).shared_bytes >= size_of(model)
    assert torch.equal(frozen(INPUT)[0], expected)


@pytest.mark.parametrize("make", [build, KINDS["loaded"]], ids=["built", "loaded"])
@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.from_dlpack])
def test_what_an_array_views_stays(client, swapping, make, view):
    model = make()
    state = model.state_dict()  # whose tensors are no obstacle
    arrays = [view(model[0].weight.detach()), view(model[1].running_var)]
    assert client.intern(model).reasons == {report.VIEWED: WEIGHT + 512}
    assert unshared(state) == ["0.weight", "1.running_var"]
    assert model[2].weight.untyped_storage().resizable() == (make is build)
    model[0].weight.data.fill_(3)
    model[1].running_var.fill_(3)
    assert all((array == 3).all() for array in arrays)


@pytest.mark.parametrize("view", [np.from_dlpack, torch.from_dlpack])
def test_a_dlpack_view_stays_although_gc_freeze_hides_it(client, view):
    model = build()
    alias = view(model[0].weight.detach())
    gc.freeze()
    assert client.intern(model).reasons == {report.VIEWED: WEIGHT}
    model[0].weight.data.fill_(3)
    assert (alias == 3).all()


def test_a_dlpack_view_stays_while_another_thread_computes(client):
    tensor = torch.ones(1 << 16)
    array = np.from_dlpack(tensor)
    done = threading.Event()

    def compute():
        while not done.is_set():
            torch.ones(64, 64).sum()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(compute)
        try:
            assert client.intern([tensor]).reasons == {report.VIEWED: tensor.nbytes}
        finally:
            done.set()
    tensor.fill_(3)
    assert (array == 3).all()


def test_each_other_cause_is_reported(client):
    sliced = torch.ones(50)
    part = sliced.untyped_storage()[8:16]
    tree = [
        torch.from_numpy(np.ones(10, np.uint8)),
        torch.ones(20, dtype=torch.uint8).share_memory_(),
        np.ones(30, np.uint8),
        torch.ones(10).to_mkldnn(),
        sliced,
    ]
    reasons = {
        report.BORROWED: 10,
        report.SHARED_FOR_WRITING: 20,
        report.NOT_TORCH: 30,
        report.PACKED: 40,
        report.VIEWED: 200,
    }
    assert client.intern(tree) == shmtensor.InternReport(0, 300, reasons, {})
    assert (client.list(), part.data_ptr()) == ([], sliced.data_ptr() + 8)
    with pytest.raises(shmtensor.InvalidRequestError, match="found no tensor in this str"):
        client.intern("a name")


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_a_mapped_file_is_left_but_for_what_was_rewritten(client, swapping, tmp_path, format):
    if format == "torch":
        torch.save(build().state_dict(), tmp_path / "file")
        state = torch.load(tmp_path / "file", mmap=True)
    else:
        save_file(build().state_dict(), tmp_path / "file")
        state = load_file(tmp_path / "file")
    assert client.intern(state).already_shared == {report.IN_A_FILE: size_of(build())}
    assert client.list() == []
    alignment = state["2.weight"].data_ptr() % 64
    state["2.weight"] += 1
    assert client.intern(state).private_bytes <= 8192
    assert "2.weight" not in unshared(state)
    assert state["2.weight"].data_ptr() % 64 == alignment
    expected = build().state_dict()
    expected["2.weight"] += 1
    assert all(torch.equal(state[name], expected[name]) for name in state)


def test_the_model_still_writes_saves_copies_and_resizes(client, any_torch, tmp_path):
    model = build()
    other = build()
    client.intern(model)
    client.intern(other)
    for twin in (copy.deepcopy(model), reloaded(model)):
        assert torch.equal(twin(INPUT), other(INPUT))
    save_file(model.state_dict(), tmp_path / "file")
    model[0].weight.data[5, 5] = 9
    assert torch.equal(other[0].weight, build()[0].weight)
    assert 0 < client.intern(model).reasons[report.WRITTEN] <= 4096
    assert model[1].running_var.resize_(9000)[:128].sum() == 128
    with warnings.catch_warnings(action="error"):
        assert model.share_memory()[0].weight[5, 5] == 9
    wait_until(lambda: leases(client) == [1])


def test_torch_lays_a_storage_out_as_we_expect():
    loaded = reloaded(torch.ones(9)).untyped_storage()
    borrowed = torch.from_numpy(np.ones(9))
    assert storage_fields.owns_its_memory(loaded)
    assert not storage_fields.owns_its_memory(borrowed.untyped_storage())
    assert not storage_fields.is_borrowed(loaded[1:5])
    assert storage_fields.is_borrowed(borrowed.untyped_storage()[1:5])
    storage_fields.make_resizable(borrowed.untyped_storage())
    assert borrowed.resize_(900)[:9].sum() == 9


def test_a_full_daemon_raises_and_leaves_the_model_whole(start_daemon):
    model = build()
    with start_daemon("--max-bytes", "64KiB").connect() as client:
        with pytest.raises(shmtensor.OutOfSpaceError):
            client.intern(model)
        wait_until(lambda: client.stats().used_bytes == 0)
    assert torch.equal(model(INPUT), build()(INPUT))


def test_a_large_model_goes_in_batches(client, any_torch, monkeypatch):
    monkeypatch.setattr(entries, "BATCH_BYTES", WEIGHT - 1)
    models = [build(), build()]
    for model in models:
        assert client.intern(model).private_bytes == 0
        assert torch.equal(model(INPUT), build()(INPUT))
    assert leases(client) == [2, 2, 2, 2]


def test_training_computes_the_same_and_lets_go(client, any_torch):
    gc.collect()
    models = [build().train(), build().train()]
    client.intern(models[0])
    array = models[0][0].weight.detach().numpy()
    models[0][0].bias.data += 0
    assert not interning.let_go_if_overwritten()
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            model(INPUT).square().sum().backward()
            optimizer.step()
            assert interning.let_go_if_overwritten() == (model is models[0] and step == 0)
    assert np.array_equal(array, models[1][0].weight.detach().numpy())
    assert torch.equal(models[0](INPUT), models[1](INPUT))
    wait_until(lambda: client.stats().used_bytes == 0)
    assert client.intern(models[0]).reasons == {report.VIEWED: WEIGHT}


def test_a_watched_model_does_not_keep_its_entry_for_a_few_tensors(client, any_torch):
    client.put_module("loaded", build())
    model = client.bind("loaded", build())
    interning.watch(model)
    assert client.intern(model).already_shared == {report.IN_AN_ENTRY: size_of(model)}
    model[2].half()
    assert client.intern(model) == shmtensor.InternReport(size_of(model), 0, {}, {})
    wait_until(lambda: client.info("loaded").num_leases == 0)
    assert torch.equal(model[:2](INPUT), build()[:2](INPUT))


@pytest.mark.parametrize(
    "kept_as",
    [int, ctypes.c_void_p, lambda at: [ctypes.cast(at, ctypes.POINTER(ctypes.c_float))]],
    ids=["number", "pointer", "list"],
)
def test_a_weight_stays_if_the_model_has_its_address(client, kept_as):
    model = build()
    address = model[0].weight.data_ptr()
    model[2].kept = kept_as(address)
    assert client.intern(model).reasons == {report.VIEWED: WEIGHT}
    ctypes.c_float.from_address(address).value = 7
    assert model[0].weight[0, 0] == 7
    del model[2].kept
    assert client.intern(model).reasons == {}


@pytest.mark.slow
def test_a_transfer_that_is_under_way_reaches_its_weight(daemon, run, tmp_path):
    code = f"""
        import torch
        from torch import distributed, nn

        def broadcast(weight):
            return distributed.broadcast(weight, 1, async_op=True)

        def send(weight):
            return distributed.isend(weight, 0) if rank else distributed.irecv(weight, 1)

        rank = 0 if os.fork() else 1
        distributed.init_process_group("gloo", "file://{tmp_path}/group", rank=rank, world_size=2)
        turns = distributed.new_group()
        for start, how in [(broadcast, ""), (broadcast, "alias"), (broadcast, "ddp"), (send, "")]:
            model = nn.Linear(64, 64, bias=False)
            wrapper = nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
            nn.init.constant_(model.weight, rank)
            weights = [model.weight.data if how == "alias" else model.weight]
            if rank:
                distributed.barrier(turns)
            with torch.no_grad():
                work = start(weights[0])
            if not rank:
                during = client.intern(wrapper).private_bytes
                distributed.barrier(turns)
            work.wait()
            del work
            if not rank:
                say(during, model.weight.sum().item(), client.intern(wrapper).private_bytes)
        distributed.barrier()
        if not rank:
            os.wait()
        os._exit(0)
    """
    assert run(daemon, code).finish().splitlines() == ["16384 4096.0 0"] * 4
