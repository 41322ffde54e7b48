import numpy as np
import paddle
import pytest
from paddle import nn

import shmtensor
from shmtensor import InvalidRequestError
from shmtensor._models.paddle import bind, named_tensors
from tests.library.frameworks.optional import samples
from tests.library.frameworks.optional.samples import (
    DTYPES,
    MATRIX,
    WIDE_DTYPES,
    contents,
    shapes_of,
)

VIEWS = {
    "transposed": lambda matrix: matrix.T,
    "strided": lambda matrix: matrix[1:, ::2],
    "reversed": lambda matrix: matrix[1:, ::-2],
    "unaligned": lambda matrix: matrix[1, 1:],
}


def is_shared(tensor):
    return samples.is_the_daemons(tensor.data_ptr())


@pytest.mark.parametrize("dtype", DTYPES + WIDE_DTYPES)
def test_every_dtype_comes_without_a_copy_and_goes_back(through, dtype):
    sent = shapes_of(dtype)
    got = through(sent, "paddle")
    assert {tensor.dtype for tensor in got} == {getattr(paddle, dtype)}
    assert all(is_shared(tensor) for tensor in got if 0 not in tensor.shape)
    assert got[0].astype("float32").tolist() == sent[0].real.astype("float32").tolist()
    assert contents(through(got, "numpy")) == contents(sent)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_keep_their_values(through, view, dtype):
    matrix = paddle.to_tensor(MATRIX % 16).astype(dtype)
    _, got = through([matrix, view(matrix)], "paddle")
    assert is_shared(got)
    assert got.astype("float32").tolist() == view(MATRIX % 16).tolist()


def test_a_write_reaches_its_own_views_and_no_other_reader(client, through):
    matrix, transposed = through([MATRIX, MATRIX.T], "paddle")
    matrix[0, 1] = -1
    assert transposed[1, 0] == -1
    assert client.get("tree", framework="paddle")[0][0, 1] == 1


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "float8_e5m2fnuz", "<U2"])
def test_what_paddle_would_misread_is_refused_by_path(through, dtype):
    with pytest.raises(InvalidRequestError, match=rf"tree\['odd'\]: Paddle has no {dtype}; use"):
        through({"fine": MATRIX, "odd": np.ones(2, dtype)}, "paddle")


def test_what_has_no_plain_data_is_refused_by_path(client):
    with paddle.LazyGuard():
        lazy = nn.Linear(2, 2)
    for leaf, cause in [(lazy.weight, "no data"), (paddle.eye(2).to_sparse_coo(2), "sparse")]:
        with pytest.raises(InvalidRequestError, match=rf"tree\['odd'\]: .*{cause}"):
            client.put("never", {"odd": leaf})


def test_uint16_is_not_published_as_bfloat16(client):
    with pytest.raises(InvalidRequestError, match="UINT16"):
        client.put("never", paddle.ones([2], "int16").view(paddle.uint16))


def test_the_lease_lasts_as_long_as_the_tensors(client, through, wait_for_no_lease):
    tensor = through([MATRIX, MATRIX[:1]], "paddle", mode="read_only")[1]
    assert client.info("tree").num_leases == 1
    assert tensor.sum() == 15
    del tensor
    wait_for_no_lease()


def test_create_fills_in_place(client):
    with client.create("tree", (4, 6), "bfloat16", framework="paddle") as tensor:
        tensor[:] = paddle.to_tensor(MATRIX).astype("bfloat16")
    assert client.get("tree", framework="numpy").tolist() == MATRIX.tolist()


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.rnn, self.norm = nn.LSTM(4, 4), nn.BatchNorm1D(3)
        self.register_buffer("scale", paddle.rand([4]), persistable=False)
        self.register_buffer("nothing", paddle.empty([0]))
        self.eval()

    def forward(self, x):
        return self.last(self.norm(self.rnn(self.first(x))[0])) * self.scale


def test_a_bound_layer_runs_on_shared_memory(through, wait_for_no_lease):
    source, layer, x = Model(), Model(), paddle.rand([2, 3, 4])
    bind(layer, through(named_tensors(source), "paddle"))
    assert layer(x).tolist() == source(x).tolist()
    assert all(map(is_shared, [*layer.parameters(), layer.scale]))
    assert layer.last.weight is layer.first.weight
    assert not layer.first.weight.stop_gradient
    del layer
    wait_for_no_lease()


def test_a_lazy_layer_takes_the_entrys_dtype_and_needs_one_name_of_a_tie(through):
    with paddle.LazyGuard():
        layer = nn.Sequential(*[nn.Linear(4, 6, bias_attr=False)] * 2)
    bind(layer, through({"1.weight": MATRIX.astype("bfloat16")}, "paddle"))
    assert layer[0].weight.dtype == paddle.bfloat16
    assert is_shared(layer[0].weight)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("scale", None, "the entry has no such"),
        ("extra", MATRIX, "the layer has no such"),
        ("scale", MATRIX, r"\[4, 6\] in the entry, and \[4\] in the layer"),
        ("scale", np.ones(4, np.int32), "have .*int32"),
        ("last.weight", MATRIX[:, :4], "ties it to 'first.weight'"),
    ],
)
def test_a_mismatch_is_refused_by_name_and_changes_nothing(client, name, value, cause):
    layer, tree = Model(), named_tensors(Model()) | {name: value}
    if value is None:
        del tree[name]
    client.put("layer", tree)
    before = [tensor.data_ptr() for tensor in named_tensors(layer).values()]
    with pytest.raises(InvalidRequestError, match=f"cannot bind 'layer': '{name}': .*{cause}"):
        client.bind("layer", layer)
    assert [tensor.data_ptr() for tensor in named_tensors(layer).values()] == before


def test_the_clients_module_calls_take_a_layer(client):
    source, layer = paddle.nn.Linear(2, 3), paddle.nn.Linear(2, 3)
    client.put_module("layer", source)
    assert shmtensor.unshared(layer) == ["weight", "bias"]
    assert client.bind("layer", layer) is layer
    assert (shmtensor.unshared(layer), layer.weight.tolist()) == ([], source.weight.tolist())
    with pytest.raises(InvalidRequestError, match=r"^cannot bind 'layer': 'weight': its shape"):
        client.bind("layer", paddle.nn.Linear(3, 3))


def test_a_view_of_a_weight_in_a_list_is_refused(client):
    client.put_module("layer", source := nn.Linear(2, 3))
    layer = nn.Linear(2, 3)
    layer.kept = [layer.weight, {"rows": layer.weight.detach()[1:]}]
    with pytest.raises(InvalidRequestError, match="'kept': it holds a view of a weight"):
        client.bind("layer", layer)
    layer.kept.pop()
    assert client.bind("layer", layer).kept[0].tolist() == source.weight.tolist()
