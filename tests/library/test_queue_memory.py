"""A queue's memory and fds follow the items that are alive."""

import asyncio
import os
import pickle

import numpy as np
import psutil
import pytest

from shmtensor import Queue
from shmtensor._units import KIB, MIB
from tests.harness import PATIENCE, slow_except

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_a_child(call):
    child = os.fork()
    if not child:
        status = 1
        try:
            call()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("forks", slow_except([30], [30, 300]))
def test_forks_with_an_item_alive_take_no_memory(client, forks):
    queue = Queue(2, client=client)
    queue.put(np.full(256 * KIB, 255, np.uint8))
    kept = queue.get()
    for _ in range(forks):
        queue.put(np.ones(256 * KIB, np.uint8))
        item = queue.get()
        in_a_child(item.sum)
        del item
    assert client.stats().used_bytes < 2 * MIB
    assert (kept == 255).all()


@pytest.mark.parametrize("how", slow_except(["objects"], ["objects", "pickles", "processes"]))
def test_many_brief_producers_share_a_few_arenas(daemon, client, how):
    def put(number):
        Queue("q", client=client).put(number)

    pickled = pickle.dumps(Queue("q", client=client))
    ways = {
        "objects": put,
        "pickles": lambda number: pickle.loads(pickled).put(number),
        "processes": lambda number: in_a_child(lambda: put(number)),
    }
    for number in range(100):
        ways[how](number)
    assert client.stats().used_bytes < 100 * KIB
    queue = Queue("q", client=client)
    assert [queue.get_nowait() for _ in range(100)] == [*range(100)]


def test_many_objects_of_one_queue_share_its_fds(client):
    fds = psutil.Process().num_fds()
    queues = [Queue("q", client=client) for _ in range(100)]
    for queue in queues:
        queue.put(1)
    assert psutil.Process().num_fds() - fds < 10


def test_items_that_grow_leave_no_trail(start_daemon):
    with start_daemon("--max-bytes", "16MiB").connect() as client:
        queue = Queue(client=client)
        for size in range(2 * MIB, 7 * MIB, MIB // 2):
            queue.put(np.ones(size, np.uint8))
            assert queue.get().nbytes == size


@pytest.mark.slow
def test_other_processes_idle_slots_give_way(start_daemon, run):
    daemon = start_daemon("--max-bytes", "16MiB")
    code = """
        queue = shmtensor.Queue("other")
        queue.put(np.ones(10 << 20, np.uint8))
        say(queue.get().nbytes); pause()
    """
    with daemon.connect() as client:
        queue = Queue(client=client)
        run(daemon, code).hear()
        queue.put_nowait(np.ones(10 * MIB, np.uint8))
        assert queue.get().all()


@pytest.mark.parametrize("count", slow_except([300], [300, 10_000]))
@pytest.mark.parametrize("first", ["puts", "gets"])
def test_waiting_tasks_take_a_few_fds_and_no_slots(client, count, first):
    queue = Queue(4, client=client)
    calls = {"puts": lambda n: queue.aput(np.full(1000, n)), "gets": lambda _: queue.aget()}

    async def main():
        fds = psutil.Process().num_fds()
        waiting = asyncio.gather(*map(calls.pop(first), range(count)))
        await asyncio.sleep(0)
        assert psutil.Process().num_fds() - fds < 10
        (call,) = calls.values()
        results = []
        for number in range(count):
            result = await call(number)
            results.append(None if result is None else int(result[0]))
        if first == "gets":
            return [int(item[0]) for item in await waiting]
        await waiting
        assert client.stats().used_bytes < MIB
        return results

    assert sorted(asyncio.run(asyncio.wait_for(main(), PATIENCE))) == [*range(count)]
