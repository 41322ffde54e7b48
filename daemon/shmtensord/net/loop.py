"""One turn of the daemon's loop: wait for the sockets, and give each request to its handler."""

import math
import select
import time
from collections.abc import Callable
from concurrent.futures import Future

from shmtensor._wire import codec
from shmtensor._wire.commands import RELEASE, Adopt, Envelope, Provide, Put
from shmtensor._wire.greeting import Tagged
from shmtensor._wire.replies import Event, Reply
from shmtensor.errors import AccessDeniedError, DaemonUnavailableError, InvalidRequestError
from shmtensord.net import handlers
from shmtensord.net.context import Context
from shmtensord.net.peers import for_client
from shmtensord.net.request import Incoming
from shmtensord.net.side_socket import SideSocket
from shmtensord.net.wait_list import Job
from shmtensord.net.waits import Change, Pause, Steps, until_done
from shmtensord.state.model import Peer

_BATCH = 64  # requests served before the other sockets get a turn
_WITH_FDS = (Adopt.op, Provide.op, Put.op)

OnAnswer = Callable[[str, str | None, float, int], None]  # as `Metrics.count`


class Loop:
    """Runs the handlers. `on_answer` is told of each reply, for the metrics."""

    def __init__(self, context: Context, epoll: select.epoll, on_answer: OnAnswer | None) -> None:
        self._context = context
        self._epoll = epoll
        self._on_answer = on_answer
        self._store = context.store
        self._router = context.router
        self._waiting = context.waiting
        epoll.register(self._router.fd, select.EPOLLIN)

    def turn(self, until: float) -> None:
        """Serve what is ready. If nothing is, sleep at most `until` this monotonic time."""
        context = self._context
        router = self._router
        for job in self._waiting.take_due(time.monotonic()):
            self._run(job)
        self._catch_up()
        pause = min(until, self._waiting.next_wake) - time.monotonic()
        for fd, _ in self._epoll.poll(max(pause, 0) if router.is_drained else 0):
            if fd != router.fd:
                if not context.peers.on_ready(fd):
                    context.backends.gpus.keepers.on_ready(fd)
                # What a hang-up has freed goes to those who waited, and not to a new request.
                self._catch_up()
        for _ in range(_BATCH):
            if not router.has_request():
                break
            self._serve(*router.receive())
            self._catch_up()

    def on_hang_up(self, peer: Peer) -> None:
        self._waiting.disconnect(peer)
        self._context.followers.disconnect(peer)
        self._context.weight_reports.disconnect(peer)
        self._store.locks.disconnect(peer)
        self._store.disconnect(peer, time.monotonic())

    def on_device_lost(self, device: str) -> None:
        for lease in self._store.lose(device, time.monotonic()):
            self._router.tell(lease.peer, Event("lost", lease.id))
        self._context.apply_changes()

    def _serve(self, identity: bytes, frames: list[bytes]) -> None:
        """Take in one message, which may be anything at all."""
        try:
            if len(frames) > 1:
                raise InvalidRequestError(f"a request is one frame, not {len(frames)}")
            envelope = codec.decode(frames[0], Envelope)
            side, peer = self._sender_of(envelope)
            side.identity = identity
            if envelope.release:  # also if the command turns out to be invalid
                self._release(side, peer, envelope.release)
            if envelope.op == RELEASE:
                return
            if envelope.id is None:
                raise InvalidRequestError("the request has no 'id'")
            handles = side.inbox.pop(envelope.id, [])
            request = Incoming(envelope.id, peer, side, handles, envelope.first_sent)
            now = time.monotonic()
            wait = math.inf if envelope.wait is None else envelope.wait
            if envelope.expires is not None and now > envelope.expires + wait:
                raise DaemonUnavailableError(
                    "the request timed out before the daemon could begin it"
                )
            self._run(Job(request, envelope.op, now + wait), frames[0])
        except Exception as error:
            reply = Reply.of_error(for_client(error))
            reply.id = _id_in(frames[0])
            self._router.send(identity, reply)

    def _sender_of(self, envelope: Envelope) -> tuple[SideSocket, Peer]:
        peers = self._context.peers
        cancels = envelope.release and not self._store.leases.keys() >= set(envelope.release)
        if (cancels or envelope.op in _WITH_FDS) and envelope.token in peers.by_token:
            # A request's fds come first, but on the other socket, which we may not have read yet.
            has_one_fd = envelope.op == Put.op and not cancels
            peers.read(peers.by_token[envelope.token], until=envelope.id if has_one_fd else None)
        side = peers.by_token.get(envelope.token)
        if not (side and side.peer):
            raise AccessDeniedError("the request's token is not that of an open connection")
        return side, side.peer

    def _release(self, side: SideSocket, peer: Peer, ids: list[str]) -> None:
        """End whatever of the peer's has one of these ids."""
        for each in ids:
            self._waiting.cancel(peer, each)
            side.inbox.pop(each, None)
            self._context.followers.remove(peer, each)
            self._store.locks.release(peer, each)
            self._store.release(peer, each, time.monotonic())
        self._catch_up()

    def _run(self, job: Job, frame: bytes = b"") -> None:
        """Begin a handler on its `frame`, or resume it. Then answer, unless it waits."""
        began = time.monotonic()
        shelf = self._context.journal.shelf
        earlier_write = shelf.last_job
        try:
            outcome = job.steps or handlers.run(self._context, job.request, job.op, frame)
            if isinstance(outcome, Reply):
                reply = outcome
            else:
                job.steps = outcome
                self._put_aside(job, next(outcome), began)
                job.seconds += time.monotonic() - began
                return
        except StopIteration as end:
            reply = end.value
        except Exception as error:
            reply = Reply.of_error(for_client(error))
        # Before the reply: once a client has heard of a `delete`, no crash may bring it back.
        self._context.apply_changes()
        if shelf.last_job and shelf.last_job is not earlier_write:
            job.steps = _once_synced(shelf.last_job, reply)
            job.seconds += time.monotonic() - began
            self._waiting.add(job, None, began)
            return
        reply.id = job.request.id
        self._router.tell(job.request.peer, reply)
        if self._on_answer:
            op = job.op if job.op in handlers.BY_OP else "unknown"
            seconds = job.seconds + time.monotonic() - began
            self._on_answer(op, reply.error, seconds, self._context.weight_reports.fallbacks)

    def _put_aside(self, job: Job, awaited: Pause | Change, now: float) -> None:
        """Put a job on the wait list. If it may wait no longer, raise its refusal."""
        if isinstance(awaited, Pause):
            self._waiting.add(job, None, now + awaited.seconds)
        elif awaited.refusal is None:
            self._waiting.add(job, awaited.topic, math.inf)
        elif now < job.until:
            self._waiting.add(job, awaited.topic, job.until)
        else:
            assert job.steps
            job.steps.close()
            # A copy, or the error and this frame would keep each other alive until a collection.
            raise type(awaited.refusal)(*awaited.refusal.args)

    def _catch_up(self) -> None:
        """Act on the store's changes, and resume the requests that were waiting for them."""
        self._context.apply_changes()
        changed = self._waiting.changed
        while changed:
            for job in self._waiting.take_for(changed.pop()):
                self._run(job)
            self._context.apply_changes()


def _once_synced(write: Future[None], reply: Reply) -> Steps[Reply]:
    yield from until_done(write)
    return reply


def _id_in(frame: bytes) -> str | None:
    """The id of a request that is malformed in some other way, so that its sender hears of it."""
    try:
        return codec.decode(frame, Tagged).id
    except InvalidRequestError:
        return None
