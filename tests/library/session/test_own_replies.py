"""A caller that has the channel to itself reads its own reply. No one else may lose by that."""

import asyncio
import gc
import itertools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from shmtensor._session import channel as channels
from shmtensor._session.holds import Hold
from shmtensor._session.ledger import unclaimed
from shmtensor._wire.commands import Claim, Get
from tests.harness import PATIENCE, wait_until
from tests.interrupts import in_library


@pytest.fixture
def channel(client, monkeypatch):
    """The client's. On a busy machine too, a caller waits long enough to read its reply."""
    monkeypatch.setattr(channels, "_OWN_REPLY_MS", PATIENCE * 1000)
    client.put("w", np.ones(4))
    return client.connection.channel


def acquire(client):
    hold = Hold(client.connection)
    client.connection.call(Get("w"), hold=hold)
    return hold


def make_alone(client):
    client.stats()
    wait_until(lambda: not client.connection.channel._left_unfinished)


def assert_nothing_is_left(client, fds_before):
    gc.collect(0)
    # The thread reads this reply, so it must be listening again.
    assert asyncio.run(client.aget("w", framework="numpy")).sum() == 4
    wait_until(lambda: client.stats().num_leases == 0)
    wait_until(lambda: psutil.Process().num_fds() <= fds_before)
    assert not client.connection.channel._receive_handles()


class LosingDealer:
    """As pyzmq when a signal's handler raises: the frame has been received, and is not returned."""

    def __init__(self, dealer):
        self._dealer = dealer
        self._caller = threading.get_ident()
        self.lost = []

    def __getattr__(self, name):
        return getattr(self._dealer, name)

    def recv(self, flags):
        frame = self._dealer.recv(flags)
        if threading.get_ident() == self._caller and not self.lost:
            self.lost.append(frame)
            raise KeyboardInterrupt
        return frame


def test_only_a_lone_blocking_caller_reads_its_reply(client, channel, monkeypatch):
    readers = []
    take_in = channel._take_in

    def noting_the_reader(frame):
        readers.append(threading.get_ident())
        return take_in(frame)

    def reads_its_own(call):
        call()
        return readers[-1] == threading.get_ident()

    monkeypatch.setattr(channel, "_take_in", noting_the_reader)
    assert reads_its_own(client.stats)
    assert not reads_its_own(lambda: asyncio.run(client.aget("w", framework="numpy")))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.get, "next", wait=None, framework="numpy")
        wait_until(lambda: channel._calls)
        assert not reads_its_own(client.stats)
        assert not reads_its_own(client.stats)
        client.put("next", 1)
        assert waiting.result() == 1
    assert reads_its_own(client.stats)


def test_a_reply_that_an_interrupt_loses_leaves_no_fd_and_no_lease(client, channel):
    fds = psutil.Process().num_fds()
    channel._dealer = LosingDealer(channel._dealer)
    with pytest.raises(KeyboardInterrupt):
        acquire(client)
    assert b"manifest" in channel._dealer.lost[0]
    wait_until(lambda: not channel._left_unfinished)
    assert_nothing_is_left(client, fds)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_an_event_ahead_of_the_reply_is_never_lost(client, channel, is_interrupted):
    ticket = pickle.loads(pickle.dumps(acquire(client).transfer()))
    assert ticket.lease_id in unclaimed
    hold = Hold(client.connection)
    claim = Claim(ticket.version_id, ticket.lease_id)
    if is_interrupted:
        channel._dealer = LosingDealer(channel._dealer)
        with pytest.raises(KeyboardInterrupt):
            client.connection.call(claim, hold=hold)
        assert channel._dealer.lost == [b""]
    else:
        assert len(client.connection.call(claim, hold=hold).handles) == 1
    wait_until(lambda: ticket.lease_id not in unclaimed)


def at_each_step(client, handler):
    """Call `handler` wherever Python handles signals: on entering a function, and after C's."""
    for chosen in itertools.count():
        steps = itertools.count()

        def profile(frame, event, called, steps=steps, chosen=chosen):
            if event == "c_return" and called.__name__ == "__enter__":
                return  # but not between taking a lock and its `with` block
            if event in ("call", "c_return") and in_library(frame.f_code) and next(steps) == chosen:
                handler()

        make_alone(client)
        try:
            sys.setprofile(profile)
            acquire(client)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(steps) <= chosen:
            assert chosen > 40
            return
        yield


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_at_any_step_leaves_no_fd_and_no_lease(client, channel):
    def interrupt():
        raise KeyboardInterrupt

    fds = psutil.Process().num_fds()
    for _ in at_each_step(client, interrupt):
        assert_nothing_is_left(client, fds)


def test_a_signal_handler_may_call_at_any_step(client, channel):
    totals = []
    steps = sum(1 for _ in at_each_step(client, lambda: totals.append(client.stats().num_entries)))
    assert totals == [1] * steps
    wait_until(lambda: client.stats().num_leases == 0)


def test_a_thread_in_a_tight_loop_holds_up_no_other(client, channel):
    done = threading.Event()

    def churn():
        while not done.is_set():
            acquire(client)

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            numbers = [client.put("other", step).version for step in range(100)]
        finally:
            done.set()
        churning.result()
    assert numbers == list(range(1, 101))


def test_a_child_forked_during_the_wait_leaves_the_reply_to_its_parent(daemon, client, run):
    client.put("w", 7)
    code = """
        class Forking:
            def poll(self, milliseconds):
                channel._arrivals = arrivals
                if os.fork():
                    os.wait()
                return arrivals.poll(milliseconds)

        client = shmtensor.connect(label="forks")
        client.stats()
        channel = client.connection.channel
        arrivals = channel._arrivals
        channel._arrivals = Forking()
        say(client.info("w").version)
    """
    assert run(daemon, code).finish().split() == ["1", "1"]


@pytest.mark.slow
def test_real_signals_lose_no_event_and_no_fd(daemon, client, run):
    """Only a real signal can land inside pyzmq. Each claim has an event ahead of its reply."""
    client.put("w", np.ones(4))
    code = """
        import gc, random, signal
        from shmtensor._entries.read import acquire
        from shmtensor._session.ledger import unclaimed
        from shmtensor._wire.commands import Get
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None
        hold = acquire(client.connection, Get("w")).hold
        fds = len(os.listdir("/proc/self/fd"))
        interrupts = 0
        while interrupts < 500:
            ticket = hold.transfer()
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-3))
                ticket.claim()
                hold.ticket().claim()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
                ticket.claim()  # if the first claim arrived, this one brings no event
        client.stats()
        gc.collect()
        say(len(unclaimed), client.stats().num_leases, len(os.listdir("/proc/self/fd")) - fds)
    """
    assert run(daemon, code).finish() == "0 1 0"
