"""A queue that the second release made, after an upgrade in place."""

import datetime
import pickle

import pytest

import shmtensor
from tests.harness import PATIENCE
from tests.released.conftest import SECOND
from tests.released.test_upgrade import upgrade


@pytest.mark.slow
@pytest.mark.parametrize("producer", ["released", "today's"])
def test_an_item_that_a_refused_consumer_has_read_still_arrives(
    start_release, install, run, producer
):
    daemon = start_release(SECOND)
    prefix = install(SECOND).prefix
    code = """
        queue = shmtensor.Queue("q", client=client)
        say("open"); pause()
        try:
            queue.get()
        except shmtensor.ShmTensorError:
            say("refused")
    """
    old = run(daemon, code, prefix=prefix)
    old.hear()
    if producer == "released":
        run(daemon, "q = shmtensor.Queue('q'); q.put(0); q.put(1)", prefix=prefix).finish()
    upgrade(daemon)
    with daemon.connect() as client:
        queue = shmtensor.Queue("q", client=client)
        if producer != "released":
            queue.put(0)
            queue.put(1)
        old.resume()
        assert old.finish() == "refused"
        assert sorted(queue.get(timeout=PATIENCE) for _ in range(2)) == [0, 1]
        assert queue.empty()


@pytest.mark.slow
def test_a_released_producer_does_not_free_that_item(start_release, install, run):
    daemon = start_release(SECOND)
    prefix = install(SECOND).prefix
    produce = """
        queue = shmtensor.Queue("q", client=client)
        queue.put(7)
        say("put"); pause()
        queue._outbox.tidy(time.monotonic())
    """
    consume = """
        queue = shmtensor.Queue("q", client=client)
        say("open"); pause()
        try:
            queue.get()
        except shmtensor.ShmTensorError:
            say("refused")
    """
    producer = run(daemon, produce, prefix=prefix)
    producer.hear()
    consumer = run(daemon, consume, prefix=prefix)
    consumer.hear()
    upgrade(daemon)
    consumer.resume()
    assert consumer.finish() == "refused"
    producer.resume()
    producer.finish()
    with daemon.connect() as client:
        assert shmtensor.Queue("q", client=client).get(timeout=PATIENCE) == 7


def test_a_released_item_waits_for_a_consumer_with_a_codec(start_release, install, run):
    daemon = start_release(SECOND)
    code = """
        import datetime, pickle
        shmtensor.Queue("q", codec=pickle, max_bytes="1MiB").put(datetime.date(2020, 1, 2))
    """
    run(daemon, code, prefix=install(SECOND).prefix).finish()
    upgrade(daemon)
    with daemon.connect() as client:
        with pytest.raises(shmtensor.InvalidRequestError, match="codec"):
            shmtensor.Queue("q", client=client).get_nowait()
        daemon.crash()
        queue = shmtensor.Queue("q", codec=pickle, client=client)
        assert queue.get_nowait() == datetime.date(2020, 1, 2)
