"""Bytes, leases, fds, mappings, threads and files must all return to their starting values."""

import contextlib
import gc
import os
import re
import sys
import time
from collections import Counter
from multiprocessing import resource_sharer
from pathlib import Path

from tests.chaos import processes
from tests.harness import PATIENCE, wait_until

_NOTES_ON_DISK = ["numbers", "lost.json"]  # one of each for all entries


def _settle(what, excess):
    deadline = time.monotonic() + PATIENCE / 2  # well before this would count as a hang
    while found := excess():
        assert time.monotonic() < deadline, f"{what}: {found}"
        time.sleep(0.02)


def _of_process(pid):
    found = Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(link).removesuffix(" (deleted)")
            found["fd of " + re.sub(r":\[\d+\]", "", target)] += 1
    for path in re.findall(r"/(?:memfd:|dev/shm/)\S+", Path(f"/proc/{pid}/maps").read_text()):
        found["mapping of " + path] += 1
    found["mapping of /memfd:permits"] -= 1  # an open connection has a board from its first get on
    return +found


def _of_this_process():
    return _of_process("self") + Counter(threads=len(sys._current_frames()))


def start_of_actor(client):
    """With its connection open, which it is if the same process serves before and after."""
    while True:
        serving, found = client.stats().pid, _of_this_process()
        if client.stats().pid == serving:
            return found


def check_actor(client, at_start, order):
    """An actor that has let go keeps only what it has sent and no one has received."""

    def leases():
        gc.collect()
        return [
            f"pid {holder.pid} holds {entry.name} version {entry.version} ({entry.state})"
            for entry in client.list(all=True)
            for holder in entry.holders
            if holder.pid in order.dead
            or (holder.pid == os.getpid() and (entry.name, entry.version) not in order.unclaimed)
        ]

    def own():
        client.stats()  # it had a connection at the start
        return _of_this_process() - at_start

    _settle("leaked leases", leases)
    if not order.unclaimed:  # or a copy that torch is to hand over may still be waiting
        # A client keeps the second connection of a signal handler's call. Nothing else may.
        client._connection._spare = None
        gc.collect()
        resource_sharer.stop()
        _settle("leaked in an actor", own)


def _of_daemon(daemon, client):
    stats, found = client.stats(), Counter()
    for who, pid in [("supervisor", daemon.process.pid), ("server", stats.pid)]:
        found.update({f"{who}'s {key}": count for key, count in _of_process(pid).items()})
    # The folder of `file_system` is opened on first use.
    del found[f"server's fd of {next(daemon.shm_dir.iterdir(), None)}"]
    files = [*daemon.files(), *daemon.address.rglob("*")]
    files += [path for path in daemon.data_dir.iterdir() if path.name not in _NOTES_ON_DISK]
    found.update(f"file {path}" for path in files)
    found.update(f"{each.state} {each.name} {each.version}" for each in client.list(all=True))
    found.update(bytes=stats.used_bytes, leases=stats.num_leases)
    return found


def start_of_daemon(daemon, client):
    wait_until(lambda: client.stats().num_connections == 1)
    wait_until(lambda: _of_daemon(daemon, client)["supervisor's fd of /memfd:epoch"])
    return _of_daemon(daemon, client)


def check_orphans(daemon):
    """The workers and the forks of killed actors have become this process's children."""
    _settle(
        "processes have outlived their parent",
        lambda: {child.pid for child in processes.children(os.getpid())} - {daemon.process.pid},
    )


def check_daemon(daemon, client, at_start):
    _settle("leaked in the daemon", lambda: _of_daemon(daemon, client) - at_start)
