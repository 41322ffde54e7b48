"""What `put` takes, `get` gives back exactly."""

import collections
import enum
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shmtensor import InvalidRequestError, NotFoundError
from tests.harness import MIB, STRATEGIES, Daemon, mapped_file

QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
PLAIN = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype)} - set(QUANTIZED), key=str
)


@pytest.fixture(scope="module", params=STRATEGIES)
def client(request, tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("run") / "daemon", "--strategy", request.param)
    with daemon.connect() as client:
        yield client
    daemon.close()


def through(client, tree, **options):
    client.put("tree", tree)
    return client.get("tree", **options)


def same_storage(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.parametrize("dtype", PLAIN, ids=str)
def test_every_torch_dtype_keeps_its_bits(client, dtype):
    raw = torch.randint(0, 2 if dtype == torch.bool else 256, (3, 32), dtype=torch.uint8)
    got = through(client, raw.view(dtype))
    assert got.dtype == dtype
    assert torch.equal(got.view(torch.uint8), raw)
    assert "shmtensor" in mapped_file(got)


LAYOUTS = {
    "0-d": lambda x: x[0, 0, 0, 0].clone(),
    "empty": lambda x: x[:, :0].clone(),
    "transposed": lambda x: x.transpose(0, 2),
    "expanded": lambda x: x[:1, :, :1].clone().expand(7, 3, 9, 5),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "stepped": lambda x: x[:, 1:, ::2],
    "unfolded": lambda x: x.flatten().unfold(0, 5, 2),
    "neg": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_keep_their_strides(client, name, dtype):
    tensor = LAYOUTS[name](torch.randn(2, 3, 4, 5).to(dtype))
    got = through(client, tensor)
    assert (got.dtype, got.stride(), got.is_neg()) == (dtype, tensor.stride(), tensor.is_neg())
    assert torch.equal(got, tensor)


def test_conj_and_its_imaginary_part_alias_the_original(client):
    z = torch.randn(4, dtype=torch.complex64)
    sent = [z, z.conj(), z.conj().imag]
    got = through(client, sent)
    assert all(map(torch.equal, got, sent))
    assert got[1].is_conj()
    assert got[2].is_neg()
    assert same_storage(got[0], got[1])
    assert same_storage(got[0], got[2])


def test_tied_overlapping_and_cross_dtype_views_still_alias(client):
    base = torch.arange(64, dtype=torch.int32)
    sent = {
        "a": base[4:40],
        "tied": base[4:40],
        "overlap": base[30:].view(2, 17).t(),
        "bytes": base.view(torch.uint8)[13:21],
        "wide": base.view(torch.int64)[3:5],
    }
    got = through(client, sent)
    assert got["a"] is got["tied"]
    got["a"].add_(1000)
    sent["a"].add_(1000)
    for key in sent:
        assert torch.equal(got[key], sent[key])
        assert same_storage(got[key], got["a"])
    assert client.info("tree").nbytes <= base.nbytes


def test_separate_storages_stay_separate_and_aligned(client, tmp_path):
    got = through(client, [torch.ones(3), torch.ones(MIB), torch.ones(5, dtype=torch.int8)])
    assert [t.untyped_storage().nbytes() for t in got] == [12, 4 * MIB, 5]
    assert [t.data_ptr() % 64 for t in got] == [0, 0, 0]
    torch.save(got[0], tmp_path / "part.pt")
    assert (tmp_path / "part.pt").stat().st_size < 10_000


def test_empty_tensors_are_not_tied_by_accident(client):
    first, second = through(client, [torch.empty(0), torch.empty(0)])
    assert first is not second


SLICES = {
    "row": lambda big: [big[500]],
    "column": lambda big: [big[:, 7]],
    "expanded column": lambda big: [big[:, 7:8].expand(-1, 500)],
    "two columns": lambda big: [big[:, 7], big[:, 9]],
    "both ends": lambda big: [big[0], big[-1]],
    "block, transposed": lambda big: [big[::50, 3:9].t()],
}


@pytest.mark.parametrize("name", SLICES)
def test_a_small_slice_leaves_its_storage_behind(client, name):
    sent = SLICES[name](torch.randn(1000, 1000))
    assert all(map(torch.equal, through(client, sent), sent))
    assert client.info("tree").nbytes <= 8100


@st.composite
def views_of(draw, base):
    view = base.view(draw(st.sampled_from([torch.uint8, torch.int16, torch.int64])))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    strides = [draw(st.sampled_from([0, 1, 2, 5, 300])) for _ in shape]
    return view.as_strided(shape, strides, draw(st.sampled_from([0, 1, 3, 40, 1500])))


@given(st.data())
def test_any_views_keep_their_values_and_their_aliasing(client, data):
    base = torch.randint(0, 256, (1 << 16,), dtype=torch.uint8)
    sent = data.draw(st.lists(views_of(base), min_size=1, max_size=4))
    got = through(client, sent)
    assert all(map(torch.equal, got, sent))
    for tensors in (sent, got):
        tensors[0].numpy()[...] = 77
    assert all(map(torch.equal, got, sent))


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_quantized_per_tensor(client, dtype):
    tensor = torch.quantize_per_tensor(torch.rand(4, 6), 0.1, 1, dtype)
    got = through(client, tensor)
    assert (got.dtype, got.q_scale(), got.q_zero_point()) == (dtype, 0.1, 1)
    assert torch.equal(got.dequantize(), tensor.dequantize())
    assert "shmtensor" in mapped_file(got)


@pytest.mark.parametrize("zero_points", [torch.tensor([0, 1, 2]), torch.tensor([0.0, 0.5, 2.0])])
def test_quantized_per_channel(client, zero_points):
    scales = torch.tensor([0.1, 0.2, 0.3])
    tensor = torch.quantize_per_channel(torch.rand(4, 3), scales, zero_points, 1, torch.quint8)
    got = through(client, tensor)
    assert (got.qscheme(), got.q_per_channel_axis()) == (tensor.qscheme(), 1)
    assert torch.equal(got.dequantize(), tensor.dequantize())


SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "hybrid coo": lambda dense: dense.to_sparse(1),
    "uncoalesced": lambda _: torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,)),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_sparse(client, name):
    tensor = SPARSE[name](torch.randn(4, 6).relu())
    got = through(client, tensor)
    assert got.layout == tensor.layout
    assert torch.equal(got.to_dense(), tensor.to_dense())
    assert "shmtensor" in mapped_file(got._values() if got.is_sparse else got.values())
    assert not got.is_sparse or got.is_coalesced() == tensor.is_coalesced()
    assert client.info("tree").num_tensors == 1


