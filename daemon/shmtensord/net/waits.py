"""What a handler yields when it cannot answer yet."""

from collections.abc import Callable, Generator, Hashable
from concurrent.futures import Future
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar, overload

from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.state.store import Store

T = TypeVar("T")


class Pause(NamedTuple):
    """Go on after this many seconds, whatever the request's `wait`."""

    seconds: float


class Change(NamedTuple):
    """Go on when `topic` has changed. Requests for one topic go on in the order of their coming.

    With a `refusal`, the request waits only as long as its `wait` allows. It then has one more go,
    and if it yields again, the refusal is its answer.
    """

    topic: Hashable
    refusal: ShmTensorError | None = None


# A handler, or a part of one for `yield from`, that ends with a T.
Steps = Generator[Pause | Change, None, T]

NEXT_TURN = Pause(0)  # between the parts of long work, so that others are served
A_MOMENT = Pause(0.005)  # for what will soon be over, but gives no signal when it is


def until_done(job: Future[None]) -> Steps[None]:
    """Wait for work in another thread, and raise what it raises."""
    while not job.done():
        yield Pause(0.001)
    job.result()


@overload
def with_room(store: Store, attempt: Callable[[], Steps[T]]) -> Steps[T]: ...
@overload
def with_room(store: Store, attempt: Callable[[], T]) -> Steps[T]: ...
def with_room(store: Store, attempt: Callable[[], Any]) -> Steps[Any]:
    """Call `attempt` until it finds room, or none can come. A failed one must be safe to repeat.

    Room can come just after a restart: evictable entries are shielded until the grace is over. An
    attempt that has other things to wait for is a generator, which is then run from its start.
    """
    while True:
        try:
            outcome = attempt()
            if isinstance(outcome, GeneratorType):
                return (yield from outcome)
            return outcome
        except OutOfSpaceError:
            if not store.grace.shields_evictables:
                raise
        yield A_MOMENT
