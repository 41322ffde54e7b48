import asyncio
import contextlib
import dis
import fractions
import itertools
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, Full
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError, NotFoundError, Queue, Stream
from shmtensor._items.arena_layout import FREE
from shmtensor._items.stream import stream_pool
from shmtensor._units import KIB, MIB
from shmtensor_ctl import top
from shmtensor_ctl.usage import Usage
from tests.harness import PATIENCE, child, mapped_file, slow_except, stop, wait_until
from tests.interrupts import TimeLimit, interrupted

LARGE = 64 * KIB  # elements of an item that is mapped; a small one is copied
SIZES = [4, LARGE]


def item(number, size=LARGE):
    return np.full(size, number, np.int32)


def number_of(array):
    assert (array == array[0]).all()
    return int(array[0])


def drain(subscriber):
    numbers = []
    while True:
        try:
            numbers.append(number_of(subscriber.get_nowait()))
        except Empty:
            return numbers


def lags(client, name="s"):
    return [each.lag for each in client.info(name).subscribers]


def test_each_subscriber_gets_what_is_put_from_then_on(client):
    stream = Stream(client=client)
    stream.put("unheard")
    early = stream.subscribe()
    stream.put(None)
    late = stream.subscribe()
    stream.put({"x": torch.arange(LARGE), "n": 2})
    assert early.get() is None
    for subscriber in (early, late):
        got = subscriber.get()
        assert got["n"] == 2
        assert torch.equal(got["x"], torch.arange(LARGE))
        assert "shmtensor" in mapped_file(got["x"])
        assert subscriber.skipped == 0
        with pytest.raises(Empty):
            subscriber.get(timeout=0.01)


@pytest.mark.parametrize("limit", [{"maxsize": 3}, {"max_bytes": 3 * 4 * LARGE}])
def test_the_slowest_subscriber_pushes_back_until_it_leaves(client, limit):
    stream = Stream("s", client=client, **limit)
    Stream("s", client=client)  # which states no limits, and so changes none
    quick = stream.subscribe()
    slow = stream.subscribe()
    for number in range(3):
        stream.put_nowait(item(number))
    assert drain(quick) == [0, 1, 2]
    with pytest.raises(Full):
        stream.put(item(-1), timeout=0.01)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(stream.put, item(3), timeout=PATIENCE)
        assert number_of(slow.get()) == 0
        waiting.result()
    slow.close()
    stream.put_nowait(item(4))
    assert drain(quick) == [3, 4]


def test_a_stream_is_eight_deep_unless_told_otherwise(client):
    for stream, depth in ((Stream(client=client), 8), (Stream(2, client=client), 2)):
        with stream.subscribe():
            for number in range(depth):
                stream.put_nowait(number)
            with pytest.raises(Full):
                stream.put_nowait(depth)


@pytest.mark.parametrize("size", SIZES)
def test_a_latest_subscriber_skips_and_what_it_holds_stays(client, size):
    stream = Stream("s", maxsize=2, client=client)
    latest = stream.subscribe(latest=True)
    stream.put(item(0, size))
    held = latest.get()
    for number in range(1, 301):
        stream.put_nowait(item(number, size))
    assert drain(latest) == [300]
    assert latest.skipped == 299
    assert number_of(held) == 0
    assert client.info("s").nbytes < 2 * MIB
    log = stream._opened.shared.notes.fd
    assert os.fstat(log).st_blocks * 512 < os.fstat(log).st_size


@pytest.mark.parametrize("size", SIZES)
def test_a_write_reaches_no_other_subscriber_and_no_later_item(client, size):
    stream = Stream(client=client)
    vandal = stream.subscribe()
    other = stream.subscribe()
    for number in range(40):
        stream.put(item(number, size))
        got = vandal.get()
        assert number_of(got) == number
        got[:] = -1
        assert number_of(other.get()) == number


def test_an_item_stays_in_a_forked_child_that_holds_up_nobody(daemon, client, run):
    stream = Stream("s", maxsize=2, client=client)
    program = run(
        daemon,
        """
        subscriber = shmtensor.Stream("s").subscribe()
        say("ready")
        held = subscriber.get()
        if os.fork():
            held[:] = -1
            os._exit(0)
        try:
            subscriber.get()
        except shmtensor.InvalidRequestError as error:
            say(error)
        pause()
        say(set(held.tolist()))
        """,
    )
    program.hear()
    stream.put(item(7))
    assert "call subscribe() in this one" in program.hear()
    for number in range(30):
        stream.put(item(number), timeout=PATIENCE)
    program.resume()
    assert program.hear() == "{7}"


