"""Requests that wait for room, while a restart's grace shields what could be evicted."""

import contextlib
import fcntl
import os
import socket

import msgpack
import numpy as np
import pytest

from shmtensor._os import libc
from shmtensor._wire.limits import new_id
from tests.daemon.net.test_limits import patched
from tests.daemon.raw_client import SEALS, RawClient
from tests.harness import MIB, wait_until


def restarted_full(daemon):
    """Fill a daemon with one evictable entry, and crash it. Returns a client."""
    client = daemon.connect()
    client.put("old", np.ones(MIB, np.uint8), evictable=True)
    daemon.crash()
    return client


@pytest.mark.slow
@pytest.mark.parametrize(
    "publish",
    [
        lambda client: client.put("w", np.ones(1)),
        lambda client: client.put("w", np.ones(MIB, np.uint8), strategy="file_system"),
        lambda client: client.put("w", "plain" * 1000),
        lambda client: client.put_many({"w": "plain" * 1000}),
    ],
    ids=["put", "allocate", "commit", "commit_many"],
)
def test_each_step_of_publishing_waits_until_it_may_evict(start_daemon, launcher, publish):
    client = restarted_full(start_daemon("--max-bytes", "1MiB", "--grace", "1", launcher=launcher))
    publish(client)
    assert [entry.name for entry in client.list(all=True)] == ["w"]


@pytest.mark.parametrize("end", ["cancel", "hang up"])
def test_a_put_that_is_given_up_while_it_waits_leaves_nothing(start_daemon, end):
    long_grace = patched("from shmtensord.state import grace; grace.LONGEST_IF_CURRENT = 3600")
    daemon = start_daemon("--max-bytes", "1MiB", "--grace", "1h", prefix=long_grace)
    client = restarted_full(daemon)
    before = sorted(daemon.segment_fds())
    with contextlib.closing(RawClient(daemon.address)) as raw:
        memfd = libc.memfd_create(f"shmtensor-{new_id()}")
        raw.fds.append(memfd)
        os.ftruncate(memfd, 16)
        fcntl.fcntl(memfd, libc.F_ADD_SEALS, SEALS)
        socket.send_fds(raw.side, [msgpack.packb({"id": "mine"})], [memfd])
        raw.leave_waiting("put", id="mine", name="w", strategy="file_descriptor", count=1)
        if end == "cancel":
            assert raw.call("stats", release=["mine"])["stats"]["num_leases"] == 0
    wait_until(lambda: [entry.name for entry in client.list(all=True)] == ["old"])
    wait_until(lambda: sorted(daemon.segment_fds()) == before)
