"""Entries of different names that lie in one segment."""

import contextlib
import fcntl
import os

import numpy as np
import pytest

from shmtensor._os import libc
from tests.daemon.raw_client import SEALS, RawClient


@pytest.mark.slow
@pytest.mark.both_strategies
def test_a_segment_lives_and_counts_once_until_its_last_entry_goes(daemon, client, strategy):
    with contextlib.closing(RawClient(daemon.address)) as raw:
        fd = raw.begin(size=80, name="first")
        for offset, value in [(0, 1), (64, 2)]:
            os.pwrite(fd, np.full(4, value, np.int32).tobytes(), offset)
        if strategy == "file_descriptor":
            fcntl.fcntl(fd, libc.F_ADD_SEALS, SEALS)
        first, base = raw.commit()["entry"], raw.draft
        raw.draft = raw.call("begin", name="second")["id"]
        second = raw.commit(reuse={"base": base, "segments": [0]}, storage_offsets=[64])["entry"]
    assert first["segments"] == second["segments"]
    assert (first["nbytes"], second["nbytes"], client.stats().used_bytes) == (16, 16, 80)

    daemon.crash()
    assert [client.get(name, framework="numpy").sum() for name in ("first", "second")] == [4, 8]
    client.delete("first")
    daemon.crash()
    assert (client.get("second", framework="numpy").sum(), client.stats().used_bytes) == (8, 80)
    client.delete("second")
    daemon.wait_until_empty()