@pytest.mark.parametrize("latest", [False, True])
def test_a_stopped_subscriber_holds_up_only_what_it_pushes_back_on(daemon, client, run, latest):
    stream = Stream("s", maxsize=2, client=client)
    program = run(daemon, f"s = shmtensor.Stream('s').subscribe(latest={latest}); say(); s.get()")
    program.process.stdout.readline()
    stop(program.pid)
    other = stream.subscribe()
    stream.put_nowait(item(0))
    stream.put_nowait(item(1))
    assert drain(other) == [0, 1]
    if not latest:
        with pytest.raises(Full):
            stream.put_nowait(item(2))
        program.kill()
    for number in range(2, 20):
        stream.put_nowait(item(number))
        assert drain(other) == [number]


def test_four_subscribers_take_the_memory_of_one_queue(client):
    queue = Queue("q", maxsize=4, client=client)
    stream = Stream("s", maxsize=4, client=client)
    subscribers = [stream.subscribe() for _ in range(4)]
    for producer, readers in ((queue, [queue]), (stream, subscribers)):
        for _ in range(3):
            for number in range(4):
                producer.put(item(number, 6 * MIB // 4))
            for reader in readers:
                assert drain(reader) == [0, 1, 2, 3]
    assert 24 * MIB < client.info("s").nbytes < client.info("q").nbytes + MIB


def test_the_slots_of_a_burst_become_idle_while_items_flow(client):
    stream = Stream(maxsize=0, client=client)
    subscriber = stream.subscribe()
    for number in range(60):
        stream.put(item(number))
    assert drain(subscriber) == list(range(60))
    last = stream._opened.outbox().pool.arenas[-1]
    for number in range(200):
        stream.put(item(number))
        subscriber.get()
        assert number < 100 or last.is_empty()


def test_a_put_does_not_look_at_every_item_that_is_held(client, monkeypatch):
    stream = Stream(client=client)
    subscriber = stream.subscribe()
    is_held = mock.Mock(wraps=stream_pool._is_held)
    monkeypatch.setattr(stream_pool, "_is_held", is_held)
    monkeypatch.setattr(stream_pool, "_LARGE", LARGE)
    held = []
    for number in range(300):
        stream.put(item(number))
        held.append(subscriber.get())
    assert is_held.call_count < 300 * 300 // 4  # half of what a look at each would come to
    is_held.reset_mock()  # its record of calls keeps the arenas
    assert [number_of(each) for each in held] == list(range(300))


PRODUCER = """
    stream = shmtensor.Stream("s")
    for n in range({count}):
        stream.put(np.full(1 + n * 7919 % 20000, 1000 * {who} + n))
"""


@pytest.mark.parametrize("count", slow_except([60], [60, 1000]))
def test_subscribers_see_several_producers_in_one_order(daemon, client, run, count):
    stream = Stream("s", client=client)
    subscribers = [stream.subscribe() for _ in range(2)]
    latest = stream.subscribe(latest=True)
    producers = [run(daemon, PRODUCER.format(count=count, who=who)) for who in range(3)]
    orders = [[], []]
    newest = []
    for _ in range(3 * count):
        for subscriber, order in zip(subscribers, orders, strict=True):
            order.append(number_of(subscriber.get(timeout=PATIENCE)))
        newest += drain(latest)
        assert client.info("s").depth <= 8 + len(producers)
    assert orders[0] == orders[1]
    for who, producer in enumerate(producers):
        producer.finish()
        assert [n % 1000 for n in orders[0] if n // 1000 == who] == list(range(count))
    assert newest[-1] == orders[0][-1]
    assert len(newest) + latest.skipped == 3 * count


@pytest.mark.parametrize("latest", [False, True])
def test_items_outlive_their_producer_and_then_nothing_is_left(daemon, client, run, latest):
    stream = Stream("s", client=client)
    subscriber = stream.subscribe(latest=latest)
    run(daemon, PRODUCER.format(count=5, who=0)).finish()
    Stream(client=client).close()
    wait_until(lambda: len(client.list(all=True)) == 1)  # so the daemon has swept
    assert drain(subscriber) == ([4] if latest else [0, 1, 2, 3, 4])
    subscriber.close()
    stream.close()
    client.delete("s")
    daemon.wait_until_empty()


def test_it_outlives_a_crash_of_the_daemon(daemon, client, run):
    stream = Stream("s", client=client)
    Stream("another", client=client)
    subscriber = stream.subscribe()
    run(daemon, PRODUCER.format(count=2, who=0)).finish()
    stream.put(item(2))
    daemon.crash()
    assert (lags(client), lags(client, "another")) == ([3], [])
    run(daemon, PRODUCER.format(count=1, who=1)).finish()
    stream.put(item(3, MIB))
    assert drain(subscriber) == [0, 1, 2, 1000, 3]


@pytest.mark.parametrize("end", ["deleted", "stopped"])
def test_its_end_raises_in_put_and_in_a_waiting_get(daemon, client, end):
    stream = Stream("s", client=client)
    subscriber = stream.subscribe()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(subscriber.get, timeout=PATIENCE)
        if end == "deleted":
            client.delete("s")
        else:
            daemon.stop()
        for call in (waiting.result, lambda: stream.put(1), stream.subscribe):
            with pytest.raises(NotFoundError, match=f"the stream .*{end}"):
                call()


def test_list_and_top_show_each_subscribers_lag(daemon, client, capsys):
    stream = Stream("s", client=client)
    subscribers = [stream.subscribe(), stream.subscribe(latest=True)]
    for number in range(3):
        stream.put(number)
    subscribers[0].get()
    (entry,) = client.list()
    assert (entry.kind, entry.depth, lags(client)) == ("stream", 2, [2, 3])
    shown = f"stream, lag 2 (pid {os.getpid()}), 3 (pid {os.getpid()}, latest)"
    assert shown in daemon.ctl("list").stdout
    assert '"lag": 3' in daemon.ctl("list", "--json").stdout
    top.Console(width=200).print(top.frame(Usage.of(client), client.address))
    assert shown in capsys.readouterr().out
    subscribers.clear()
    assert lags(client) == []


def test_reserve_fills_an_item_in_place(client):
    stream = Stream(client=client)
    subscriber = stream.subscribe()
    with stream.reserve(LARGE, torch.int32) as tensor:
        assert "shmtensor" in mapped_file(tensor)
        tensor.fill_(5)
    with pytest.raises(ZeroDivisionError), stream.reserve(LARGE, np.int32) as array:
        array[:] = 1 // 0
    assert drain(subscriber) == [5]


def test_tasks_wait_for_items_and_for_room(client):
    stream = Stream(maxsize=1, client=client)

    async def first_five(subscriber):
        numbers = []
        async for number in subscriber:
            numbers.append(number)
            if number == 4:
                subscriber.close()
        return numbers

    async def main():
        subscribers = [stream.subscribe() for _ in range(2)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscribers[0].aget(), 0.01)
        readers = asyncio.gather(*map(first_five, subscribers))
        for number in range(5):
            await stream.aput(number, timeout=PATIENCE)
        return await readers

    assert asyncio.run(main()) == [[0, 1, 2, 3, 4]] * 2


def test_threads_share_a_subscriber_and_closing_it_ends_their_loops(client):
    stream = Stream("s", client=client)
    with ThreadPoolExecutor() as threads, stream.subscribe() as subscriber:
        loops = [threads.submit(list, subscriber) for _ in range(3)]
        for number in range(200):
            stream.put(number, timeout=PATIENCE)
        wait_until(lambda: lags(client) == [0])
    assert sorted(itertools.chain(*(loop.result() for loop in loops))) == list(range(200))
    with pytest.raises(ValueError, match="closed"):
        subscriber.get()


def put_one(stream):
    stream.put(item(1))


@pytest.mark.parametrize("method", slow_except(["fork"], ["fork", "spawn"]))
def test_a_stream_with_no_name_travels_to_a_child(client, method):
    stream = pickle.loads(pickle.dumps(Stream(client=client)))
    subscriber = stream.subscribe()
    stream.put(item(0))
    with child(method, put_one, stream):
        pass
    assert drain(subscriber) == [0, 1]
    with pytest.raises(InvalidRequestError, match="send the stream"):
        pickle.dumps(subscriber)


def test_a_subscriber_needs_the_producers_codec(client):
    coded = Stream("s", codec=pickle, client=client)
    right = coded.subscribe()
    wrong = Stream("s", client=client).subscribe()
    coded.put(fractions.Fraction(1, 3))
    assert right.get() == fractions.Fraction(1, 3)
    with pytest.raises(InvalidRequestError, match="codec="):
        wrong.get()
    assert lags(client) == [0, 1]


def test_an_item_that_the_codec_fails_on_leaves_with_its_error(client):
    stream = Stream(codec=SimpleNamespace(dumps=str, loads=int), client=client)
    subscriber = stream.subscribe()
    stream.put({"third": fractions.Fraction(1, 3)})
    stream.put(fractions.Fraction(2))
    with pytest.raises(ValueError, match="1/3") as raised:
        subscriber.get()
    assert raised.value.item == {"third": "1/3"}
    assert subscriber.get_nowait() == 2


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"name": 8, "maxsize": 4}, "maxsize=8"),
        ({"maxsize": 1 << 20}, "at most"),
        ({"name": "q"}, "is a queue, not a stream"),
    ],
)
def test_bad_arguments_are_refused(client, arguments, cure):
    Queue("q", client=client)
    with pytest.raises(InvalidRequestError, match=cure):
        Stream(client=client, **arguments)


