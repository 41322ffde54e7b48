import asyncio
import collections
import copy
import fractions
import multiprocessing
import os
import pickle
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, Full

import numpy as np
import psutil
import pytest
import torch

from shmtensor import InvalidRequestError, OutOfSpaceError, Queue
from shmtensor._items.queue import queue_layout
from shmtensor._os import locks
from shmtensor._units import KIB, MIB
from tests.harness import PATIENCE, START_METHODS, child, mapped_file, stop, wait_until

Step = collections.namedtuple("Step", "observation reward")

# Each item states who sent it and its number, and all its values are that number.
PRODUCER = """
    import itertools
    queue = shmtensor.Queue("q")
    say("ready")
    for n in itertools.islice(itertools.count(), {count}):
        queue.put((os.getpid(), n, np.full(1 + n * 7919 % 20000, n)))
"""


def drain(queue):
    return [queue.get_nowait() for _ in range(queue.qsize())]


def test_an_item_comes_back_as_it_went_in(client):
    queue, base = Queue(client=client), torch.arange(24.0).reshape(2, 3, 4)
    tensors = [
        *(base, base.permute(2, 0, 1), base[:, ::2], base[0, 0, 0], base[:0], base.bfloat16()),
        *(base[0, :1].expand(5, 4), (base * 1j).conj(), base > 5, torch.nn.Parameter(base)),
    ]
    arrays = [base.numpy()[::-1], base.numpy().T, np.array(["ab"]), np.ones(MIB, ">i2"), np.ones(0)]
    plain = {1: None, "b": (b"x", 2.5, 1 << 80, torch.float16), (1, 2): [np.float32(3)]}
    queue.put((tensors, arrays, plain, Step(base, 1.0), base.to_sparse()))
    got_tensors, got_arrays, got_plain, step, sparse = queue.get()
    for got, sent in zip(got_tensors, tensors, strict=True):
        assert got.dtype == sent.dtype
        assert torch.equal(got, sent)
    for got, sent in zip(got_arrays, arrays, strict=True):
        assert type(got) is np.ndarray
        assert np.array_equal(got, sent)
    assert got_plain == plain
    assert step.reward == 1
    assert torch.equal(sparse.to_dense(), base)
    assert got_tensors[1].stride() == tensors[1].stride()
    assert step.observation.data_ptr() == got_tensors[0].data_ptr()
    assert "shmtensor" in mapped_file(step.observation)


def test_a_bad_item_raises_in_put_and_a_codec_carries_it(client):
    queue, item = Queue("q", client=client), {"a": [fractions.Fraction(1, 3)]}
    with pytest.raises(InvalidRequestError, match=r"item\['a'\]\[0\]: .*Fraction.*codec=pickle"):
        queue.put(item)
    shrunk = torch.ones(100)
    shrunk.untyped_storage().resize_(8)
    with pytest.raises(InvalidRequestError, match="freed or shrunk"):
        queue.put(shrunk)
    assert queue.empty()
    coded = pickle.loads(pickle.dumps(Queue("q", codec=pickle, client=client)))
    coded.put(item)
    assert coded.get() == item


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"name": 8, "maxsize": 4}, "maxsize=8"),
        ({"maxsize": 1 << 20}, "at most"),
        ({"max_bytes": "lots"}, "8GiB"),
        ({"codec": 1}, "dumps"),
        ({"name": "tree"}, "is a tree, not a queue"),
    ],
)
def test_bad_arguments_are_refused(client, arguments, cure):
    client.put("tree", 1)
    with pytest.raises(InvalidRequestError, match=cure):
        Queue(**arguments, client=client)
    assert client.get("tree") == 1


def test_a_queue_is_an_entry_of_its_own_kind(daemon, client):
    queue = Queue("q", client=client)
    for _ in range(3):
        queue.put(np.ones(MIB, np.uint8))
    (entry,) = client.list(all=True)
    assert (entry.kind, entry.depth, entry.nbytes) == ("queue", 3, client.stats().used_bytes)
    assert "queue, depth 3" in daemon.ctl("list").stdout
    assert "queue, depth 3" in daemon.ctl("top", "--once").stdout
    for misuse in (client.get, lambda name: client.get_many([name]), lambda n: client.put(n, 1)):
        with pytest.raises(InvalidRequestError, match="is a queue"):
            misuse("q")
    queue.close()
    with pytest.raises(ValueError, match="closed"):
        queue.get()
    assert len(drain(Queue("q", client=client))) == 3
    client.delete("q")
    daemon.wait_until_empty()


def echo(requests, replies):
    replies.put(requests.get() + 1)


@pytest.mark.parametrize("method", START_METHODS)
def test_an_unnamed_queue_travels_to_a_child_and_dies_with_its_holders(daemon, client, method):
    requests, replies = Queue(client=client), Queue(client=client)
    requests.put(np.zeros(3))
    with child(method, echo, requests, replies):
        pass
    assert replies.get_nowait().tolist() == [1, 1, 1]
    requests.put(np.ones(MIB))
    requests.close(), replies.close()
    daemon.wait_until_empty()


