import asyncio
import contextlib
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import shmtensor
from shmtensor._models import strays
from shmtensor.errors import InvalidRequestError
from tests.harness import torchscript, wait_until


def versions(client):
    return [entry.version for entry in client.list(all=True)]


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
    follower = client.follow_module("m", Stack())
    module = weakref.ref(follower._model)

    def halfway():
        for number in (2, 3):
            publish(put_stack(number))
            wait_until(lambda number=number: serve(follower) == number)
        wait_until(lambda: versions(client) == [1, 3])

    assert serve(follower, halfway) == 1
    assert versions(client) == [3]
    with follower.current() as (model, _):
        assert (model is module(), model(), shmtensor.unshared(model)) == (True, {3}, [])
    assert model.tied.weight is model.first.weight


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
    follower = client.follow_module("m", Stack())
    with follower.current() as (module, _):
        publish(put_stack(2))
        follower.refresh()
        with follower.current() as (twin, _):
            twin.register_forward_hook(lambda *_: "hooked")  # as transformers does, on first need
        assert (twin is module, module()) == (False, {1})
    publish(put_stack(3))
    wait_until(lambda: versions(client) == [3])  # though `twin` is still in scope


def test_each_with_needs_a_call_of_current(client, publish):
    publish(put_stack(1))
    request = client.follow_module("m", Stack()).current()
    with request, pytest.raises(InvalidRequestError, match=r"current\(\) again"), request:
        pass


def test_a_cached_parametrization_does_not_reach_a_twin(client):
    def make():
        return parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Identity())

    client.put_module("m", make())
    follower = client.follow_module("m", make())
    with follower.current() as (module, _):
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


HOLDERS = {
    "the model": lambda model: lambda: model(),
    "a bound method": lambda model: model.forward,
    "a submodule": lambda model: lambda last=model.last: {last(torch.ones(1)).item()},
    "a parameter": lambda model: lambda weight=model.last.weight: {weight.item()},
    "a list of its own": lambda model: lambda listed=model.listed: {listed[1].item()},
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("from_a_request", [False, True])
def test_a_request_has_its_version_through_any_holder_and_on_any_thread(
    client, publish, holder, from_a_request
):
    publish(put_stack(1))
    model = Stack()
    follower = client.follow_module("m", model)
    if from_a_request:
        with follower.current() as (model, _):
            pass
    compute = HOLDERS[holder](model)
    del model

    def request():
        with follower.current() as (_, entry):
            return entry.version, compute(), helper.submit(compute).result()

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as helper:
        with follower.current():
            publish(put_stack(2))
            follower.refresh()
            later = pool.submit(request)
            wait_until(lambda: later.done() or follower._waiting)
            assert request() == (1, {1}, {1})
        assert later.result() == (2, {2}, {2})


def test_a_model_that_a_running_request_has_stored_gives_no_other_version(client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", Stack())

    def request():
        with follower.current() as (_, entry):
            return entry.version, stored()

    with ThreadPoolExecutor(1) as pool:
        with follower.current() as (stored, _):
            for number in (2, 3):
                publish(put_stack(number))
                follower.refresh()
                with pytest.raises(InvalidRequestError, match="another request has stored"):
                    pool.submit(request).result()
                assert (pool.submit(serve, follower).result(), stored()) == (number, {1})
        assert pool.submit(request).result() == (3, {3})
    assert not stored._forward_pre_hooks


def test_a_request_that_another_one_awaits_does_not_wait_for_the_timeout(client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", model := Stack())
    follower._patience = 1e6

    async def request():
        async with follower.current() as (_, entry):
            return entry.version, await asyncio.to_thread(model)

    async def main():
        async with follower.current():
            publish(put_stack(2))
            follower.refresh()
            inner = await asyncio.gather(request(), asyncio.to_thread(serve, follower))
            assert inner == [(1, {1}), 1]
            assert serve(follower) == 1  # to wait would block the loop
        assert await request() == (2, {2})

    asyncio.run(main())


def test_an_exit_stack_holds_a_request_open(client, publish):
    publish(put_stack(1))
    follower = client.follow_module("m", Stack())
    with contextlib.ExitStack() as stack:
        model, _ = stack.enter_context(follower.current())
        publish(put_stack(2))
        follower.refresh()
        assert model() == {1}
    assert model() == {2}


@pytest.mark.slow
@pytest.mark.parametrize("is_held", [True, False])
def test_generate_under_load_gives_what_a_plain_model_of_its_version_does(client, is_held):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, initializer_range=0.5)
    options = {"max_new_tokens": 5, "do_sample": False}
    prompt = tokenizer("Hello", return_tensors="pt")

    def make():
        return transformers.GPT2LMHeadModel(config).eval()

    def streamed(model):
        streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
        with ThreadPoolExecutor(1) as helper:
            helper.submit(model.generate, **prompt, **options, streamer=streamer)
            return "".join(streamer)

    plain = [make() for _ in range(5)]
    expected = dict(enumerate(map(streamed, plain), 1))
    assert len(set(expected.values())) == 5
    client.put_module("m", plain[0])
    if is_held:
        pipe = transformers.pipeline("text-generation", make(), tokenizer=tokenizer)
        follower = client.follow_module("m", pipe.model)
        ways = [
            lambda _: pipe("Hello", clean_up_tokenization_spaces=False, **options)[0][
                "generated_text"
            ],
            lambda _: streamed(pipe.model),
            streamed,
        ]
    else:
        follower = client.follow_module("m", make())
        ways = [streamed] * 3
        assert not follower._has_holders()
    done = threading.Event()
    seen = [[] for _ in ways]

    def serve_until_done(way, answers):
        while not done.is_set():
            answers.append(ask(way))

    def ask(way):
        with follower.current() as (model, entry):
            return entry.version, way(model)

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve_until_done, *each) for each in zip(ways, seen, strict=True)]
        try:
            for number, model in enumerate(plain, 1):
                if number > 1:
                    client.put_module("m", model)
                wait_until(lambda number=number: all(number in dict(each) for each in seen))
        finally:
            done.set()
            for server in servers:
                server.result()
    assert all(set(answers) == set(expected.items()) for answers in seen)


