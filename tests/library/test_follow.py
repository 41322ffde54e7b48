import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import shmtensor
from shmtensor.errors import InvalidRequestError, NotFoundError
from tests.harness import stop, wait_until


@pytest.fixture
def publish(daemon, run):
    """Publishes from another process, so that a follower has to be told."""
    program = run(daemon, "for line in sys.stdin: say(eval(line).version)")

    def publish(call):
        program.process.stdin.write(f"client.{call}")
        program.resume()
        return int(program.hear())

    return publish


def versions(client):
    return [entry.version for entry in client.list(all=True)]


# watch


def test_a_watcher_gets_new_versions_and_a_slow_one_skips(client):
    client.put("w", 1)
    watch, from_start = client.watch("w", wait=0), client.watch("w", min_version=1)
    assert next(from_start).version == 1
    with pytest.raises(NotFoundError, match="still at version 1"):
        next(watch)
    client.put("w", 2, metadata={"step": 2})
    assert next(watch).metadata == {"step": 2}
    for step in range(3, 50):
        client.put("w", step)
    assert (next(watch).version, next(from_start).version, versions(client)) == (49, 49, [49])


def test_a_watcher_is_pushed_to_and_asks_nothing_meanwhile(client, monkeypatch):
    channel, sent = client.connection.channel, []
    submit = channel.submit
    monkeypatch.setattr(channel, "submit", lambda r, *a: (sent.append(r["op"]), submit(r, *a)))
    with ThreadPoolExecutor(1) as pool:
        told = pool.submit(next, client.watch("w"))
        wait_until(lambda: sent)
        with pytest.raises(NotFoundError):
            client.get("w", wait=0.3)
        client.put("w", 1)
        assert told.result().version == 1
    assert sent.count("info") == 1


def test_watchers_and_followers_outlast_any_restart(daemon, client, publish):
    client.put("w", 1)
    watch, follower = client.watch("w"), client.follow("w")

    def lose_everything():
        daemon.stop()
        shutil.rmtree(daemon.address)
        daemon.start()

    with ThreadPoolExecutor(1) as pool:
        for step, restart in enumerate([daemon.crash, lose_everything], 2):
            told = pool.submit(next, watch)
            restart()
            assert follower.current().tensors == step - 1
            number = publish(f"put('w', {step})")
            assert told.result().version == number
            wait_until(lambda step=step: follower.current().tensors == step)
    assert number == 1


# follow


def test_a_request_keeps_its_version_and_the_memory_goes_with_it(client, publish):
    client.put("w", torch.zeros(3))
    follower = client.follow("w")
    first, second = follower.current(), follower.current()
    publish("put('w', np.ones(3))")
    wait_until(lambda: follower.current().entry.version == 2)
    first.release()
    assert (second.tensors.tolist(), versions(client)) == ([0, 0, 0], [1, 2])
    second.release()
    assert versions(client) == [2]
    publish("put('w', np.ones(3))")
    wait_until(lambda: versions(client) == [3])  # with no call of `current`


def test_current_needs_no_daemon(daemon, client):
    client.put("w", 1)
    follower = client.follow("w")
    stop(daemon.pid)
    assert [follower.current().tensors for _ in range(3)] == [1, 1, 1]


def test_a_process_finds_what_it_published_at_once(client):
    client.put("w", {"step": 0})
    with client.follow("w") as follower:
        for step in range(50):
            client.update("w", {"step": step})
            assert follower.current().tensors == {"step": step}


def test_follow_takes_options_and_refresh_waits_for_a_version(client, publish):
    with pytest.raises(NotFoundError):
        client.follow("w")
    with pytest.raises(TypeError, match="unknown option 'version'"):
        client.follow("w", version=1)
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(client.follow, "w", wait=None, keys=["a"], framework="numpy")
        publish("put('w', {'a': np.ones(1), 'b': 0})")
        follower = started.result()
        refreshed = pool.submit(follower.refresh, min_version=3, wait=None)
        publish("update('w', {})")
        publish("update('w', {})")
        refreshed.result()
    lease = follower.current()
    assert (lease.entry.version, list(lease.tensors)) == (3, ["a"])
    assert isinstance(lease.tensors["a"], np.ndarray)


def test_a_deleted_name_or_an_unfit_version_leaves_the_last(client, publish, caplog):
    client.put("w", {"a": 1})
    follower = client.follow("w", keys=["a"])
    publish("delete('w')")
    assert follower.current().tensors == {"a": 1}
    publish("put('w', {'b': np.ones(1)})")
    assert "no key 'a'" in str(wait_until(lambda: follower.error))
    assert "keeping the last version of 'w'" in caplog.text
    assert follower.current().tensors == {"a": 1}
    publish("put('w', {'a': 3})")
    wait_until(lambda: follower.current().tensors == {"a": 3} and follower.error is None)
    wait_until(lambda: versions(client) == [3])


