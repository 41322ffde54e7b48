"""Setting the wall clock changes reports, and nothing else."""

import os
import signal
import time

import numpy as np
import pytest

from shmtensor import VersionConflictError
from tests.daemon.net.test_limits import names, patched
from tests.harness import stop, wait_until

DAY = 86_400


@pytest.fixture
def set_clock(tmp_path):
    def set_clock(offset):
        (tmp_path / "next").write_text(str(offset))
        (tmp_path / "next").rename(tmp_path / "offset")

    set_clock(0)
    return set_clock


@pytest.fixture
def client(start_daemon, tmp_path, set_clock):
    """Of a daemon with a wall clock of its own, and room for three entries."""
    offset = f"int(pathlib.Path({str(tmp_path / 'offset')!r}).read_text())"
    code = f"import pathlib, time; real = time.time; time.time = lambda: real() + {offset}"
    return start_daemon("--max-entries", "3", prefix=patched(code)).connect()


@pytest.mark.parametrize("step", [DAY, -DAY])
def test_idle_times_ignore_a_step(client, set_clock, step):
    client.put("long", 1, idle_ttl=3600)
    client.put("short", 1, idle_ttl=0.3)
    set_clock(step)
    wait_until(lambda: "short" not in names(client))
    with pytest.raises(VersionConflictError):
        client.delete("long", if_idle=3600)
    assert abs(client.info("long").last_used - time.time() - step) < 3600
    assert client.delete("long", if_idle=0.1).version == 1


@pytest.mark.slow
def test_the_order_of_eviction_ignores_steps_also_after_a_crash(client, set_clock):
    for days, name in enumerate("abcd"):
        set_clock(-days * DAY)
        client.put(name, 1, evictable=True)
    assert names(client) == set("bcd")
    os.kill(pid := client.stats().pid, signal.SIGKILL)
    wait_until(lambda: client.stats().pid != pid)
    client.put("e", 1)
    assert names(client) == set("cde")


def test_a_watch_tells_new_from_old_across_steps(client, set_clock):
    set_clock(DAY)
    client.put("w", 1)
    after_first = client.watch("w", wait=0.05)
    with pytest.raises(KeyError):
        next(after_first)
    before_second = client.watch("w", wait=60)
    set_clock(-DAY)
    client.put("w", 2)
    assert next(before_second).version == 2


@pytest.mark.slow
def test_the_grace_counts_only_the_time_for_which_the_daemon_answers(start_daemon, run, tmp_path):
    """Its recovery takes an hour, by its own clock. The holder is back soon after."""
    slow = """
import time
from shmtensord.recovery.journal import Journal
real, recover = time.monotonic, Journal.recover
def slowly(*arguments, **options):
    recover(*arguments, **options)
    time.monotonic = lambda: real() + 3600
Journal.recover = slowly
"""
    daemon = start_daemon(prefix=patched(slow))
    client = daemon.connect()
    client.put("model", np.ones(1))
    client.put("cache", np.ones(1), idle_ttl=60)
    code = "held = [client.lease(name) for name in ('model', 'cache')]; say('held'); pause()"
    holder = run(daemon, code)
    holder.hear()
    client.put("model", np.zeros(1))
    stop(holder.pid)
    daemon.crash()
    assert len(client.list(all=True)) == 3
    os.kill(holder.pid, signal.SIGCONT)
    wait_until(lambda: [entry.num_leases for entry in client.list(all=True)] == [1, 1, 0])
