"""Orders for a stream, and the ledger of what each of its subscribers is owed."""

import asyncio
import contextlib
import queue
from collections import defaultdict

import shmtensor
from tests.chaos import contents
from tests.chaos.orders import ITEMS_OF_AN_ORDER

MAXSIZE = 12


def open_stream(client):
    return shmtensor.Stream("stream", maxsize=MAXSIZE, client=client)


def _received(actor, item):
    stamp, number, tree = item
    assert actor.hold(tree) == {str(number): stamp}, "a stream's item has another's tensors"
    return stamp, number


def broadcast(actor, order, outcome):
    stream = actor.opened("stream", open_stream, outcome)
    with stream.subscribe(latest=True) as newest:
        with contextlib.suppress(queue.Full):
            for number in range(ITEMS_OF_AN_ORDER):
                tree = contents.tree([str(number)], order.stamp, actor.random)
                stream.put((order.stamp, number, tree), timeout=0.005)
                outcome.sent.append((order.stamp, number))
        if outcome.sent:
            item = _received(actor, newest.get_nowait())
            assert item not in outcome.sent[:-1], f"{item} is not the stream's latest item"


def listen(actor, order, outcome):
    stream = actor.opened("stream", open_stream, outcome)
    if "stream" not in actor.followers:
        actor.followers["stream"] = (order.stamp, stream.subscribe())
    outcome.subscription, subscriber = actor.followers["stream"]
    try:
        for _ in range(MAXSIZE):
            if actor.random.random() < 0.2:
                item = asyncio.run(subscriber.aget(timeout=0.005))
            else:
                item = subscriber.get(timeout=0.005)
            outcome.received.append(_received(actor, item))
    except queue.Empty:
        outcome.drained = True


class StreamLedger:
    """An item is as in a queue. A subscription is the stamp of the order that made it."""

    def __init__(self):
        self._last_stamp = 0
        self._senders = set()  # the stamps of the orders that may have sent
        self._sent = []  # each item, with the last stamp given out before that was known
        self._since = {}  # by subscription: orders with a later stamp began after it was made
        self._received = defaultdict(dict)  # by subscription, in order
        self._successors = {}

    def expect(self, order):
        self._last_stamp = order.stamp
        if order.kind == "broadcast":
            self._senders.add(order.stamp)

    def note(self, order, outcome):
        if order.kind == "broadcast":
            self._sent += [(item, self._last_stamp) for item in outcome.sent]
        if not outcome.subscription:
            return
        since = self._since.setdefault(outcome.subscription, self._last_stamp)
        received = self._received[outcome.subscription]
        for item in outcome.received:
            assert item[0] in self._senders, f"{order} got {item}, which no one sent"
            assert item not in received, f"{order} got {item} of the stream twice"
            assert (item[0], item[1] + 1) not in received, f"{order} got {item} out of order"
            if received:
                last = next(reversed(received))
                assert self._successors.setdefault(last, item) == item, (
                    f"{order} got {item} after {last}; another got {self._successors[last]}"
                )
            received[item] = None
        if outcome.drained:
            owed = {item for item, known in self._sent if item[0] > since and known < order.stamp}
            missed = owed - received.keys()
            assert not missed, f"{order} has missed {missed} of the stream"

    def __len__(self):
        return sum(map(len, self._received.values()))
