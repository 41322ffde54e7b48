"""safetensors files and bytes, and what every format has in common."""

import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from shmtensor import InvalidRequestError, VersionConflictError
from shmtensor._checkpoints.formats.safetensors import DTYPES
from tests.harness import MIB, mapped_file, torchscript
from tests.library.checkpoints.samples import (
    assert_same,
    cast,
    raw_safetensors,
    save_script,
    weights,
)


@pytest.fixture
def file(tmp_path):
    safetensors.torch.save_file(weights(), tmp_path / "blob", metadata={"licence": "MIT"})
    return tmp_path / "blob"


def test_every_dtype_comes_back_as_the_library_loads_it(load, tmp_path):
    raw = torch.arange(48, dtype=torch.uint8).reshape(2, 24) % 2
    state = {
        name: raw.clone().view(getattr(torch, name))
        for name in DTYPES.values()
        if hasattr(torch, name)
    }
    safetensors.torch.save_file(state | weights(), tmp_path / "all")
    found = load(tmp_path / "all")
    assert_same(found, safetensors.torch.load_file(tmp_path / "all"))
    assert "shmtensor" in mapped_file(found["float32"])


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes(load, file, kind):
    assert_same(load(kind(file.read_bytes())), weights())


def test_misaligned_tensors_are_repacked(load):
    header = {
        "b": {"dtype": "F64", "shape": [1], "data_offsets": [1, 9]},
        "a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
    }
    found = load(raw_safetensors(header, b"\x07" + np.float64(2.5).tobytes()))
    assert (found["a"].item(), found["b"].item(), found["b"].data_ptr() % 64) == (7, 2.5, 0)


@pytest.mark.parametrize("length", [2, 0x3C, 0x7B, 0x80, 0x4B50])
def test_a_header_length_is_not_taken_for_another_format(load, tmp_path, length):
    (tmp_path / "file").write_bytes(raw_safetensors(b"{}".ljust(length)))
    assert load(tmp_path / "file") == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e4m3fn])
def test_dtype_casts_floating_tensors_only(load, dtype):
    state = weights() | {"large": torch.randn(MIB + 3), "complex": torch.randn(2) * 1j}
    assert_same(load(safetensors.torch.save(state), dtype=dtype), cast(state, dtype))


def test_a_tensor_that_several_threads_read(load, tmp_path):
    state = {"large": torch.arange(5 * MIB + 1, dtype=torch.int32)}
    safetensors.torch.save_file(state, tmp_path / "large")
    assert_same(load(tmp_path / "large"), state)


def test_metadata_is_the_files_unless_given(client, file):
    assert client.put_checkpoint("a", file).metadata == {"licence": "MIT"}
    assert client.put_checkpoint("a", file, metadata={"step": 1}).metadata == {"step": 1}
    huge = safetensors.torch.save(weights(), {"thumbnail": "x" * 2 * MIB, "title": "cat"})
    assert client.put_checkpoint("a", huge).metadata == {"title": "cat"}


def test_options_are_checked(client, file):
    client.put_checkpoint("a", file, if_version=0)
    with pytest.raises(VersionConflictError):
        client.put_checkpoint("a", file, if_version=0)
    with pytest.raises(InvalidRequestError, match="floating"):
        client.put_checkpoint("a", file, dtype="int8")
    with pytest.raises(InvalidRequestError, match="a path, a model id"):
        client.put_checkpoint("a", weights())
    with pytest.raises(TypeError, match="dtpye"):
        client.put_checkpoint("a", file, dtpye="bf16")


def test_progress(load, file, capsys):
    calls = []
    load(file, progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in weights().values())
    assert (calls[-1], len(calls), capsys.readouterr().err) == ((total, total), 4, "")
    load(file, progress=True)
    assert f"{total}/{total} bytes" in capsys.readouterr().err


def test_a_file_that_changes_during_the_load_is_refused(refusal, file):
    def overwrite(done, total):
        safetensors.torch.save_file(weights(1), file.with_name("next"), {"licence": "MIT"})
        os.utime(file.with_name("next"), ns=(done, done))
        file.with_name("next").replace(file)

    assert "changed while being read" in refusal(file, progress=overwrite)


def test_safetensors_and_numpy_load_without_torch(daemon, client, run, file, tmp_path):
    np.savez(tmp_path / "arrays.npz", a=np.ones(3))
    code = f"""
        for source in {[str(file), str(tmp_path / "arrays.npz")]}:
            client.put_checkpoint("model", source)
        say("torch" in sys.modules)
    """
    assert run(daemon, code).finish() == "False"


def one(dtype="F32", shape=(1,), offsets=(0, 4), data=bytes(4)):
    return raw_safetensors({"w": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}, data)


FIELDS = b'{"dtype":"%s","shape":[],"data_offsets":[0,1]}'
BAD_FILES = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "GGUF": b"GGUF\x03\0\0\0" + bytes(24),
    "plain pickle": pickle.dumps({"a": 1}),
    "not a safetensors": b"hello, world",
    "not an index": b'{"hidden_size": 8}',
    "unknown dtype 'F24'": one("F24"),
    "F6_E2M3 tensor": one("F6_E2M3", [4], [0, 3], bytes(3)),
    "F32 of shape [2], but has 4 bytes": one(shape=[2]),
    "describes 'w'": one(shape=[-1]),
    "begins at 4, not 0": one(offsets=[4, 8], data=bytes(8)),
    "3 stray bytes": one(data=bytes(7)),
    "appears twice": raw_safetensors(b'{"w":%s,"w":%s}' % (FIELDS % b"U8", FIELDS % b"I8"), b"x"),
    "corrupt": raw_safetensors(b"{oops"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(refusal, tmp_path, cause):
    (path := tmp_path / "model.safetensors").write_bytes(BAD_FILES[cause])
    assert cause in refusal(path).removeprefix(f"cannot read {path}: ")
    assert str(path) in refusal(path)


def test_what_is_not_a_file_is_refused(refusal, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "no such file" in refusal(tmp_path / "link")
    assert "no such file" in refusal(tmp_path / "absent")


SAVERS = {
    "safetensors": lambda path: safetensors.torch.save_file(weights(), path),
    "zip": lambda path: torch.save(weights(), path),
    "legacy": lambda path: torch.save(weights(), path, _use_new_zipfile_serialization=False),
    "script": lambda path: save_script(path, lambda: torchscript().script(torch.nn.Linear(2, 2))),
    "x.npy": lambda path: np.save(path, np.ones(40)),
    "x.npz": lambda path: np.savez(path, a=np.ones(40), b=np.ones(3)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_anywhere_is_refused(refusal, tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    whole = path.read_bytes()
    for length in [*range(1, len(whole), len(whole) // 40), len(whole) - 1]:
        path.write_bytes(whole[:length])
        message = refusal(path)
        assert str(path) in message
        assert "truncated" in message
