"""A process that carries out the run's orders, one at a time, until it is killed or dismissed."""

import faulthandler
import gc
import os
import random
import signal
import sys
import threading
import traceback

import pytest

import shmtensor
from tests.chaos import (
    builders,
    contents,
    doomed_caches,
    features,
    leaks,
    operations,
    repeats,
    streams,
    traps,
)
from tests.chaos.orders import GUEST, SEATS, Order, Outcome
from tests.chaos.processes import Line
from tests.harness import PATIENCE

_MOST_HELD = 6
_STEPS_INSIDE = 40  # about what a request takes in the connection's own code
_KINDS = {
    name: function
    for module in (operations, features, repeats, streams, builders, doomed_caches)
    for name, function in vars(module).items()
}


def start(folder, address, seed, seat):
    """Fork an actor, which dials the run. A fork spares it the seconds of importing torch."""
    if os.fork() == 0:
        _to_the_end(folder, lambda: Actor(folder, address, seed, seat).serve(seat))


def _to_the_end(folder, work):
    try:
        work()
    except BaseException as error:
        _complain(folder, error)
    finally:
        os._exit(0)


def _complain(folder, error):
    """Of an error that no caller sees. Torch raises a worker's death from a signal handler."""
    if not str(error).startswith("DataLoader worker (pid"):
        with (folder / "complaints").open("a") as file:
            file.write(f"pid {os.getpid()}: {''.join(traceback.format_exception(error))}")


class Actor:
    def __init__(self, folder, address, seed, seat):
        gc.freeze()  # or each collection walks all of torch
        self._folder, self._seed = folder, seed
        with (folder / "actors.log").open("a") as log:
            os.dup2(log.fileno(), 2)
        # Or each `asyncio.run` sets a handler, and Python 3.11 then formats its result's tensors.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        sys.unraisablehook = threading.excepthook = lambda it: _complain(folder, it.exc_value)
        if SEATS[seat] == "guest":
            os.setgid(GUEST)
            os.setuid(GUEST)
        self.client = shmtensor.connect(address, timeout=2 * PATIENCE)
        self.followers, self._held, self._forks = {}, [], []
        self.models, self._opened = {}, {}
        self._is_opening = False
        self._is_in_a_handler = False

    def serve(self, seat):
        self._serving = self.client.stats().pid
        line = Line.dial(self._folder / "run", "ready", seat)
        self.at_start = leaks.start_of_actor(self.client)
        while order := line.receive():
            line.send(self._carry_out(order))
            self._forks = [pid for pid in self._forks if not os.waitpid(pid, os.WNOHANG)[0]]
        self.recheck()

    def _carry_out(self, order):
        self.random = random.Random(f"{self._seed} {order.stamp}")
        self._nested = None
        trap = order.fault and order.fault.victim != "worker" and self.set_trap(order)
        outcome = self._attempt(order)
        if trap:
            trap.remove()
            outcome.steps = trap.all_steps
        if outcome.error and order.kind == "load":
            gc.collect()  # the iterator, whose dead worker torch would raise again in a later order
        before, self._serving = self._serving, self.client.stats().pid
        outcome.crashed = before != self._serving
        outcome.nested = self._nested
        if outcome.nested:
            outcome.nested.crashed = outcome.crashed
        return outcome

    def _attempt(self, order):
        outcome = Outcome()
        try:
            _KINDS[order.kind](self, order, outcome)
        except (Exception, pytest.fail.Exception) as error:
            outcome.error = type(error).__name__
            outcome.message = str(error)
            outcome.traceback = traceback.format_exc()
        return outcome

    def _attempt_in_a_handler(self, order):
        def handler(*_):
            self._is_in_a_handler = True
            self._nested = self._attempt(order)
            self._is_in_a_handler = False

        signal.signal(signal.SIGUSR2, handler)
        signal.raise_signal(signal.SIGUSR2)

    def set_trap(self, order):
        if order.fault.action == "signal" and order.stamp % 4 == 0:
            # Few steps lie in the connection's own code, where a call needs a second connection.
            is_inside = self.client._connection.is_interrupted_here
            step = order.step % _STEPS_INSIDE + 1
            return traps.Trap(step, lambda: self._spring(order), is_inside)
        return traps.Trap(order.step, lambda: self._spring(order))

    def _spring(self, order):
        if order.fault.action == "signal" and self._is_opening:
            return  # the handler has nothing to use yet, so the fault waits for a later order
        line = Line.dial(self._folder / "run", "trapped", order.stamp, traps.stack())
        answer = line.receive()
        line.close()
        if isinstance(answer, Order):
            self._attempt_in_a_handler(answer)
        elif answer == "fork":
            if pid := os.fork():
                self._forks.append(pid)
            else:  # it never returns to the operation, like the child of another thread
                self._forks = []
                _to_the_end(self._folder, lambda: self.serve(None))

    def hold(self, tensors):
        """Verify tensors, and keep them across later orders. Gives their stamps."""
        # A signal's handler drops none, since the order that it interrupts may count on its own.
        while len(self._held) >= _MOST_HELD and not self._is_in_a_handler:
            self._verify(*self._held.pop(self.random.randrange(_MOST_HELD)))
        self._held.append((tensors, stamps := contents.verify(tensors)))
        return stamps

    def opened(self, name, make, outcome):
        """A queue, a stream or a cache, which stays open across orders."""
        if name not in self._opened:
            outcome.built = True  # as any publisher, its maker may fail in a crash
            self._is_opening = True
            try:
                self._opened[name] = make(self.client)
            finally:
                self._is_opening = False
            outcome.built = False
        return self._opened[name]

    def recheck(self):
        for tensors, stamps in self._held:
            self._verify(tensors, stamps)

    def let_go(self):
        self.recheck()
        self._held.clear()
        for each in (self.followers, self.models, self._opened):
            each.clear()

    @staticmethod
    def _verify(tensors, stamps):
        now = contents.verify(tensors)
        assert now == stamps, f"held tensors changed from {stamps} to {now}"
