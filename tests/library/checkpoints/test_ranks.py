"""torch.distributed.checkpoint folders, written by real ranks."""

import importlib
import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.harness import Program
from tests.library.checkpoints.samples import assert_same, cast

WRITE = """
    import warnings
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    os.chdir(os.environ["FOLDER"])
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    whole = torch.load("whole.pt")
    places = {"rows": Shard(0), "columns": Shard(1), "short": Shard(0), "middle": Shard(1)}

    def write(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        mesh = init_device_mesh("cpu", (3,))
        state = {
            key: distribute_tensor(tensor, mesh, [places.get(key, Replicate())])
            for key, tensor in whole.items()
        }
        halves = {key: number % 2 + 1 for number, key in enumerate(whole)}
        for name, mapping in (("one", None), ("two", halves)):
            writer = dcp.HuggingFaceStorageWriter(name, mapping, save_distributed=True)
            dcp.save(state, storage_writer=writer)
        dcp.save(state, checkpoint_id="native")
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(write, nprocs=3, start_method="fork")
"""

WHOLE = {
    "rows": torch.arange(28.0).view(7, 4),
    "columns": torch.arange(2000 * 1001.0).view(2000, 1001),
    "short": torch.arange(6).view(2, 3),  # the last rank has none of it
    "middle": torch.arange(40.0).view(2, 5, 4).bfloat16(),
    "replica": torch.arange(3.0),
    "scalar": torch.tensor(2.5),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if not hasattr(
        importlib.import_module("torch.distributed.checkpoint"), "HuggingFaceStorageWriter"
    ):
        pytest.skip("this torch cannot write such checkpoints")
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(WHOLE, folder / "whole.pt")
    program = Program(WRITE, {"FOLDER": folder, "GLOO_SOCKET_IFNAME": "lo"})
    try:
        program.finish()
    finally:
        program.close()
    return folder


def copy_of(saved, name, tmp_path):
    files = sorted((saved / name).rglob("shard-*"))
    return [tmp_path / shutil.copy(file, tmp_path) for file in files]


@pytest.mark.parametrize("name", ["one", "two"])
def test_tensors_are_reassembled(load, refusal, saved, name, caplog):
    assert_same(load(saved / name, num_ranks=3, dtype="fp64"), cast(WHOLE, torch.float64))
    assert not caplog.text
    assert_same(load(saved / name, num_ranks=3), WHOLE)
    assert "the files of 3 ranks" in refusal(saved / name)


def test_the_files_may_lie_under_sharded(load, saved, tmp_path):
    (tmp_path / "sharded").mkdir()
    copy_of(saved, "one", tmp_path / "sharded")
    assert_same(load(tmp_path, num_ranks=3), WHOLE)


def test_an_index_shows_whether_every_rank_is_there(load, refusal, saved, tmp_path):
    (tmp_path / "sharded").mkdir()
    last = copy_of(saved, "one", tmp_path / "sharded")[-1]
    size = sum(tensor.nbytes for tensor in WHOLE.values())
    index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(WHOLE, "absent")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(load(tmp_path), WHOLE)
    last.unlink()
    assert "give num_ranks" in refusal(tmp_path)


@pytest.mark.parametrize("index", [0, 3, 5])
def test_a_missing_file_is_named(refusal, saved, tmp_path, index):
    gone = copy_of(saved, "two", tmp_path)[index]
    gone.unlink()
    assert f"{gone.name} is missing" in refusal(tmp_path)


def test_an_empty_file_stands_for_a_rank_that_wrote_none(load, saved, tmp_path):
    copy_of(saved, "one", tmp_path)
    safetensors.torch.save_file({}, tmp_path / "shard-00004-model-00001-of-00001.safetensors")
    assert_same(load(tmp_path, num_ranks=4), WHOLE)


def test_a_missing_last_rank_is_caught_by_num_ranks(refusal, saved, tmp_path):
    copy_of(saved, "one", tmp_path)[-1].unlink()
    assert "found 2 ranks, not the 3 expected" in refusal(tmp_path, num_ranks=3)
    assert "give num_ranks" in refusal(tmp_path)


def test_the_first_ranks_file_alone_needs_num_ranks(load, refusal, saved, tmp_path):
    first, *others = copy_of(saved, "one", tmp_path)
    for other in others:
        other.unlink()
    for source in (first, first.read_bytes(), tmp_path):
        assert "num_ranks" in refusal(source)
        assert_same(load(source, num_ranks=1), safetensors.torch.load_file(first))
    first.rename(tmp_path / "model.safetensors")
    assert "num_ranks" in refusal(tmp_path)


def test_one_ranks_file_is_not_a_checkpoint(refusal, saved, tmp_path):
    first, second, _ = copy_of(saved, "one", tmp_path)
    assert "one rank's piece" in refusal(first)
    assert "one rank's piece" in refusal(second.read_bytes())


@pytest.mark.parametrize(("corner", "fault"), [([1], "overlap"), ([3], "leave a gap")])
def test_pieces_must_tile_exactly(refusal, tmp_path, corner, fault):
    for rank, offsets in ((1, [0]), (2, corner)):
        metadata = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": offsets}})}
        path = tmp_path / f"shard-0000{rank}-model-00001-of-00001.safetensors"
        safetensors.torch.save_file({"w": torch.ones(2)}, path, metadata)
    assert f"the pieces of 'w' {fault}" in refusal(tmp_path)


def test_distcp_says_how_to_convert(refusal, saved):
    assert "dcp_to_torch" in refusal(saved / "native")
    assert "dcp_to_torch" in refusal((saved / "native/__0_0.distcp").read_bytes())
