import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from shmtensor.errors import NotFoundError
from tests.harness import stop, wait_until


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
    monkeypatch.setattr(channel, "submit", lambda r, *a: (sent.append(r.op), submit(r, *a)))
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
        told = pool.submit(next, watch)
        daemon.crash()
        assert follower.current().tensors == 1
        assert publish("put('w', 2)") == told.result().version
        wait_until(lambda: follower.current().tensors == 2)
        told = pool.submit(next, watch)
        lose_everything()
        assert (told.result().version, client.get("w")) == (3, 2)
    publish("put('w', 4)")
    wait_until(lambda: follower.current().tensors == 4)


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
    with pytest.raises(TypeError, match="unexpected keyword argument 'version'"):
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