def test_max_bytes_is_exact_and_a_put_does_not_read_the_whole_backlog(client, monkeypatch):
    stream = Stream(maxsize=0, max_bytes=300 * 1024, client=client)
    subscriber = stream.subscribe()
    log = stream._opened.shared.log
    sizes = log.sizes
    counts = []

    def counted(start, stop):
        counts.append(stop - start)
        return sizes(start, stop)

    monkeypatch.setattr(log, "sizes", counted)
    item = np.ones(1024, np.uint8)
    for taken in [0, 1, 7, 200, 300, 150]:
        for _ in range(taken):
            subscriber.get_nowait()
        if taken > 100:
            stream._opened.shared.trim_log()
        for _ in range(taken or 300):
            stream.put_nowait(item)
        with pytest.raises(Full):
            stream.put_nowait(item)
    assert sum(counts) < 10_000


# A signal's handler, at each step in turn


def give_up():
    raise TimeLimit


STEPS = pytest.mark.parametrize("opcodes", slow_except([False], [False, True]))


@STEPS
@pytest.mark.parametrize("latest", [False, True])
@pytest.mark.parametrize("handler", ["calls", "raises"])
def test_an_interrupted_get_loses_and_repeats_nothing(client, handler, latest, opcodes):
    stream = Stream(maxsize=0, client=client)
    subscriber = stream.subscribe(latest=latest)
    numbers = itertools.count()
    got = []

    def get():
        try:
            taken = subscriber.get_nowait()
        except (Empty, TimeLimit):
            return
        got.append(number_of(taken))

    def calls():  # enough of them to use each slot again
        for _ in range(4):
            stream.put(item(next(numbers)))
            get()
        stream.put(item(next(numbers)))

    def raises():
        frame = sys._getframe(2)
        opcode = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        # Python runs no handler on the way out of a call, where nothing could catch its error.
        if opcode != "RETURN_VALUE" or frame.f_code.co_name not in ("get", "get_nowait"):
            give_up()

    for step in itertools.count():
        stream.put(item(next(numbers)))
        interrupt = calls if handler == "calls" else raises
        has_fired = interrupted(get, step, interrupt, opcodes=opcodes)
        got += drain(subscriber)
        if not has_fired:
            break
    count = next(numbers)
    assert step > 50
    assert len(set(got)) == len(got) == count - subscriber.skipped
    assert subscriber.skipped == 0 or (latest and handler == "calls")


