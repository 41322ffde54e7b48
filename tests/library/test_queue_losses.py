"""No item vanishes in silence, and none changes under its holder."""

import asyncio
import datetime
import json
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shmtensor import DaemonUnavailableError, InvalidRequestError, NotFoundError, Queue
from tests.harness import MIB, PATIENCE, stop, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

DAY = datetime.date(2020, 1, 2)


@pytest.mark.parametrize("codec", [None, json])
def test_a_consumer_with_the_wrong_codec_takes_nothing(client, codec):
    queue = Queue("q", codec=pickle, client=client)
    for number in range(3):
        queue.put([DAY, number])
    wrong = Queue("q", codec=codec, client=client)
    for _ in range(4):
        with pytest.raises(InvalidRequestError, match="put with the codec pickle"):
            wrong.get()
    assert queue.qsize() == client.info("q").depth == 3
    assert [queue.get() for _ in range(3)] == [[DAY, number] for number in range(3)]


def test_an_item_that_was_given_back_outlives_both_processes_and_a_crash(daemon, client, run):
    put = "import pickle; q = shmtensor.Queue('q', codec=pickle); q.put(range(1)); q.put(range(2))"
    get = "try: shmtensor.Queue('q').get()\nexcept shmtensor.InvalidRequestError: say('refused')"
    run(daemon, put).finish()
    assert run(daemon, get).finish() == "refused"
    daemon.crash()
    queue = Queue("q", codec=pickle, client=client)
    assert [queue.get_nowait(), queue.get_nowait()] == [range(1), range(2)]


def test_an_item_that_can_never_be_decoded_leaves_with_its_error(client):
    errors = [ImportError, ZeroDivisionError]

    def loads(_):
        raise errors[0]

    queue = Queue(codec=SimpleNamespace(dumps=str, loads=loads), client=client)
    queue.put([DAY, np.arange(3)])
    queue.put("next")
    with pytest.raises(ImportError):  # which another consumer may not have
        queue.get()
    del errors[0]
    with pytest.raises(ZeroDivisionError) as raised:
        queue.get()
    assert queue.get_nowait() == "next"
    for _ in range(100):  # none of these may take the slot that the error still views
        queue.put([DAY, np.full(3, 9)])
    day, array = raised.value.item
    assert (day, array.tolist()) == ("2020-01-02", [0, 1, 2])
    assert "`item`" in raised.value.__notes__[-1]


class Step:
    pass


def test_a_consumer_that_lacks_the_items_class_takes_nothing(client, monkeypatch):
    queue = Queue(codec=pickle, client=client)
    queue.put(Step())
    with monkeypatch.context() as without:
        without.delitem(globals(), "Step")
        with pytest.raises(AttributeError, match="Step"):
            queue.get()
    assert isinstance(queue.get_nowait(), Step)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["exits", "is killed"])
def test_a_consumer_that_cannot_reach_the_daemon_loses_no_item(daemon, client, run, end):
    queue = Queue("q", client=client)
    for number in range(3):
        queue.put(number)
    timeout = 2 if end == "exits" else PATIENCE
    code = f"""
        queue = shmtensor.Queue("q", client=shmtensor.connect(timeout={timeout}))
        say("open"); pause()
        try:
            queue.get()
        except shmtensor.DaemonUnavailableError:
            say("failed")
    """
    consumer = run(daemon, code)
    consumer.hear()
    stop(daemon.pid)
    consumer.resume()
    if end == "exits":
        assert consumer.finish() == "failed"
    else:
        wait_until(queue._opened.shared.header.flagged)
        consumer.kill()
    os.kill(daemon.pid, signal.SIGCONT)
    assert queue.qsize() == 3
    assert [queue.get_nowait() for _ in range(3)] == [0, 1, 2]


def assert_ends(queue, full, end, cause):
    """`queue` is empty, and `full` has one item."""
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(queue.get, timeout=PATIENCE),
            pool.submit(asyncio.run, queue.aget(timeout=PATIENCE)),
            pool.submit(full.put, 1, timeout=PATIENCE),
        ]
        end()
        for call in calls:
            with pytest.raises(NotFoundError, match=cause):
                call.result()
        for call in (lambda: queue.put(1), queue.reserve(1, int).__enter__, queue.get_nowait):
            with pytest.raises(NotFoundError, match=cause):
                call()


def test_a_delete_raises_in_put_and_in_a_waiting_get(client):
    queue = Queue("q", client=client)
    full = Queue("full", maxsize=1, client=client)
    full.put(0)
    assert_ends(queue, full, lambda: [*map(client.delete, ["q", "full"])], "has been deleted")
    assert full.get() == 0
    Queue("q", client=client).put("a new queue")
    assert client.info("q").depth == 1


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_full_stop_raises_in_put_and_in_a_waiting_get(daemon, client, how):
    queue = Queue("q", client=client)
    full = Queue(1, client=client)
    full.put(0)
    queue.put(0)
    daemon.crash()  # which ends nothing
    queue.put(queue.get())
    queue.get()
    assert_ends(queue, full, getattr(daemon, how), "daemon was stopped")
    with pytest.raises((NotFoundError, DaemonUnavailableError)):
        full.get()


@pytest.mark.parametrize("nbytes", [100, 3 * MIB])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_after_a_fork_a_write_stays_in_its_process(client, nbytes, wrap):
    queue = Queue(client=client)
    for _ in range(2):
        queue.put(wrap(np.ones(nbytes, np.uint8)))
    ours = queue.get()
    theirs = queue.get()
    ours[1] = 2
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        theirs[0] = 3
        os.read(reading, 1)
        os._exit(0 if np.asarray(ours).sum() == nbytes + 1 else 1)
    ours[0] = 4
    del ours
    for number in range(20):
        queue.put(wrap(np.full(nbytes, number, np.uint8)))
        assert queue.get()[0] == number
    os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert theirs[0] == 1
    os.close(reading)
    os.close(writing)


@pytest.mark.no_launcher
def test_it_runs_on_a_python_that_lacks_the_newer_names(daemon, run):
    code = """
        import fcntl
        for name in ["F_OFD_GETLK", "F_OFD_SETLK", "F_GETPIPE_SZ", "F_SETPIPE_SZ"]:
            vars(fcntl).pop(name, None)
        queue = shmtensor.Queue(10_000)
        for number in range(10_000):  # more than a pipe holds before it is grown
            queue.put_nowait(number)
        say(queue.get(), queue.qsize())
    """
    assert run(daemon, code).finish() == "0 9999"