def test_a_number_is_the_maxsize_also_for_a_producer_in_full_flow(client):
    queue = Queue(3, client=client)
    for _ in range(100):
        for number in range(3):
            queue.put(number)
        with pytest.raises(Full):
            queue.put(3, timeout=0)
        assert drain(queue) == [0, 1, 2]
    assert queue.name is None


def test_limits_push_back(client):
    queue = Queue("q", maxsize=5, max_bytes="4MiB", client=client)
    for _ in range(4):
        queue.put_nowait(np.ones(MIB, np.uint8))
    assert queue.full()
    assert Queue("q", client=client).full()
    with pytest.raises(Full):
        queue.put(1, timeout=0.01)
    with pytest.raises(InvalidRequestError, match="raise max_bytes"):
        queue.put(np.ones(MIB))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.put, "last")
        queue.get()
        waiting.result(PATIENCE)
    queue.put_nowait("very last")
    with pytest.raises(Full):
        queue.put_nowait(1)
    assert drain(queue)[3:] == ["last", "very last"]
    with pytest.raises(Empty):
        queue.get(timeout=0.01)


@pytest.mark.slow
def test_the_quota_pushes_back_too(start_daemon):
    with start_daemon("--max-bytes", "8MiB").connect() as client:
        queue = Queue(client=client)
        with pytest.raises(OutOfSpaceError, match="max_bytes"):
            [queue.put(np.ones(MIB, np.uint8)) for _ in range(9)]
        assert all(item.all() for item in drain(queue))
        queue.put(np.ones(MIB, np.uint8))


@pytest.mark.slow
def test_it_holds_as_many_items_as_it_says(client):
    queue = Queue(client=client)
    for number in range(queue_layout.MAX_ITEMS):
        queue.put_nowait(number)
    with pytest.raises(Full):
        queue.put_nowait(0)
    assert drain(queue) == [*range(queue_layout.MAX_ITEMS)]


def test_each_item_goes_to_one_consumer_in_its_producers_order(daemon, client, run):
    queue = Queue("q", maxsize=6, client=client)
    code = """
        from concurrent.futures import ThreadPoolExecutor
        queue = shmtensor.Queue("q")
        def consume(_):
            got = []
            while item := queue.get():
                assert (item[2] == item[1]).all() and queue.qsize() <= 6 + 1
                got.append(item[:2])
            return got
        say([*ThreadPoolExecutor().map(consume, range(2))])
    """
    consumers = [run(daemon, code) for _ in range(2)]
    producers = [run(daemon, PRODUCER.format(count=1500)) for _ in range(3)]
    for producer in producers:
        producer.finish()
    for _ in range(4):
        queue.put(None)
    shares = [share for consumer in consumers for share in eval(consumer.finish())]
    sent = [(producer.pid, n) for producer in producers for n in range(1500)]
    assert sorted(item for share in shares for item in share) == sorted(sent)
    for share in shares:
        assert sorted(share, key=lambda item: item[0]) == sorted(share)


def test_items_outlive_their_sender_and_a_crash_of_the_daemon(daemon, client, run):
    producer = run(daemon, PRODUCER.format(count=200) + "    say('done'); pause()")
    assert (producer.hear(), producer.hear()) == ("ready", "done")
    producer.kill()
    daemon.crash()
    queue = Queue("q", client=client)
    got = [queue.get_nowait() for _ in range(100)]
    daemon.crash()
    for n, (_, number, values) in enumerate(got + drain(queue)):
        assert n == number
        assert (values == n).all()
    assert n == 199


@pytest.mark.slow
def test_kills_and_stops_at_any_instant_wedge_nobody_and_tear_nothing(daemon, client, run):
    queue, last = Queue("q", maxsize=4, client=client), {}
    late = []  # a consumer that is killed while it asks the daemon leaves its item to the others
    thief = "queue = shmtensor.Queue('q'); say('ready')\nwhile True: kept = queue.get()"

    def take(count):
        for _ in range(count):
            pid, n, values = queue.get(timeout=PATIENCE)
            if n <= last.get(pid, -1):
                late.append(n)
            assert len(values) == 1 + n * 7919 % 20000
            assert (values == n).all()
            last[pid] = max(n, last.get(pid, -1))

    steady = run(daemon, PRODUCER.format(count=None))
    for _ in range(3):
        victims = [run(daemon, PRODUCER.format(count=None)), run(daemon, thief)]
        assert [victim.hear() for victim in victims] == ["ready"] * 2
        for _ in range(8):
            time.sleep(random.random() / 200)
            for victim in victims:
                stop(victim.pid)
            take(30)
            for victim in victims:
                os.kill(victim.pid, signal.SIGCONT)
        time.sleep(random.random() / 200)
        for victim in victims:
            victim.kill()
        take(30)
    assert len(late) <= 3
    steady.kill()
    drain(queue)
    wait_until(lambda: client.stats().used_bytes < 16 * KIB)