def test_closing_or_dropping_a_follower_ends_its_lease_and_thread(daemon, run):
    code = """
        import psutil
        client.put("w", np.ones(1))
        threads = psutil.Process().num_threads()
        closed, dropped = (client.follow("w", framework="numpy") for _ in range(2))
        kept = closed.current()
        closed.close()
        del dropped
        try:
            closed.current()
        except shmtensor.InvalidRequestError as error:
            say(threads, client.stats().num_leases, kept.tensors[0], error)
        pause()
    """
    program = run(daemon, code)
    threads, rest = program.hear().split(maxsplit=1)
    assert rest == "1 1.0 the follower of 'w' is closed"
    wait_until(lambda: psutil.Process(program.pid).num_threads() <= int(threads))


def test_a_follower_goes_on_in_a_forked_child(daemon, client, run):
    client.put("w", 1)
    code = """
        follower = client.follow("w", framework="numpy")
        if os.fork() == 0:
            say(follower.current().tensors, len(client.info("w").holders))
            while follower.current().tensors != 2:
                time.sleep(0.005)
            os._exit(0)
        say(os.wait()[1])
    """
    program = run(daemon, code)
    assert program.hear() == "1 2"
    client.put("w", 2)
    assert program.finish() == "0"


# follow_module


class Stack(nn.Module):
    """Answers with each layer's value, and runs `halfway` between them."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.tied = (nn.Linear(1, 1, bias=False) for _ in range(3))
        self.tied.weight = self.first.weight
        self.register_buffer("shift", torch.zeros(1))
        self.listed = [self.last, self.shift]

    def forward(self, halfway=lambda: None):
        one = torch.ones(1)
        first = self.first(one).item()
        halfway()
        return {first, self.listed[0](one).item(), self.tied(one).item(), self.listed[1].item()}


def put_stack(value):
    return (
        f"put('m', dict.fromkeys(['first.weight', 'tied.weight'], np.full((1, 1), {value}, 'f'))"
        f" | {{'last.weight': np.full((1, 1), {value}, 'f'), 'shift': np.full(1, {value}, 'f')}})"
    )


def serve(follower, halfway=lambda: None):
    with follower.current() as (model, entry):
        assert model(halfway) == {entry.version}
        return entry.version


def closing_over_itself():
    model = Stack()
    model.forward = lambda halfway: Stack.forward(model, halfway)
    return model


def test_new_requests_get_the_new_version_while_an_old_one_runs(client, publish):
    publish(put_stack(1))
    module = Stack()
    follower, weight = client.follow_module("m", module), module.last.weight

    def halfway():
        for number in (2, 3):
            publish(put_stack(number))
            wait_until(lambda number=number: serve(follower) == number)
        wait_until(lambda: versions(client) == [1, 3])

    assert serve(follower, halfway) == 1
    assert versions(client) == [3]
    with follower.current() as (model, _):
        assert (model is module, model(), shmtensor.unshared(model)) == (True, {3}, [])
    assert module.last.weight is weight
    assert module.tied.weight is module.first.weight


def test_a_model_with_no_twin_moves_on_once_its_requests_end(client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", closing_over_itself())
    with ThreadPoolExecutor(1) as pool:
        with follower.current() as (model, _):
            publish(put_stack(2))
            follower.refresh()
            waiting = pool.submit(serve, follower)
            assert (serve(follower), model(tuple)) == (1, {1})  # its own thread cannot wait
        assert waiting.result() == 2
    assert versions(client) == [2]


def test_a_twin_has_hooks_of_its_own_and_goes_with_its_last_request(client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", module := Stack())
    with follower.current():
        publish(put_stack(2))
        follower.refresh()
        with follower.current() as (twin, _):
            twin.register_forward_hook(lambda *_: "hooked")  # as transformers does, on first need
        assert (twin is module, module()) == (False, {1})
    publish(put_stack(3))
    wait_until(lambda: versions(client) == [3])  # though `twin` is still in scope


def test_a_cached_parametrization_does_not_reach_a_twin(client):
    def make():
        return parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Identity())

    client.put_module("m", make())
    follower = client.follow_module("m", module := make())
    with follower.current():
        client.put_module("m", make())
        with follower.current() as (model, entry):
            assert (model, entry.version) == (module, 1)


def test_async_requests_wait_for_a_model_with_no_twin(daemon, client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", closing_over_itself())

    async def request():
        async with follower.current() as (model, entry):
            return model(tuple), entry.version

    async def main():
        async with follower.current():
            publish(put_stack(2))
            follower.refresh()
            waiting = asyncio.create_task(request())
            assert await request() == ({1}, 1)
            await asyncio.sleep(0)
        assert await waiting == ({2}, 2)

    asyncio.run(main())


def test_a_model_that_is_never_idle_says_so(daemon, client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", closing_over_itself())
    follower._patience = 0.01
    with ThreadPoolExecutor(1) as pool, follower.current():
        publish(put_stack(2))
        follower.refresh()
        assert pool.submit(serve, follower).result() == 1
        assert "has not been idle" in str(follower.error)
    assert (serve(follower), follower.error) == (2, None)


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda m: torch.compile(m, backend="eager")])
def test_scripted_and_compiled_models_follow(client, wrap):
    client.put("m", {"weight": torch.ones(1, 1)})
    follower = client.follow_module("m", wrap(nn.Linear(1, 1, bias=False)))
    with follower.current() as (model, _):
        client.update("m", {"weight": torch.full((1, 1), 2.0)})
        follower.refresh()
        assert model(torch.ones(1)).item() == 1
    with follower.current() as (model, entry):
        assert model(torch.ones(1)).item() == entry.version == 2


@pytest.mark.parametrize("make", [Stack, closing_over_itself])
def test_no_forward_pass_of_a_threaded_server_sees_two_versions(client, publish, make):
    publish(put_stack(1))
    follower, done = client.follow_module("m", make()), threading.Event()

    def serve_until_done():
        seen = []
        while not done.is_set():
            seen.append(serve(follower, lambda: time.sleep(0.001)))
        return seen

    with ThreadPoolExecutor(4) as pool:
        servers = [pool.submit(serve_until_done) for _ in range(4)]
        try:
            for number in range(2, 40):
                publish(put_stack(number))
                wait_until(lambda number=number: serve(follower) == number)
        finally:
            done.set()
    assert all(server.result() == sorted(server.result()) for server in servers)
    wait_until(lambda: versions(client) == [39])


@pytest.mark.parametrize("make", [Stack, closing_over_itself])
def test_a_version_that_does_not_fit_the_module_is_passed_over(client, publish, make):
    publish(put_stack(1))
    follower = client.follow_module("m", make())

    def refuse(shift="np.ones(2, 'f')"):
        publish(f"update('m', {{'shift': {shift}}})")
        with pytest.raises(InvalidRequestError, match=r"cannot bind 'm'.*shift"):
            follower.refresh()

    refuse("np.ones(1, 'd')")
    assert (serve(follower, refuse), serve(follower)) == (1, 1)
    wait_until(lambda: versions(client) == [1, 3] and follower.error)


# await


def test_the_event_loop_runs_while_calls_wait(daemon, client):
    async def main():
        watch = client.watch("w")
        calls = asyncio.gather(
            client.aget("w", wait=None), client.alease("w", wait=60, keys=["a"]), anext(watch)
        )
        with pytest.raises(NotFoundError):
            await client.aget("w", wait=0.05)
        await asyncio.to_thread(daemon.stop)
        many = asyncio.gather(*(client.aget("w") for _ in range(50)))
        with pytest.raises(TimeoutError):  # which only a running loop can raise
            await asyncio.wait_for(asyncio.shield(many), 0.2)
        await asyncio.to_thread(tuple)  # they have left the executor free
        assert not many.done()
        many.cancel()
        await asyncio.to_thread(daemon.start)
        await asyncio.to_thread(client.put, "w", {"a": torch.ones(1), "b": 2})
        tree, lease, entry = await calls
        assert (tree["b"], list(lease.tensors), entry.version) == (2, ["a"], 1)
        client.put("w", 2)
        assert (await anext(aiter(watch))).version == 2

    asyncio.run(main())


def test_waiting_takes_no_thread_and_cancelling_leaves_no_lease(client):
    async def main():
        waiting = [asyncio.create_task(client.aget("w", wait=None)) for _ in range(200)]
        await asyncio.to_thread(client.put, "w", torch.ones(1))
        assert sum(await asyncio.gather(*waiting)) == 200
        for turns in range(0, 600, 3):
            task = asyncio.create_task(client.aget("w"))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                cancelled.append(task)

    cancelled = []
    asyncio.run(main())
    assert cancelled
    wait_until(lambda: client.stats().num_leases == 0)
