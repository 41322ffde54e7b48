"""The daemon's locks, and `one_at_a_time`, which takes one."""

import contextlib
import os
import signal

import pytest

from shmtensor import InvalidRequestError, NotFoundError, OutOfSpaceError
from shmtensor._entries.publish import one_at_a_time
from shmtensord.state.changes import Changes
from shmtensord.state.locks import Locks
from shmtensord.state.model import Key, Peer
from tests.daemon.raw_client import RawClient
from tests.harness import PATIENCE, stop

HOLDER = """
    from shmtensor._entries.publish import one_at_a_time
    with one_at_a_time(client.connection, "w", None):
        say("locked"); pause()
    say("released"); pause()
"""


@pytest.fixture
def connect_raw():
    with contextlib.ExitStack() as stack:
        yield lambda daemon: stack.enter_context(contextlib.closing(RawClient(daemon.address)))


def take(client, name="w", wait=0):
    with one_at_a_time(client.connection, name, wait):
        pass


def test_callers_get_it_in_turn_and_one_who_cancels_is_passed_over(daemon, connect_raw):
    callers = [connect_raw(daemon) for _ in range(5)]
    assert callers[0].call("lock", id="mine", name="w") == {"id": "mine"}
    for caller in callers[1:]:
        caller.leave_waiting("lock", id="mine", name="w")
    quitter = callers.pop(2)
    quitter.call("stats", release=["mine"])
    while len(callers) > 1:
        callers.pop(0).call("stats", release=["mine"])
        assert callers[0].receive() == {"id": "mine"}
        assert all("stats" in other.call("stats") for other in [*callers[1:], quitter])


@pytest.mark.parametrize("end", ["resume", "kill"])
def test_it_ends_with_its_block_or_its_holder(daemon, client, run, end):
    holder = run(daemon, HOLDER)
    holder.hear()
    with pytest.raises(NotFoundError, match=f"pid {holder.pid}"):
        take(client, wait=0.01)
    take(client, "another")
    getattr(holder, end)()
    take(client, wait=PATIENCE)


def test_it_is_no_entry_and_holds_up_none(client):
    with one_at_a_time(client.connection, "w", 0):
        assert (client.list(all=True), client.stats().num_leases) == ([], 0)
        assert client.get_or_create("w", lambda: 7, wait=0) == 7
        with pytest.raises(InvalidRequestError, match="would wait for itself"):
            take(client, wait=None)
    take(client)


@pytest.mark.slow
def test_an_idle_holder_still_has_it_after_a_crash(daemon, client, run, connect_raw):
    holder = run(daemon, HOLDER)
    holder.hear()
    stop(holder.pid)
    daemon.crash()
    rival = connect_raw(daemon)
    rival.leave_waiting("lock", id="mine", name="w")
    os.kill(holder.pid, signal.SIGCONT)
    with pytest.raises(NotFoundError, match=f"pid {holder.pid}"):
        take(client)
    holder.resume()
    assert rival.receive() == {"id": "mine"}


def test_a_holder_that_is_not_back_within_the_grace_loses_it(
    start_daemon, launcher, run, connect_raw
):
    daemon = start_daemon("--grace", "0.1", launcher=launcher)
    client = daemon.connect()
    holder = run(daemon, HOLDER)
    holder.hear()
    stop(holder.pid)
    daemon.crash()
    with one_at_a_time(client.connection, "w", 0):
        os.kill(holder.pid, signal.SIGCONT)
        holder.resume()
        assert holder.hear() == "released"
        assert f"pid {os.getpid()}" in connect_raw(daemon).call("lock", name="w")["message"]


def test_each_user_has_locks_of_their_own():
    locks = Locks(Changes(), max_locks=2)
    one, other = (Peer(f"peer{uid}", uid, 1, "", None, "") for uid in (1, 2))
    for peer in (one, other):
        locks.acquire(peer, "id", Key(peer.uid, "w"))
    with pytest.raises(OutOfSpaceError, match="has 2 locks"):
        locks.acquire(one, "next", Key(1, "x"))
    locks.release(other, "id")
    assert (locks.holder(Key(1, "w")), locks.holder(Key(2, "w"))) == (one, None)
