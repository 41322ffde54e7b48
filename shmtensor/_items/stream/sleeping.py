"""How a stream's threads wait."""

import select

from shmtensor._os.unpatched import in_greenlet, poll
from shmtensor._session.waiters import InThread


class Asleep(InThread):
    """Goes to sleep at once, where a queue's thread would first look at the fd for a moment.

    All of a stream's subscribers wait together, and would take the CPU from its producer.
    """

    async def until_readable(self, fd: int, seconds: float) -> None:
        if in_greenlet():
            await super().until_readable(fd, seconds)
            return
        events = poll()
        events.register(fd, select.POLLIN)
        events.poll(1000 * seconds)