def test_a_stopped_holder_of_the_turn_does_not_block_producers(client):
    queue = Queue(maxsize=3, client=client)
    with locks.reopen(queue._opened.shared.file.fd) as other:
        assert locks.try_lock(other.fd, queue_layout.PRODUCING, shared=True)
        assert locks.try_lock(other.fd, queue_layout.TURN)
        for number in range(3):
            queue.put(number)
        with pytest.raises(Full):
            queue.put(3, timeout=0)
    assert drain(queue) == [0, 1, 2]


@pytest.mark.slow
def test_a_killed_consumer_loses_only_what_it_took_and_its_slots_return(daemon, client, run):
    queue = Queue("q", client=client)
    for number in range(10):
        queue.put(np.full(MIB, number, np.uint8))
    code = "queue = shmtensor.Queue('q'); kept = [queue.get() for _ in range(4)]; say(); pause()"
    consumer = run(daemon, code)
    consumer.process.stdout.readline()
    consumer.kill()
    assert [item[0] for item in drain(queue)] == [4, 5, 6, 7, 8, 9]
    wait_until(lambda: client.stats().used_bytes < 16 * KIB)


@pytest.mark.slow
def test_a_consumer_may_keep_every_item(client):
    queue, kept, fds = Queue(maxsize=2, client=client), [], psutil.Process().num_fds()
    for number in range(20_000):
        queue.put(np.full(128, number))
        kept.append(queue.get())
    assert all((item == number).all() for number, item in enumerate(kept))
    assert psutil.Process().num_fds() - fds < 50
    kept.clear()
    wait_until(lambda: client.stats().used_bytes < 16 * KIB)


def check_unchanged(item, go):
    assert go.wait(PATIENCE)
    assert (item == 1).all()


def test_an_item_does_not_change_under_a_forked_child(client):
    queue, go = Queue(client=client), multiprocessing.get_context("fork").Event()
    queue.put(np.full(999, 1))
    with child("fork", check_unchanged, queue.get(), go):
        for _ in range(50):
            queue.put(np.full(999, 2))
            queue.get()
        go.set()


def test_traffic_needs_no_daemon_and_an_idle_consumer_sleeps(daemon, client, run):
    code = "queue = shmtensor.Queue('q'); say(os.getpid())\nwhile True: say(queue.get())"
    consumer, queue = run(daemon, code), Queue("q", client=client)
    thread = psutil.Process(int(consumer.hear()))
    wait_until(lambda: thread.status() == psutil.STATUS_SLEEPING)
    switches = thread.num_ctx_switches()
    time.sleep(0.3)
    assert sum(thread.num_ctx_switches()) - sum(switches) <= 2
    queue.put(0)
    assert consumer.hear() == "0"
    stop(pid := client.stats().pid)
    try:
        for number in range(100):
            queue.put(number)
            assert consumer.hear() == str(number)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_tasks_share_a_queue_and_a_cancelled_get_loses_nothing(client):
    queue = Queue(maxsize=2, client=client)

    async def produce():
        for number in range(100):
            await queue.aput(np.full(1 << number % 19, number))

    async def consume(got):
        while len(got) < 100:
            try:
                async with asyncio.timeout(random.choice([0, 0.0002, 0.01])):
                    got.append(int((await queue.aget())[-1]))
            except TimeoutError:
                continue

    async def main(got):
        await asyncio.wait_for(asyncio.gather(produce(), consume(got), consume(got)), PATIENCE)
        with pytest.raises(Empty):
            await queue.aget(timeout=0.01)

    asyncio.run(main(got := []))
    assert got == [*range(100)]


def relay(source, target):
    while (item := source.get()) is not None:
        target.put(item + 1)


def test_a_queue_that_only_forked_children_have_lives_on(client):
    first, middle, last = (Queue(client=client) for _ in range(3))
    stages = [
        multiprocessing.get_context("fork").Process(target=relay, args=pair, daemon=True)
        for pair in ((first, middle), (middle, last))
    ]
    for stage in stages:
        stage.start()
    try:
        middle.close()
        wait_until(lambda: client.stats().num_leases == 2)
        witness = Queue(client=client)  # it goes in the same sweep as `middle` would
        witness.close()
        wait_until(lambda: len(client.list(all=True)) <= 3)
        first.put(0)
        assert last.get(timeout=PATIENCE) == 2
    finally:
        for stage in stages:
            stage.kill()
            stage.join()


def test_a_copy_stays_open_when_the_original_is_closed(client):
    queue = Queue(client=client)
    twin = copy.copy(queue)
    queue.put(1)
    queue.close()
    assert twin.get() == 1
    assert (repr(queue), repr(twin)) == ("<Queue, closed>", "<Queue, 0 items>")
