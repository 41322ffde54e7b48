"""`distributed.broadcast` over gloo, with a daemon for each simulated node."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmtensor
from shmtensor._entries.draft import Draft
from tests.harness import MIB, PATIENCE, ROOT

CASES = Path(__file__).with_name("cases.py")


@pytest.mark.slow
def test_every_case_under_torchrun(start_daemon, tmp_path, monkeypatch):
    daemons = [
        start_daemon(),
        start_daemon("--strategy", "file_system"),
        start_daemon("--max-bytes", "16MiB"),
    ]
    (alias := tmp_path / "alias").symlink_to(daemons[0].address)  # as a container would see it
    addresses = [*(daemon.address for daemon in daemons), alias, daemons[1].address]
    # With the stores in files, torchrun listens on no port.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("GROUP_STORE", f"file://{tmp_path}/group")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=5"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/store"]
    command += ["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1", CASES, *addresses]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output = torchrun.communicate()[0]
        finally:
            torchrun.terminate()  # which it passes on to its ranks
    assert re.findall(r"passed (\w+)", output) == re.findall(r"@case\ndef (\w+)", CASES.read_text())
    assert torchrun.returncode == 0
    for daemon in daemons:
        daemon.pid = daemon.connect().stats().pid  # one has crashed
        daemon.wait_until_empty()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_with_a_chunk_under_way(operation):
    """gloo does not fail a message that is half done, so that is the hard moment."""
    real, chunks = getattr(dist, operation), []

    def start(data, *arguments):
        work = real(data, *arguments)
        if len(data) > MIB:
            chunks.append(work)
            if len(chunks) >= 2:
                if operation == "isend":
                    chunks[0].wait()
                die()
        return work

    setattr(dist, operation, start)


def take_part(rank, address, store, victim, moment, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    if rank == victim and moment == "commit":
        Draft.commit = die
    elif rank == victim:
        die_with_a_chunk_under_way(moment)
    try:
        shmtensor.distributed.broadcast("w", client=shmtensor.connect(address, timeout=PATIENCE))
        pipe.send("no error")
    except shmtensor.ShmTensorError as error:
        pipe.send(str(error))
    pipe.poll(None)  # an exit would tell the other ranks what they must find out themselves


@pytest.mark.slow
def test_a_rank_that_dies_leaves_no_partial_entry_and_no_one_waiting(start_daemon, tmp_path):
    """Not under torchrun, which would kill the survivors."""
    daemons = [start_daemon() for _ in range(3)]
    weights = torch.arange(4 * MIB)
    daemons[0].connect().put("w", weights)
    context = multiprocessing.get_context("forkserver")
    for victim, moment in [(0, "isend"), (1, "irecv"), (2, "irecv"), (2, "commit")]:
        pipes = [context.Pipe() for _ in range(4)]
        shared = (tmp_path / f"{victim}{moment}", victim, moment)
        ranks = [
            context.Process(target=take_part, args=(n, daemons[n % 3].address, *shared, pipe))
            for n, (_, pipe) in enumerate(pipes)
        ]
        with contextlib.ExitStack() as stack:
            for rank in ranks:
                rank.start()
                stack.callback(rank.join)
                stack.callback(rank.kill)
            for pipe, _ in pipes[:victim] + pipes[victim + 1 :]:
                assert pipe.poll(PATIENCE)
                message = pipe.recv()
                assert f"rank {victim} died" in message
                assert ("may have committed" in message) == (moment == "commit")
            if moment == "commit":
                assert torch.equal(daemons[1].connect().get("w"), weights)
                daemons[1].connect().delete("w")
            for daemon in daemons[1:]:
                daemon.wait_until_empty()


def test_it_needs_a_process_group():
    with pytest.raises(shmtensor.InvalidRequestError, match="init_process_group"):
        shmtensor.distributed.broadcast("w")
