"""Small files that would crash their reader, make it spin, or take gigabytes."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch

from tests.harness import MIB
from tests.library.checkpoints.samples import Calls, raw_safetensors, rezip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HUGE = (1 << 60).to_bytes(8, "little")


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def pickled(opcodes):
    return zipped({"a/data.pkl": b"\x80\x02" + opcodes + b"."})


def saved(tree, **options):
    torch.save(tree, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (b"]" + b"q\0" + b"0(h\0h\0lq\0" * 60, "repeat their parts"),
        (b"(X\0\0\1\0" + b"x" * 65536 + b"2" * 5000 + b"l", "repeat their parts"),
        (b"}K\0" + b"2\x86" * 60 + b"Ns", "its tuples nest"),
        (b"}K\0" + b"\x85" * 500_000 + b"Ns", "its tuples nest"),
        (b"ctorch\ndevice\n]\x85R", "a list in place of a name"),
        (b"\x96" + HUGE, "EOFError"),
    ],
    ids=["shared lists", "shared text", "wide key", "deep key", "printed list", "bytearray"],
)
def test_a_pickle_costs_no_more_than_its_size_allows(refusal, opcodes, cause):
    assert cause in refusal(pickled(opcodes))


def test_a_list_may_repeat_a_row(load):
    assert load(saved(rows := [[0] * 300] * 300)) == rows


def test_a_length_is_not_allocated_before_it_is_read(refusal):
    legacy = saved("text", _use_new_zipfile_serialization=False)
    assert "EOFError" in refusal(legacy.replace(b"X\4\0\0\0text", b"\x8e" + HUGE))


@pytest.mark.parametrize("function", [bytearray, torch.Tensor, torch.UntypedStorage])
def test_torch_is_not_asked_to_allocate_what_the_file_lacks(refusal, function):
    assert "unsafe to unpickle" in refusal(saved(Calls(function, 1 << 60)))


def test_sparse_indices_must_be_in_range(refusal):
    tensor = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    assert "found index 9" in refusal(saved(tensor))


def test_a_meta_tensor_of_an_unknown_dtype(refusal, tmp_path):
    torch.save(torch.ones(2, device="meta"), tmp_path / "a")
    rezip(tmp_path / "a", lambda _, data: data.replace(b"float32", b"float33"))
    assert "unknown dtype 'float33'" in refusal(tmp_path / "a")


def test_an_empty_tensor_whose_shape_overflows(refusal):
    header = {"w": {"dtype": "U8", "shape": [0, 1 << 70], "data_offsets": [0, 0]}}
    assert "layout is impossible" in refusal(raw_safetensors(header))


def test_json_nested_too_deeply(refusal):
    assert "nested too deeply" in refusal(raw_safetensors(b'{"w":' + b"[" * 100_000))


@pytest.mark.parametrize("name", ["a/data.pkl", "note"])
def test_only_tensors_may_expand_a_thousandfold(refusal, name):
    members = {name: bytes(16 * MIB), "w.npy": b""}
    assert "expands to 16.0 MiB" in refusal(zipped(members, zipfile.ZIP_DEFLATED))


def test_an_array_of_zeros_may(load):
    np.savez_compressed(file := io.BytesIO(), w=np.zeros(32 * MIB, np.uint8))
    assert load(file.getvalue())["w"].shape == (32 * MIB,)


def test_bzip2_has_no_bound(refusal):
    assert "other than deflate" in refusal(zipped({"w.npy": b""}, zipfile.ZIP_BZIP2))


def test_time_in_units_of_zero(refusal):
    np.save(file := io.BytesIO(), np.ones(1, "M8[7s]"))
    assert "units of zero" in refusal(file.getvalue().replace(b"[7s]", b"[0s]"))


def test_pieces_that_lie_apart_in_many_dimensions(refusal, tmp_path):
    for rank in range(2):
        places = json.dumps({"w": {"saved_offsets": [rank] * 50}})
        header = {"w": {"dtype": "U8", "shape": [1] * 50, "data_offsets": [0, 1]}}
        data = raw_safetensors(header | {"__metadata__": {"DCP_SHARDING_INFO": places}}, b"x")
        (tmp_path / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors").write_bytes(data)
    assert "leave a gap" in refusal(tmp_path)


def test_inspect_shows_a_number_too_long_to_print(daemon, tmp_path):
    torch.save({"seed": 1 << 20_000}, tmp_path / "a")
    assert "too long to print" in daemon.ctl("inspect", tmp_path / "a", "--json").stdout