def test_a_model_that_is_never_idle_says_so(client, publish, caplog):
    publish(put_stack(1))
    follower = client.follow_module("m", closing_over_itself())
    follower._patience = 0.01
    with ThreadPoolExecutor(1) as pool, follower.current():
        publish(put_stack(2))
        follower.refresh()
        assert pool.submit(serve, follower).result() == 1
        assert "has not been idle" in caplog.text
    assert (serve(follower), follower.error) == (2, None)


@pytest.mark.parametrize(
    "wrap", [lambda m: torchscript().script(m), lambda m: torch.compile(m, backend="eager")]
)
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
        publish(f"put('m', client.get('m', framework='numpy') | {{'shift': {shift}}})")
        with pytest.raises(InvalidRequestError, match=r"cannot bind 'm'.*shift"):
            follower.refresh()

    refuse("np.ones(1, 'd')")
    assert (serve(follower, refuse), serve(follower)) == (1, 1)
    wait_until(lambda: versions(client) == [1, 3] and follower.error)


def test_a_call_outside_any_request_runs_on_one_version(client, publish, monkeypatch):
    monkeypatch.setattr(strays, "_PATIENCE", 0.01)
    publish(put_stack(1))
    model = Stack()
    follower = client.follow_module("m", model)

    def halfway():
        publish(put_stack(2))
        follower.refresh()

    assert model(halfway) == {1}
    wait_until(lambda: model() == {2} and not model._forward_pre_hooks)


class Generating(Stack):
    def generate(self, halfway):
        return self(halfway) | self(halfway)


@pytest.mark.parametrize("method", ["__call__", "generate"])
def test_calls_outside_any_request_do_not_keep_a_model_on_its_version(client, publish, method):
    publish(put_stack(1))
    model = Generating()
    follower = client.follow_module("m", model)
    done = threading.Event()
    seen = set()

    def call_until_done():
        while not done.is_set():
            seen.add(frozenset(getattr(model, method)(lambda: time.sleep(0.001))))

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call_until_done) for _ in range(3)]
        try:
            for number in range(2, 8):
                publish(put_stack(number))
                wait_until(lambda number=number: frozenset([number]) in seen)
        finally:
            done.set()
    assert [caller.result() for caller in callers] == [None] * 3
    assert (set(map(len, seen)), follower.error) == ({1}, None)


def test_a_call_outside_any_request_that_holds_up_a_version_is_reported(
    client, publish, monkeypatch
):
    monkeypatch.setattr(strays, "_PATIENCE", 0.01)
    publish(put_stack(1))
    model = Stack()
    follower = client.follow_module("m", model)
    follower._patience = 0.05

    def halfway():
        publish(put_stack(2))
        wait_until(lambda: "inside 'with follower.current()'" in str(follower.error))

    assert model(halfway) == {1}
    wait_until(lambda: model() == {2} and follower.error is None)


@pytest.mark.slow
def test_a_forked_worker_that_makes_no_request_follows_too(daemon, run):
    code = """
        import torch

        client.put("m", {"weight": torch.ones(1, 1)})
        model = torch.nn.Linear(1, 1, bias=False)
        follower = client.follow_module("m", model)
        read, write = os.pipe()
        if os.fork() == 0:
            os.read(read, 1)
            say(model(torch.ones(1)).item(), len(model._forward_pre_hooks))
            os._exit(0)
        client.put("m", {"weight": torch.full((1, 1), 2.0)})
        os.write(write, b".")
        os.wait()
    """
    assert run(daemon, code).finish() == "2.0 0"