def test_a_sparse_tensor_of_zeros(client):
    assert through(client, torch.zeros(3, 3).to_sparse()).to_dense().tolist() == [[0] * 3] * 3


ARRAYS = {
    "fortran": np.asfortranarray(np.arange(12.0).reshape(3, 4)),
    "reversed": np.arange(12).reshape(3, 4)[::-1, ::-2],
    "broadcast": np.broadcast_to(np.arange(3, dtype=np.uint16), (4, 3)),
    "0-d": np.array(3.5),
    "empty": np.zeros((0, 3), np.int8),
    "field": np.array([(1, 2.5), (3, 4.5)], "i1,f8")["f1"],
    "misaligned": np.frombuffer(bytes(range(33)), np.int64, offset=1),
    "bfloat16": np.arange(5).astype(ml_dtypes.bfloat16),
    "fp8": np.arange(5).astype(ml_dtypes.float8_e4m3fn),
    "text": np.array(["a", "héllo"]),
    "bytes": np.array([b"a", b"abc"]),
    "dates": np.array(["2020-02-29", "1969-01-01"], "datetime64[D]"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_numpy_arrays(client, name):
    got = through(client, ARRAYS[name], framework="numpy")
    np.testing.assert_array_equal(got, ARRAYS[name], strict=True)


def test_big_endian_arrays_keep_their_values(client):
    assert through(client, np.array([1, 256], ">i4")).tolist() == [1, 256]


def test_either_framework_reads_what_the_other_wrote(client):
    assert through(client, ARRAYS["bfloat16"]).dtype == torch.bfloat16
    got = through(client, torch.arange(6.0).view(2, 3).t().bfloat16(), framework="numpy")
    assert (got.dtype, got.tolist()) == (ml_dtypes.bfloat16, [[0, 3], [1, 4], [2, 5]])


@pytest.mark.parametrize(
    ("leaf", "framework", "cure"),
    [
        (torch.ones(2, dtype=torch.complex64).conj(), "numpy", "resolve_conj"),
        (torch.ones(2).to_sparse(), "numpy", "framework='torch'"),
        (torch.empty(2, dtype=torch.complex32), "numpy", "framework='torch'"),
        (ARRAYS["text"], "torch", "framework='numpy'"),
    ],
    ids=["conj", "sparse", "complex32", "text"],
)
def test_what_a_framework_cannot_view_is_refused_by_path(client, leaf, framework, cure):
    client.put("tree", {"fine": torch.ones(2), "odd": [leaf]})
    with pytest.raises(InvalidRequestError, match=rf"tree\['odd'\]\[0\].*{cure}"):
        client.get("tree", framework=framework)
    assert client.info("tree").num_leases == 0
    assert client.get("tree", framework=framework, keys=["fine"])["fine"].tolist() == [1, 1]


def test_containers_and_values_keep_their_types_and_order(client):
    tree = {
        "z": [None, True, 1, -(2**63), 2**100, -(2**64), 1.5, math.inf, "é", b"\xff"],
        3: ((), [], {}, (1, [2])),
        "3": [np.float32(1.5), np.float64(2), np.int8(-3), np.bool_(True), np.complex64(1j)],
    }
    assert repr(through(client, tree)) == repr(tree)
    assert through(client, collections.OrderedDict(b=1, a=2)) == {"b": 1, "a": 2}


def test_parameters_come_back_as_plain_tensors(client):
    got = through(client, torch.nn.Parameter(torch.ones(2)))
    assert (type(got), got.requires_grad) == (torch.Tensor, False)


def test_the_default_device_does_not_matter(client):
    base = torch.arange(4.0)
    client.put("tree", [base, base[1:], torch.empty(0), torch.ones(2), base.to_sparse()])
    with torch.device("meta"):
        assert all(tensor.is_cpu for tensor in client.get("tree"))


def test_keys_pick_and_order(client):
    client.put("tree", {"a": torch.ones(1), "b": [torch.zeros(1)], 7: "seven"})
    assert repr(client.get("tree", keys=[7, "b"])) == "{7: 'seven', 'b': [tensor([0.])]}"
    with pytest.raises(NotFoundError, match="no key 'c'"):
        client.get("tree", keys=["a", "c"])
    with pytest.raises(InvalidRequestError, match="picks from a dict"):
        through(client, [1], keys=[0])


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(2, device="meta"), "meta tensor"),
        (object, "its type is object"),
        (lambda: {1, 2}, "its type is set"),
        (lambda: enum.IntEnum("Kind", "a").a, "Kind.*allow_types"),
        (lambda: "\ud800", "not valid Unicode"),
        (lambda: {1.5: 1}, "its key 1.5"),
        (lambda: np.array([None]), "object, cannot be shared"),
        (lambda: np.zeros(2, "i4,f4"), "dict of its fields"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), "MaskedArray"),
        (lambda: torch.ones(2).as_subclass(type("Mine", (torch.Tensor,), {})), "Mine"),
        (freed, "freed"),
    ],
)
def test_an_unsupported_leaf_is_refused_by_path(client, make, cause):
    before = client.put("tree", 1)
    with pytest.raises(InvalidRequestError, match=rf"tree\['layers'\]\[1\]: .*{cause}"):
        client.put("tree", {"layers": [torch.ones(1), make()]})
    assert client.info("tree").version == before.version


def test_a_tree_that_contains_itself_is_refused(client):
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidRequestError, match="more than 64 levels"):
        client.put("tree", loop)


def test_the_deepest_tree_allowed(client):
    tree = 1
    for _ in range(64):
        tree = {"next": tree}
    assert through(client, tree) == tree
