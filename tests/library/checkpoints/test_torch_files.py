"""torch.save files and TorchScript archives."""

import argparse
import collections
import fractions
import io
import os
import pickle
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from shmtensor._checkpoints.files import DiskFile
from tests.harness import torchscript
from tests.library.checkpoints.samples import (
    Calls,
    Tied,
    assert_same,
    cast,
    rezip,
    save_script,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def save(tree, **options):
        # The suffix lies, as torch itself would believe it.
        path = tmp_path / "model.safetensors"
        torch.save(tree, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return save


@pytest.fixture
def torch_loads(save):
    """For what only torch rebuilds, with weights_only=True."""
    try:
        torch.load(io.BytesIO(save([]).read_bytes()), weights_only=True)
    except pickle.UnpicklingError:
        pytest.skip("this torch no longer loads legacy files safely")


class AttributeDict(dict):
    """As Lightning keeps hyperparameters."""


def test_a_training_checkpoint_comes_back_whole(load, save):
    model = Tied()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    tree = {"epoch": 3, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    for source in (path := save(tree), path.read_bytes()):
        found = load(source)
        assert_same(found, tree)
        assert list(found["state_dict"]) == list(tree["state_dict"])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_ties_hold(load, save, dtype):
    state = Tied().state_dict() | {
        "transposed": torch.randn(3, 4).T,
        "p": nn.Parameter(torch.ones(1)),
    }
    found = load(save(state), dtype=dtype)
    assert_same(found, cast(state, dtype or torch.float32))
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()


def test_views_and_odd_tensors(load, save, torch_loads):
    base = torch.arange(12.0)
    quantized = torch.quantize_per_tensor(base, 0.5, 1, torch.qint8)
    tree = [base, base[2:6], (base * 1j).conj(), torch.eye(3).to_sparse(), quantized]
    found = load(save(tree))
    assert_same(found[:3], tree[:3])
    assert found[1].data_ptr() == found[0].data_ptr() + 8
    assert torch.equal(found[3].to_dense(), torch.eye(3))
    assert torch.equal(found[4].dequantize(), base)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_harmless_objects_of_a_lightning_file_become_plain_data(load, save, protocol):
    base = torch.arange(12.0).view(3, 4)
    views = [base, base.T, base[1:, 2], (base * 1j).conj(), base.to(torch.float8_e5m2)]
    pairs = {
        "args": (argparse.Namespace(lr=0.1, out=Path("/runs/a")), {"lr": 0.1, "out": "/runs/a"}),
        "hyper_parameters": (AttributeDict(width=8), {"width": 8}),
        "best": (np.float32(0.5), np.float32(0.5)),
        "when": (np.datetime64("2020-01-02"), np.datetime64("2020-01-02")),
        "rng": (
            np.arange(6, dtype="u4").reshape(2, 3).T,
            torch.arange(6).view(2, 3).T.to(torch.uint32),
        ),
        "history": (collections.defaultdict(list, loss=[1.0]), {"loss": [1.0]}),
        "keys": ({(0, 1): 2, np.int64(3): 4}, {"(0, 1)": 2, 3: 4}),
        "milestones": (collections.Counter([30]), {30: 1}),
        "torch": (
            [torch.float16, torch.device("cpu"), torch.Size([2])],
            [torch.float16, torch.device("cpu"), torch.Size([2])],
        ),
        "odd": ([{2, 1}, b"", b"\xff", bytearray(b"a")], [[1, 2], b"", b"\xff", b"a"]),
        "state_dict": (weights(), weights()),
        "views": ([*views, nn.Parameter(base)], [*views, base]),
    }
    found = load(save({key: saved for key, (saved, _) in pairs.items()}, pickle_protocol=protocol))
    assert_same(found, {key: expected for key, (_, expected) in pairs.items()})
    assert found["views"][0].data_ptr() == found["views"][-1].data_ptr()


def test_another_object_is_named_and_can_be_left_out(load, refusal, save):
    path = save({"state_dict": weights(), "ratio": fractions.Fraction(1, 3)})
    assert "tree['ratio'] is a fractions.Fraction; that is unsafe to unpickle" in refusal(path)
    assert_same(load(path, subtree="state_dict"), weights())
    assert "state_dict()" in refusal(save(Tied()))
    assert "meta tensor" in refusal(save({"w": torch.ones(1, device="meta")}))
    assert "meta tensor" in refusal(save([torch.ones(1, device="meta"), Path()]))


def test_a_pickle_never_runs(refusal, save, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker = str(tmp_path / "ran")
    for call in (Calls(os.mkdir, marker), Calls(exec, f"open({marker!r}, 'w')")):
        message = refusal(path := save({"w": torch.ones(1), "x": call}))
        assert "unsafe to unpickle" in message
        assert call.call[0].__name__ in message
        assert str(path) in message
    assert not os.path.exists(marker)


def test_subtree(load, refusal, save):
    path = save({"state_dict": weights(), "optimizer": {"state": {0: [torch.ones(2)]}}})
    layer = {"weight": weights()["layers.0.weight"], "mask": weights()["layers.0.mask"]}
    assert_same(load(path, subtree=["state_dict", "layers", 0]), layer)
    assert_same(load(path, subtree="state_dict.layers.0"), layer)
    assert_same(load(path, subtree="optimizer.state.0.0"), torch.ones(2))
    assert "choose from 'state_dict', 'optimizer'" in refusal(path, subtree="model")


@pytest.mark.parametrize(
    ("key", "prefixes", "expected"),
    [
        ("module.fc.bias", "module.", "fc.bias"),
        ("module.fc.bias", "module", "fc.bias"),
        ("module_list.0", "module", "module_list.0"),
        ("model.model.norm", "model.", "model.norm"),
        ("conv.module.bias", "module.", "conv.module.bias"),
        ("_orig_mod.module.fc", ["module.", "_orig_mod."], "fc"),
        ("module._orig_mod.fc", ["module.", "_orig_mod."], "fc"),
        ("0._orig_mod.0.weight", "_orig_mod.", "0.0.weight"),
    ],
)
def test_strip_prefix(load, tmp_path, key, prefixes, expected):
    torch.save({"state_dict": {key: 1, 2: 3}}, tmp_path / "a")
    assert load(tmp_path / "a", strip_prefix=prefixes) == {"state_dict": {expected: 1, 2: 3}}


def test_a_dotted_subtree_takes_the_longest_key(load, save):
    path = save({"model": {"w": 1}, "model.ema": {"encoder": {"w": 2}}})
    assert load(path, subtree="model.ema.encoder") == {"w": 2}


def test_prefixes_are_stripped_inside_a_named_tuple(client, load, tmp_path):
    client.put("saved", collections.namedtuple("Saved", "state step")({"module.w": 1}, 3))
    client.export("saved", tmp_path / "a.pt")
    assert load(tmp_path / "a.pt", strip_prefix="module").state == {"w": 1}


def test_stripping_never_merges_two_keys(refusal, save):
    assert "both 'module.w' and 'w'" in refusal(
        save({"module.w": 1, "w": 2}), strip_prefix="module."
    )


def test_a_deflated_archive(load, tmp_path):
    torch.save(state := {"w": torch.arange(5000.0) % 7}, tmp_path / "a")
    rezip(tmp_path / "a", compression=zipfile.ZIP_DEFLATED)
    assert_same(load(tmp_path / "a"), state)


def test_a_big_endian_archive(load, tmp_path):
    def swap(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "f4").byteswap().tobytes() if "/data/" in name else data

    torch.save(state := {"w": torch.randn(9)}, tmp_path / "a")
    script = save_script(tmp_path / "b", lambda: torchscript().script(nn.Linear(2, 3)))
    for path, expected in ((tmp_path / "a", state), (tmp_path / "b", script.state_dict())):
        rezip(path, swap)
        assert_same(load(path), expected)


def test_an_archive_without_checksums(load, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights(), tmp_path / "a")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load(tmp_path / "a"), weights())


def test_a_short_member_is_not_read_past(refusal, tmp_path):
    torch.save(weights(), tmp_path / "a")
    rezip(tmp_path / "a", lambda name, data: data[:-4] if name.endswith("data/0") else data)
    assert "'a/data/0' is missing or truncated" in refusal(tmp_path / "a")


SCRIPTS = {
    "scripted": lambda: torchscript().script(Tied()),
    "traced": lambda: torchscript().trace(Tied().eval(), torch.arange(3)),
    "shared": lambda: torchscript().script(nn.Sequential(*[nn.Linear(2, 2)] * 2)),
    "recurrent": lambda: torchscript().script(nn.LSTM(3, 4, 2)),
    "attention": lambda: torchscript().script(nn.TransformerEncoderLayer(8, 2, 16).bfloat16()),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_torchscript_gives_its_state_dict(load, tmp_path, kind):
    save_script(tmp_path / "a", SCRIPTS[kind])
    expected, found = torchscript().load(tmp_path / "a").state_dict(), load(tmp_path / "a")
    assert_same(found, expected)
    assert list(found) == list(expected)
    assert len({at.data_ptr() for at in found.values()}) == len(
        {at.data_ptr() for at in expected.values()}
    )
    assert_same(load(tmp_path / "a", dtype="fp16"), cast(expected, torch.float16))


def test_torchscript_whose_state_dict_lacks_its_weights_is_refused(refusal, tmp_path):
    save_script(tmp_path / "a", lambda: torchscript().freeze(torchscript().script(Tied().eval())))
    assert "frozen" in refusal(tmp_path / "a")
    packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    save_script(tmp_path / "b", lambda: torchscript().script(packed))
    assert "0._packed_params._packed_params packs its weights" in refusal(tmp_path / "b")


def test_a_file_that_is_saved_over_during_the_load_is_refused(refusal, save):
    def state(value):
        return {str(n): torch.full([1 << 20], value) for n in range(32)}

    path, once = save(state(1.0)), threading.Lock()

    def overwrite(done, total):
        if done and once.acquire(blocking=False):
            save(state(2.0))

    assert "changed while being read" in refusal(path, progress=overwrite)


def test_views_of_a_flat_buffer_are_each_read_once(load, save, monkeypatch):
    parts = list(torch.randn(64, 1 << 14))
    path, sizes, read_into = save([parts, argparse.Namespace()]), [], DiskFile.read_into

    def counting(self, buffer, position):
        sizes.append(len(buffer))
        read_into(self, buffer, position)

    monkeypatch.setattr(DiskFile, "read_into", counting)
    assert_same(load(path)[0], parts)
    assert sum(sizes) < 2 * path.stat().st_size


def test_a_column_does_not_bring_its_matrix(client, load, save, torch_loads):
    column = torch.randn(500, 500)[:, 3]
    assert_same(load(save(column)), column)
    assert client.info("model").nbytes == column.nbytes


@pytest.mark.parametrize("protocol", [2, 4])
def test_torch_versions_complex_numbers_and_deques(load, save, protocol, torch_loads):
    tree = [torch.__version__, 1 + 2j, collections.deque([1, 2]), collections.deque([3], 5)]
    found = load(save(tree, pickle_protocol=protocol))
    assert found == [str(torch.__version__), 1 + 2j, [1, 2], [3]]
    assert load(save([1j, torch.eye(2).to_sparse()]))[0] == 1j


@pytest.mark.parametrize("beside", [None, torch.eye(2).to_sparse()], ids=["described", "torch"])
def test_keys_with_the_same_text_keep_their_values(load, save, beside, torch_loads):
    by_parameter = {nn.Parameter(torch.zeros(2)): n for n in range(3)}
    found = load(save([{1.5: "a", "1.5": "b"}, by_parameter, beside]))
    assert found[0] == {"1.5 #0": "a", "1.5": "b"}
    assert list(found[1].items()) == [("tensor", 0), ("tensor #1", 1), ("tensor #2", 2)]
