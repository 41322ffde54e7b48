"""A signal's handler may run at any line of a request. A trace function tries each line in turn."""

import asyncio
import contextlib
import gc
import itertools
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import shmtensor
from shmtensor._models import following_modules
from tests.harness import wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore:.*fork.*:DeprecationWarning"
)

LIBRARY = str(Path(shmtensor.__file__).parent)


class TimeLimit(Exception):
    pass


class Server:
    """Its model's weight is the number of its version."""

    def __init__(self, client, is_held):
        self.client = client
        self.version = 0
        self.publish()
        self.follower = client.follow_module("m", nn.Linear(1, 1, bias=False))
        self.held = self.follower._model if is_held else None

    def publish(self):
        self.version += 1
        self.client.put("m", {"weight": torch.full((1, 1), float(self.version))})

    def check(self, model, entry):
        for each in (model, self.held or model):
            assert each.weight.item() == entry.version
        return entry.version

    def update(self):
        """Leave the end of the request a version to move to, and lines that are not its own."""
        tracing = sys.gettrace()
        sys.settrace(None)
        if os.getpid() == self.pid:
            self.publish()
            self.follower.refresh()
        sys.settrace(tracing)

    def ask(self):
        with self.follower.current() as (model, entry):
            return self.check(model, entry)

    def request(self):
        with self.follower.current() as (model, entry):
            self.update()
            self.check(model, entry)

    async def arequest(self):
        async with self.follower.current() as (model, entry):
            self.update()
            self.check(model, entry)

    def interrupted(self, kind, line, handler):
        """Run a request, with `handler` called before that line. Returns whether it has one."""
        self.pid = os.getpid()
        self.publish()  # so that the request has to catch up first
        lines = itertools.count()

        def trace(frame, event, _):
            code = frame.f_code
            if not (code.co_filename.startswith(LIBRARY) or code.co_name.endswith("request")):
                return None
            if event == "line" and next(lines) == line:
                handler()
            return trace

        async def main():
            sys.settrace(trace)
            await self.arequest()

        outer = sys.gettrace()
        try:
            if kind == "async with":
                asyncio.run(main())
            else:
                sys.settrace(trace)
                self.request()
        finally:
            sys.settrace(outer)
        return next(lines) > line

    def assert_moves_on(self):
        """With no further request to help it, and with no old version left."""
        wait_until(lambda: [each.version for each in self.client.list(all=True)] == [self.version])
        assert (self.ask(), self.follower.error) == (self.version, None)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(following_modules, "_PAUSE", 0.005)
    monkeypatch.setattr(following_modules, "_PATIENCE_INSIDE", 0.005)
    yield
    gc.collect()  # so that a coroutine that was interrupted before it began warns in its own test


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = [("with", True), slow("with", False), slow("async with", True), slow("async with", False)]


@pytest.mark.parametrize(("kind", "is_held"), CASES)
def test_an_exception_at_any_line_pins_nothing(client, kind, is_held):
    server = Server(client, is_held)
    raised = []  # their tracebacks keep every frame, as a program's log may

    def expire():
        raised.append(TimeLimit())
        raise raised[-1]

    for line in itertools.count():
        try:
            assert not server.interrupted(kind, line, expire), "the exception was swallowed"
            break
        except TimeLimit:
            server.assert_moves_on()
    assert len(raised) > 50


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_held"), CASES)
def test_a_request_may_begin_at_any_line_of_another(client, kind, is_held):
    server = Server(client, is_held)
    server.follower._patience = 1e6  # so that a wait for the interrupted one would never end
    for line in itertools.count():
        if not server.interrupted(kind, line, server.ask):
            break
        server.assert_moves_on()
    assert line > 50


@pytest.mark.slow
@pytest.mark.parametrize("is_held", [True, False])
def test_a_fork_at_any_line_leaves_two_followers_that_work(client, is_held):
    server = Server(client, is_held)
    children = []

    def fork():
        children.append(os.fork())
        if children[-1]:  # the child goes first, so that the two do not both publish
            assert os.waitpid(children[-1], 0)[1] == 0
            server.version = client.info("m").version

    for line in itertools.count():
        status = 1
        try:
            if not server.interrupted("with", line, fork):
                break
            if not children[-1]:
                server.publish()
                status = int(server.ask() != server.version)
        finally:
            if children and not children[-1]:
                os._exit(status)
        server.assert_moves_on()
    assert line > 50


def test_a_fork_waits_for_a_binding_to_end(client):
    binding = threading.Event()
    forking = threading.Event()

    def derive(module, _):
        if module.weight.item() == 2:
            binding.set()
            forking.wait()
        module.derived = module.weight.item()

    model = nn.Linear(1, 1, bias=False)
    model.register_load_state_dict_post_hook(derive)
    client.put("m", {"weight": torch.ones(1, 1)})
    with contextlib.closing(client.follow_module("m", model)):
        client.put("m", {"weight": torch.full((1, 1), 2.0)})
        binding.wait()
        forking.set()
        child = os.fork()
        if not child:
            os._exit(int(model.derived != 2))
        assert os.waitpid(child, 0)[1] == 0
