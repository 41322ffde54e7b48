"""Every item of the queue, from its producer to exactly one consumer."""

from tests.chaos.orders import ITEMS_OF_AN_ORDER


class QueueLedger:
    """An item is the stamp of the order that sent it, and its number in that order."""

    def __init__(self):
        self._seats = {}  # of the orders that may have sent, by stamp
        self._sent, self._received = set(), set()
        self._unreported = set()  # orders that may have taken items, and were killed
        self._latest = {}  # by the seats of a consumer and a producer
        self._late = []  # items that came after a later one, as one that was given back may
        self._failed = 0  # orders whose `get` raised

    def expect(self, order):
        if order.kind == "enqueue":
            self._seats[order.stamp] = order.seat
        elif order.kind == "dequeue":
            self._unreported.add(order.stamp)

    def note(self, order, outcome):
        if order.kind not in ("enqueue", "dequeue"):
            return
        self._unreported.discard(order.stamp)
        self._failed += order.kind == "dequeue" and bool(outcome.error)
        self._sent.update(outcome.sent)
        for item in outcome.received:
            assert item[0] in self._seats, f"{order} got {item}, which no one sent"
            assert item not in self._received, f"{order} got {item}, which was delivered before"
            self._received.add(item)
            pair = (order.seat, self._seats[item[0]])
            if item < self._latest.get(pair, ()):
                self._late.append(f"{order} got {item} after {self._latest[pair]}")
            else:
                self._latest[pair] = item

    def check(self):
        """Once the queue has been drained. Gives how many items arrived, and how many were lost."""
        lost, killed = self._sent - self._received, len(self._unreported)
        assert len(lost) <= ITEMS_OF_AN_ORDER * killed, f"{lost} are lost, with {killed} kills"
        assert len(self._late) <= killed + self._failed, self._late
        return len(self._received), len(lost)