@STEPS
@pytest.mark.parametrize("handler", ["calls", "raises"])
def test_an_interrupted_put_sends_its_item_whole_or_not_at_all(client, handler, opcodes):
    stream = Stream("s", client=client)
    subscriber = stream.subscribe()
    interrupt = (lambda: stream.put(item(2))) if handler == "calls" else give_up
    outcomes = set()

    def put():
        with contextlib.suppress(TimeLimit):
            stream.put(item(1))

    def put_with_no_free_slot(step):
        while FREE in arena.marks():
            stream.put(item(0))
            subscriber.get()
        stream._opened.outbox()._trusted_until = 0  # or the number of steps would depend on time
        return interrupted(put, step, interrupt, opcodes=opcodes)

    stream.put(item(0))
    subscriber.get()
    (arena,) = stream._opened.outbox().pool.arenas
    for step in itertools.count():
        # If the janitor frees a slot just before, a put is too short to have this step.
        for _ in range(5):
            has_fired = put_with_no_free_slot(step)
            sent = tuple(drain(subscriber))
            if has_fired:
                outcomes.add(sent)
                break
        else:
            break
    assert outcomes == ({(1, 2), (2, 1)} if handler == "calls" else {(), (1,)})
    assert client.info("s").nbytes < 2 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("call", ["stream.put(np.full(20000, step))", "got.append(sub.get())"])
def test_a_fork_within_a_call_harms_nothing(daemon, run, call):
    program = run(
        daemon,
        f"""
        import itertools
        from tests.interrupts import interrupted
        stream = shmtensor.Stream()
        sub = stream.subscribe()
        parent = os.getpid()

        def fork():
            pid = os.fork()
            if pid:
                assert os.waitpid(pid, 0)[1] == 0

        for step in itertools.count():
            got = []
            stream.put(np.full(20000, step))
            try:
                has_fired = interrupted(lambda: {call}, step, fork)
            except shmtensor.InvalidRequestError as error:
                assert os.getpid() != parent and "subscribe()" in str(error)
            if os.getpid() != parent:
                os._exit(0)
            got += [sub.get() for _ in range(client.list(all=True)[0].depth)]
            assert all((each == step).all() for each in got)
            assert len(got) in ({(2, 3) if "put" in call else (1,)})
            if not has_fired:
                break
        say(step)
        """,
    )
    assert int(program.finish()) > 50
