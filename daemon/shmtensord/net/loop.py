"""One turn of the daemon's loop: wait for the sockets, and give each request to its handler."""

import math
import select
import time
from collections.abc import Callable

from shmtensor._wire import codec
from shmtensor._wire.commands import RELEASE, Adopt, Envelope, Put
from shmtensor._wire.greeting import Tagged
from shmtensor._wire.replies import Event, Reply
from shmtensor.errors import AccessDeniedError, DaemonUnavailableError, InvalidRequestError
from shmtensord.net import handlers
from shmtensord.net.context import Context
from shmtensord.net.peers import for_client
from shmtensord.net.request import AnsweredLater, Busy, Incoming, InSteps, NotYet
from shmtensord.net.side_socket import SideSocket
from shmtensord.net.wait_list import Job, WaitList
from shmtensord.state.model import Peer
from shmtensord.state.store import RoomAfterGraceError

_BUSY_PAUSE = 0.005
_BATCH = 64  # requests served before the other sockets get a turn

OnAnswer = Callable[[str, str | None, float], None]  # takes the op, any error, and the seconds


class Loop:
    def __init__(self, context: Context, epoll: select.epoll, on_answer: OnAnswer | None) -> None:
        self._context, self._epoll, self._on_answer = context, epoll, on_answer
        self._store, self._router = context.store, context.router
        self._waiting = WaitList()
        epoll.register(self._router.fd, select.EPOLLIN)

    def turn(self, until: float) -> None:
        """Serve what is ready. If nothing is, sleep at most `until` this monotonic time."""
        context, router = self._context, self._router
        for job in self._waiting.take_due(time.monotonic()):
            self._attempt(job)
        self._apply_changes()
        pause = min(until, self._waiting.next_wake) - time.monotonic()
        for fd, _ in self._epoll.poll(0 if router.has_request() else max(pause, 0)):
            if fd != router.fd and not context.peers.on_ready(fd):
                context.backends.gpus.keepers.on_ready(fd)
        for _ in range(_BATCH):
            if not router.has_request():
                break
            self._serve(*router.receive())
            self._apply_changes()

    def on_hang_up(self, peer: Peer) -> None:
        self._waiting.disconnect(peer)
        self._context.followers.disconnect(peer)
        self._store.disconnect(peer, time.monotonic())

    def on_device_lost(self, device: str) -> None:
        for lease in self._store.lose(device, time.monotonic()):
            self._router.tell(lease.peer, Event("lost", lease.id))
        self._context.free_what_ended()

    def _serve(self, identity: bytes, frames: list[bytes]) -> None:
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
            now, wait = time.monotonic(), math.inf if envelope.wait is None else envelope.wait
            if envelope.expires is not None and now > envelope.expires + wait:
                raise DaemonUnavailableError(
                    "the request timed out before the daemon could begin it"
                )
            self._attempt(Job(request, envelope.op, frames[0], now + wait))
        except Exception as error:
            reply = Reply.of_error(for_client(error))
            reply.id = _id_in(frames[0])
            self._router.send(identity, reply)

    def _sender_of(self, envelope: Envelope) -> tuple[SideSocket, Peer]:
        peers = self._context.peers
        cancels = any(each not in self._store.leases for each in envelope.release or ())
        if (cancels or envelope.op in (Adopt.op, Put.op)) and envelope.token in peers.by_token:
            # A request's fds come first, but on the other socket, which we may not have read yet.
            peers.read(peers.by_token[envelope.token])
        side = peers.by_token.get(envelope.token)
        if not (side and side.peer):
            raise AccessDeniedError("the request's token is not that of an open connection")
        return side, side.peer

    def _release(self, side: SideSocket, peer: Peer, ids: list[str]) -> None:
        for lease_id in ids:
            self._waiting.cancel(peer, lease_id)
            side.inbox.pop(lease_id, None)
            self._context.followers.remove(peer, lease_id)
            self._store.release(peer, lease_id, time.monotonic())
        self._apply_changes()

    def _attempt(self, job: Job) -> None:
        """Run a request's handler. Then either answer, or put the request on the wait list."""
        began = time.monotonic()
        try:
            if job.steps:
                self._waiting.add(job, None, began + next(job.steps))
                job.seconds += time.monotonic() - began
                return
            reply = handlers.run(self._context, job.request, job.op, job.frame)
        except StopIteration as end:
            reply = end.value
        except InSteps as long:
            job.steps = long.steps
            self._attempt(job)
            return
        except AnsweredLater:
            return
        except (Busy, RoomAfterGraceError):
            job.steps = None
            self._waiting.add(job, None, began + _BUSY_PAUSE)
            return
        except NotYet as not_yet:
            if began < job.until:
                self._waiting.add(job, not_yet.key, job.until)
                return
            reply = Reply.of_error(not_yet.error)
        except Exception as error:
            reply = Reply.of_error(for_client(error))
        # Before the reply: once a client has heard of a `delete`, no crash may bring it back.
        self._context.free_what_ended()
        reply.id = job.request.id
        self._router.tell(job.request.peer, reply)
        if self._on_answer:
            op = job.op if job.op in handlers.BY_OP else "unknown"
            self._on_answer(op, reply.error, job.seconds + time.monotonic() - began)

    def _apply_changes(self) -> None:
        """Free what has ended, and retry the requests that wait for a name that has changed."""
        self._context.free_what_ended()
        while self._store.changed:
            for job in self._waiting.take_for(self._store.changed.pop()):
                self._attempt(job)


def _id_in(frame: bytes) -> str | None:
    """The id of a request that is malformed in some other way, so that its sender hears of it."""
    try:
        return codec.decode(frame, Tagged).id
    except InvalidRequestError:
        return None
