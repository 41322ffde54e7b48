"""Run under torchrun by test_distributed.py: five ranks on three nodes, through every case.

Ranks 0 and 3 share a daemon, 1 and 4 another, and 2 has the third, whose quota is small.
"""

import contextlib
import gc
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import shmtensor
from shmtensor import (
    DaemonUnavailableError,
    DeviceError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
    ShmTensorError,
)
from shmtensor._entries import read
from shmtensor._entries.draft import Draft
from shmtensor._segments.host import HostWriter
from shmtensor._session.connection import Connection
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._wire.commands import Begin, Get
from shmtensor._wire.replies import VersionReply
from tests.harness import MIB, PATIENCE, is_gone, wait_until

RANK = int(os.environ["RANK"])
NODE = RANK % 3
ADDRESS = Path(sys.argv[1 + RANK])
client = shmtensor.connect(ADDRESS, timeout=PATIENCE)
CASES = []


def case(function):
    CASES.append(function)
    return function


def broadcast(name="w", src=0, **given):
    return shmtensor.distributed.broadcast(name, src, **{"client": client} | given)


def put(tree, rank=0, **given):
    if rank == RANK:
        client.put("w", tree, **given)


def weights(nbytes=7 * MIB):
    return torch.arange(nbytes // 4 + 1, dtype=torch.int32)


def on_rank(rank, context):
    return context if rank == RANK else contextlib.nullcontext()


def assert_only_the_source_has_it():
    dist.barrier()
    wait_until(lambda: [each.name for each in client.list(all=True)] == ["w"] * (NODE == 0))


@contextlib.contextmanager
def before_chunk(number, action):
    """Run `action` when this rank is about to receive that chunk."""
    irecv = dist.irecv

    def receive(data, rank, group, tag):
        if tag & 0xFFFF == number and len(data):
            action()
        return irecv(data, rank, group, tag)

    with patch.object(dist, "irecv", receive):
        yield


@case
def a_tree_arrives_whole_with_its_ties_and_options():
    big = weights()
    tree = {"big": big, "tied": big, "part": big[5::2], 7: [torch.ones(3).bfloat16(), (None, "x")]}
    tree |= {"empty": torch.empty(0, 3), "sparse": torch.eye(3).to_sparse()}
    metadata = {"step": 3, "by_rank": {1: b"\xff"}}
    if RANK == 3:
        terms = {"metadata": metadata, "idle_ttl": 600, "evictable": True, "readers": "everyone"}
        client.get_or_create("w", lambda: tree, fingerprint=("a", 1), **terms)
    entry = broadcast(src=3)
    assert (entry.metadata, entry.fingerprint) == (metadata, "data:['a', 1]")
    assert (entry.idle_ttl, entry.evictable) == (600, True)
    assert entry.readers == ("everyone" if NODE == 0 else None)
    assert entry.strategy == ("file_system" if NODE == 1 else "file_descriptor")
    assert entry.segments == client.info("w").segments
    got = client.get_or_create("w", pytest.fail, fingerprint=("a", 1))
    assert got.pop(7)[1] == tree.pop(7)[1]
    torch.testing.assert_close(got, tree)
    assert got["big"].data_ptr() == got["tied"].data_ptr() == got["part"].data_ptr() - 20


@case
def quantized_weights_arrive_as_themselves():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    quantize_(model := torch.nn.Linear(64, 64), Int8WeightOnlyConfig())
    put(model.state_dict())
    broadcast()
    bound = client.bind("w", torch.nn.Linear(64, 64))
    assert (type(bound.weight), shmtensor.unshared(bound)) == (type(model.weight), [])
    assert torch.equal(bound(torch.ones(64)), model(torch.ones(64)))


@case
def each_node_receives_once_and_the_sources_never():
    put(weights(), rank=4)
    before = broadcast(src=4).version
    with patch.object(dist, "irecv", wraps=dist.irecv) as irecv:
        entry = broadcast(src=4)
    received = sum(len(call.args[0]) for call in irecv.call_args_list)
    assert received // MIB == (7 if RANK in (0, 2) else 0)
    assert entry.version == client.info("w").version == before + (NODE != 1)


@case
def a_module_still_binds():
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8))
        model[1].weight = model[0].weight
        return model

    if RANK == 0:
        client.put_module("w", build())
    broadcast()
    with shmtensor.empty_parameters():
        model = build()
    client.bind("w", model)
    assert model[1].weight is model[0].weight
    assert torch.equal(model(torch.arange(8)), build()(torch.arange(8)))


@case
def trees_with_no_bytes_arrive():
    for tree in ({}, {"a": [1, 2**80, np.float32(2), b"x"]}):
        put(tree)
        assert broadcast().nbytes == 0
        assert client.get("w") == tree
        dist.barrier()


@case
def dead_ranges_stay_behind():
    places = [(2, 3 * MIB + 7, 3 * MIB), (0, 4100, 10), (0, 4120, 50), (0, 4130, 5), (0, MIB, 1)]
    content = np.random.default_rng(0).integers(256, size=(3, 7 * MIB), dtype=np.uint8)
    if RANK == 0:
        layouts = [Layout.contiguous("uint8", [size]) for _, _, size in places]
        manifest = Manifest.of_views(("list", [*range(5)]), layouts)
        manifest.notes = {"config": "{}"}
        for view, place in enumerate(places):
            manifest.place(view, manifest.add_storage(*place), 0)
        with Draft(client.connection, Begin("w")).begin() as draft:
            for segment, data in zip(draft.allocate([7 * MIB] * 3), content, strict=True):
                np.asarray(segment.mapping)[:] = data
                segment.seal()
            draft.commit(manifest)
    entry = broadcast()
    for got, (segment, offset, size) in zip(client.get("w"), places, strict=True):
        assert np.array_equal(got, content[segment, offset : offset + size])
        assert got.data_ptr() % 64 == offset % 64
    assert Manifest.decode(read.acquire(client.connection, Get("w")).reply.manifest).notes
    if NODE:
        assert len(entry.segments) == 1
        assert entry.bytes_by_device["cpu"] < 3 * MIB + 256


