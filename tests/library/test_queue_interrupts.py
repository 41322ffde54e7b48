"""`put` and `get` are interrupted at each step in turn, and every item is accounted for."""

import contextlib
import dis
import itertools
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from queue import Empty

import numpy as np
import pytest

from shmtensor import Queue
from shmtensor._items.arena_layout import FREE
from shmtensor._items.queue import queue_layout
from shmtensor._os import locks
from shmtensor._units import KIB
from tests.harness import PATIENCE, slow_except, wait_until
from tests.interrupts import LIBRARY, TimeLimit, interrupted

pytestmark = pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore:.*fork.*:DeprecationWarning"
)

# A first call makes its end of the queue, and asks the daemon for an arena. A later one does not.
WAYS = ["later call, lines", "later call, opcodes", "first call, lines", "tree, lines"]
CALLS = [f"{call}: {way}" for call in ("put", "get") for way in WAYS] + ["reserve: later, lines"]
CALLS += ["put: full arena, lines", "reserve: full arena, lines"]  # which must look for a slot
QUICK = ["put: later call, lines", "get: later call, lines"]


def in_queue(code):
    return code.co_filename.startswith((f"{LIBRARY}/_items", f"{LIBRARY}/queue.py"))


class Books:
    """Each item is filled with its number. Those that arrive are kept, to show a reused slot."""

    def __init__(self, client, case):
        self.client = client
        self.case = case
        self.queue = None
        self.numbers = itertools.count()
        self.sent = []
        self.unsure = []  # their put raised, so each may arrive once or not at all
        self.got = []

    def put(self):
        number = next(self.numbers)
        self.unsure.append(number)
        values = np.full(100, number)
        if self.case.startswith("reserve"):
            with self.queue.reserve(100, values.dtype) as array:
                array[:] = values
        else:
            self.queue.put({"values": values} if "tree" in self.case else values)
        self.unsure.remove(number)
        self.sent.append(number)

    def get(self):
        item = self.queue.get_nowait()
        self.got.append(item["values"] if "tree" in self.case else item)

    def drain(self):
        with contextlib.suppress(Empty):
            while True:
                self.get()

    def interrupted(self, step, handler):
        if self.queue is None or "first" in self.case or "full" in self.case:
            self.queue = Queue(maxsize=20, max_bytes="1MiB", client=self.client)
        if "first" not in self.case:
            self.put()
            self.get()
        while "full" in self.case and self.has_free_slot():
            self.put()
            self.get()
        is_get = self.case.startswith("get")
        for _ in range(5 if is_get else 0):
            self.put()
        call = self.get if is_get else self.put
        return interrupted(call, step, handler, opcodes="opcodes" in self.case, counts=in_queue)

    def has_free_slot(self):
        return any(FREE in arena.marks() for arena in self.queue._opened.outbox().pool.arenas)

    def balance(self, *, in_order=False):
        self.drain()
        for _ in range(8):  # these take any slot that was freed too soon
            self.put()
        self.drain()
        arrived = [int(item[0]) for item in self.got]
        assert all((item == item[0]).all() for item in self.got)
        assert len(set(arrived)) == len(arrived)
        assert set(arrived) - set(self.unsure) == set(self.sent)
        assert not in_order or arrived == sorted(arrived)
        assert not locks.is_locked(self.queue._opened.shared.file.fd, queue_layout.TURN, 1)
        self.sent.clear()
        self.got.clear()

    def assert_no_slot_is_left(self):
        wait_until(lambda: self.client.stats().used_bytes < 16 * KIB)


@pytest.mark.parametrize("case", slow_except(QUICK, CALLS))
def test_a_put_and_a_get_may_begin_at_any_step_of_another(client, case):
    books = Books(client, case)

    def nest():
        books.put()
        books.put()
        books.get()

    for step in itertools.count():
        if not books.interrupted(step, nest):
            break
        books.balance()
    assert step > 40


@pytest.mark.parametrize("case", slow_except(QUICK, CALLS))
def test_an_exception_at_any_step_loses_no_item_and_holds_up_nobody(client, case):
    books = Books(client, case)
    raised = []

    def expire():
        frame = sys._getframe(2)
        is_return = frame.f_code.co_code[frame.f_lasti] == dis.opmap["RETURN_VALUE"]
        # Once `get` is returning, an exception is as one in its caller, which then has the item.
        if not (is_return and frame.f_code.co_name in ("get", "get_nowait")):
            raised.append(frame.f_lineno)
            raise TimeLimit

    with ThreadPoolExecutor(1) as other_thread:
        for step in itertools.count():
            count = len(raised)
            try:
                if not books.interrupted(step, expire):
                    break
                assert len(raised) == count, "the exception was swallowed"
            except TimeLimit:  # here its traceback still keeps every frame
                other_thread.submit(books.balance, in_order=True).result(PATIENCE)
            else:
                books.balance()
    assert len(raised) > 40


@pytest.mark.slow
@pytest.mark.parametrize("call", ["put", "get"])
def test_exceptions_leave_no_memory_behind(client, call):
    books = Books(client, f"{call}: later call, lines")

    def expire():
        raise TimeLimit

    for step in itertools.count():
        try:
            if not books.interrupted(step, expire):
                break
        except TimeLimit:
            books.balance()
    books.balance()
    books.assert_no_slot_is_left()


@pytest.mark.slow
@pytest.mark.timeout(1200)  # over a thousand forks, of a process that earlier tests have made large
@pytest.mark.parametrize("case", CALLS)
def test_a_fork_at_any_step_leaves_two_processes_that_work(client, case):
    """The child returns into the call too, as if it had been forked just before it or after it."""
    books = Books(client, case)
    parent = os.getpid()
    reading, writing = os.pipe()

    def fork():
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        else:
            books.earlier = len(books.got)

    def report_and_exit():
        """It writes to what it has got, which must stay its own."""
        taken = [int(item[0]) for item in books.got[books.earlier :]]
        for item in books.got:
            assert (item == item[0]).all()
            item[:] = -1
        books.numbers = itertools.count(-2, -1)
        books.put()
        os.write(writing, repr(taken).encode())
        os._exit(0)

    for step in itertools.count():
        try:
            if not books.interrupted(step, fork):
                break
            if os.getpid() != parent:
                report_and_exit()
        except BaseException:
            if os.getpid() != parent:
                traceback.print_exc()
                os._exit(1)
            raise
        childs = eval(os.read(reading, 100))
        ours = [int(item[0]) for item in books.got]
        books.drain()
        rest = [int(item[0]) for item in books.got[len(ours) :]]
        assert all((item == item[0]).all() for item in books.got)
        rest.remove(-2)
        if case.startswith("get"):  # both have the item, if the fork came once it had been taken
            assert sorted([*{*ours, *childs}, *rest]) == books.sent
        else:  # each has put it, unless the fork came once it was in the queue
            assert ours + rest in (books.sent, books.sent + books.sent[-1:])
        books.got.clear()
        books.sent.clear()
    os.close(reading)
    os.close(writing)
    assert step > 40
