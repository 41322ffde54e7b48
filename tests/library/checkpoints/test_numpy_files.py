""".npy and .npz files."""

import numpy as np
import pytest
import torch

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "plain": GRID.astype("f4"),
    "fortran": np.asfortranarray(GRID.astype("f8")),
    "big_endian": GRID.astype(">f4"),
    "big_complex": (GRID + 1j).astype(">c8"),
    "big_text": np.array(["añb", "c"], ">U3"),
    "bytes": np.array([b"ab", b"cde"]),
    "dates": np.array(["2020-01-02"], "M8[D]"),
    "scalar": np.array(True),
    "empty": np.empty((0, 2), "i2"),
}


def assert_equal(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype.newbyteorder("="), expected.shape)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ARRAYS)
def test_npy_is_one_array(load, tmp_path, name):
    np.save(tmp_path / "a.npy", ARRAYS[name])
    assert_equal(load(tmp_path / "a.npy", "numpy"), ARRAYS[name])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_a_dict(load, tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    found = load(tmp_path / "a.npz", "numpy")
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert_equal(found[name], array)
    for name in ("fortran", "big_endian"):
        found = load(tmp_path / "a.npz", subtree=name, dtype="bf16")
        assert (found.dtype, found.tolist()) == (torch.bfloat16, GRID.tolist())


def test_a_flipped_bit_in_an_npz_is_caught(refusal, tmp_path):
    np.savez(path := tmp_path / "a.npz", a=np.ones(100_000))
    damaged = bytearray(path.read_bytes())
    damaged[400_000] ^= 1
    path.write_bytes(damaged)
    assert "CRC" in refusal(path)


def test_arrays_that_no_tree_holds_are_named_and_can_be_left_out(load, refusal, tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, good=GRID, objects=np.array([{}]), records=np.zeros(2, "i4,f4"))
    assert "tree['objects'] is a NumPy array of Python objects" in refusal(path)
    assert "save its fields" in refusal(path, subtree="records")
    assert_equal(load(path, "numpy", subtree="good"), GRID)


def test_several_arrays_in_one_npy_are_refused(refusal, tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, GRID)
        np.save(file, GRID)
    assert "several arrays" in refusal(tmp_path / "a.npy")