@case
def a_subgroup_takes_a_global_src():
    group = dist.new_group([1, 3, 4])
    put(weights(), rank=3)
    if RANK in (1, 3, 4):
        broadcast(src=3, group=group)
        assert torch.equal(client.get("w"), weights())
        with pytest.raises(InvalidRequestError, match=r"global rank .* \[1, 3, 4\], not 0"):
            broadcast(src=0, group=group)
    else:
        with pytest.raises(InvalidRequestError, match=f"rank {RANK} is not in the group"):
            broadcast(src=3, group=group)
    dist.barrier()
    assert bool(client.list()) == (NODE != 2)


@case
def repeated_calls_leak_nothing():
    def resources():
        gc.collect()
        mappings = Path("/proc/self/maps").read_text()
        return psutil.Process().num_fds(), dist.get_pg_count(), mappings.count("shmtensor-")

    put(weights(MIB))
    before = resources()
    with patch.dict(os.environ, SHMTENSOR_ADDRESS=str(ADDRESS)):
        for _ in range(5):
            broadcast(client=None)
    wait_until(lambda: resources() == before)


@case
def the_users_own_messages_are_left_alone():
    put(weights())
    message = torch.full([8], RANK, dtype=torch.uint8)
    pending = dist.irecv(message, 0) if RANK == 1 else None
    broadcast()
    if RANK == 0:
        dist.send(message, 1)
    elif pending:
        pending.wait()
        assert not message.any()


@case
def bad_arguments_on_one_rank_raise_on_all():
    with pytest.raises(NotFoundError, match="cannot broadcast 'w': rank 2: there is no entry"):
        broadcast(src=2)
    put(weights(MIB))
    with pytest.raises(InvalidRequestError, match="rank 4 gave name='x' and rank 0 gave name='w'"):
        broadcast("x" if RANK == 4 else "w")
    with pytest.raises(InvalidRequestError, match="rank 1 gave src=3"):
        broadcast(src=3 if RANK == 1 else 0)
    with pytest.raises(InvalidRequestError, match="rank 3: a name is"):
        broadcast(object() if RANK == 3 else "w")
    with pytest.raises(ShmTensorError, match="rank 3: AttributeError"):
        broadcast(client="a path" if RANK == 3 else client)
    assert_only_the_source_has_it()


@case
def what_cannot_travel_is_refused_with_the_cure():
    if RANK == 0:
        client.share("w", torch.ones(4))
    with pytest.raises(InvalidRequestError, match=r"rank 0: .* share\(\).* put\(\)"):
        broadcast()
    with pytest.raises(InvalidRequestError, match=r"new_group\(backend='gloo'\)"):
        broadcast(group=dist.new_group(backend="cuda:gloo"))

    def as_if_on_a_gpu(*arguments, call=Connection.call, **given):
        answer = call(*arguments, **given)
        if isinstance(answer.reply, VersionReply):
            answer.reply.devices = ("cuda:GPU-0",)
        return answer

    with (
        on_rank(0, patch.object(Connection, "call", as_if_on_a_gpu)),
        pytest.raises(DeviceError, match=r"rank 0: .* device='cpu'"),
    ):
        broadcast()
    assert_only_the_source_has_it()


@case
def a_full_quota_on_one_node_raises_on_all():
    put(weights(17 * MIB))
    with pytest.raises(OutOfSpaceError, match=r"^cannot broadcast 'w': rank 2: .* --max-bytes$"):
        broadcast()
    assert_only_the_source_has_it()


@case
def memory_running_out_halfway_down_the_chain_raises_on_all():
    def allocate(segment, low, high, real=HostWriter._allocate):
        if low == 4 * MIB:
            raise OutOfSpaceError("no pages")
        real(segment, low, high)

    put(weights(15 * MIB))
    with (
        on_rank(1, patch.object(HostWriter, "_allocate", allocate)),
        pytest.raises(OutOfSpaceError, match=r"rank 1: no pages$"),
    ):
        broadcast()
    assert_only_the_source_has_it()


@case
def a_daemon_that_crashes_halfway_raises_on_all():
    def crash():
        os.kill(pid := client.stats().pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid))

    put(weights())
    with (
        on_rank(2, before_chunk(2, crash)),
        pytest.raises(DaemonUnavailableError, match=r"rank 2: the daemon at .* restarted"),
    ):
        broadcast()
    assert_only_the_source_has_it()


@case
def a_missing_daemon_raises_on_all():
    put(weights(MIB))
    settings = client.connection.settings._replace(path=ADDRESS / "none", timeout=0.01)
    with pytest.raises(DaemonUnavailableError, match="rank 4: no daemon is running"):
        broadcast(client=shmtensor.Client(Connection(settings)) if RANK == 4 else client)
    assert_only_the_source_has_it()


def main():
    dist.init_process_group("gloo", os.environ["GROUP_STORE"], timedelta(seconds=PATIENCE), 5, RANK)
    for function in CASES:
        function()
        dist.barrier()
        if RANK == NODE and client.list():
            client.delete("w")
        gc.collect()
        wait_until(lambda: client.list(all=True) == [])
        dist.barrier()
        if RANK == 0:
            print("passed", function.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
