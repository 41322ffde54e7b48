"""A thread's wait ends when it is woken, stopped or out of time."""

import signal
import threading
import time

import pytest

from shmtensor._session.waiters import InThread, Stopped, finish


def test_a_wait_ends_though_its_time_ran_out_in_a_signals_handler():
    earlier = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    sender = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    sender.start()
    try:
        assert not finish(InThread().wait(0.2))
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, earlier)


def test_wakes_that_come_first_are_not_lost_and_hide_no_stop():
    waiter = InThread()
    waiter.wake()
    waiter.wake()
    assert finish(waiter.wait(None))
    waiter.wake()
    waiter.stop()
    with pytest.raises(Stopped):
        finish(waiter.wait(None))
