"""The two sockets to one daemon process, and the thread that reads them.

Callers send their own requests, under a lock. The thread receives, so an interrupt in one caller
loses nothing of another's, and a waiting caller holds up no other.

Waking that thread costs as much as the round trip. So a caller that has the channel to itself
keeps the lock for a moment, and reads its own reply. An interrupt may lose the frame that it is
reading, since pyzmq handles signals after it has received. That does no harm:

- No other call is under way, so a reply is to this call, which the interrupt cancels, or to one
  that was cancelled earlier. Its fds close themselves.
- An event comes behind an empty frame. The caller stops there, and leaves the rest to the thread.
"""

import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq

from shmtensor._os import handles, limits, unpatched
from shmtensor._os.handles import Handle
from shmtensor._os.threads import start_thread, without_signals
from shmtensor._session.releases import Releases
from shmtensor._units import format_size
from shmtensor._wire import address, codec, greeting
from shmtensor._wire.commands import RELEASE, Command, Envelope
from shmtensor._wire.greeting import Hello, Tagged, Welcome
from shmtensor._wire.limits import MAX_MESSAGE_BYTES
from shmtensor._wire.replies import Event, Reply
from shmtensor.errors import DaemonUnavailableError, InvalidRequestError, ShmTensorError

# As plain ints, since pyzmq's enums are slow to compare and combine.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_NOBLOCK = int(zmq.NOBLOCK)
_OWN_REPLY_MS = 2  # for how long a caller waits for its reply before it leaves that to the thread
# A release normally goes out at once, in a message of its own, which adds a third to the cost of a
# `get`. So a channel that is busy lets releases wait for its next request to carry them. It counts
# as busy after 16 requests in a row that each came within 1 ms of the last.
_BUSY_STREAK = 16
_BUSY_MS = 1
# A channel keeps ten fds: its folder, its side socket, its thread's epoll, and seven inside libzmq.
# The rest are for the files that libc opens for a moment in each new thread.
_FDS = 13


class CutOff(DaemonUnavailableError):
    """The serving process ended during a request, which it may or may not have carried out."""


@dataclass(slots=True)
class Call:
    """A request under way. If it is the channel's thread that fills it in, that calls `done`."""

    id: str
    done: Callable[[], object]
    first_sent: float | None = None  # if this is a repeat
    may_block: bool = False  # whether `submit` may wait a moment, to read the reply itself
    header: Reply | None = None  # the fields that all replies have
    frame: bytes = b""  # the whole reply, for the caller to decode
    handles: list[Handle] = field(default_factory=list)
    cut_off: bool = False


class Channel:
    """Made, then started, then closed for good: by `stop`, or because the daemon has hung up.

    Its thread calls `on_event` for each message that is no reply, and `on_close` at the end.
    """

    def __init__(
        self,
        path: Path,
        label: str | None,
        timeout: float,
        releases: Releases,
        on_event: Callable[[Event], None],
        on_close: Callable[[], None],
    ) -> None:
        """Raises OSError if no daemon answers, and the daemon's own error if it refuses us."""
        self.path = path
        self.closed = False
        self.resumed = False  # whether the dialer has taken this process's leases again on it
        self._on_event = on_event
        self._on_close = on_close
        self._lock = unpatched.RLock()  # never taken twice, but this kind knows its owner
        self._calls: dict[str, Call] = {}  # those that await a reply, by id
        self._releases = releases
        self._stopping = False
        self._streak = 0  # how many requests in a row came close together
        self._last_sent = 0.0
        self._last_caller: int | None = None  # the id of the thread that last wanted to send
        self._left_unfinished = False  # a caller has taken over the reading, and not given it back
        self._reader: int | None = None  # its thread's id
        self._first_reader = unpatched.Lock()  # a second thread from `start` finds it taken
        self._running = unpatched.Lock()  # held until the thread has closed the sockets
        self._running.acquire()
        self._started = False
        self._ended = False
        self._failure: Exception | None = None  # what stopped the thread, if not the daemon
        # libzmq aborts the whole process if it runs out of fds while it starts its threads.
        handles.require_free(_FDS)
        self._folder = address.open_folder(path, as_guest=True)
        self._side = unpatched.Socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._side_fd = self._side.fileno()
        try:
            before = time.monotonic()
            welcome = self._greet(label, timeout)
            self._token = welcome.token
            self.default_strategy = welcome.default_strategy
            # The daemon read its clock at some point during the greeting, so we know only bounds
            # for how far it is ahead of ours. Deadlines use the upper one. With the lower, a pause
            # in the greeting would make the daemon refuse later requests as too late.
            self._clock_offset = welcome.clock - before
            self._least_clock_offset = welcome.clock - time.monotonic()
            self._watched = unpatched.epoll()  # what wakes the reading thread
            without_signals(self._open_dealer)  # which starts libzmq's threads
        except BaseException:
            self._side.close()
            raise

    def start(self) -> None:
        """Start the reading thread. Calling this twice is harmless.

        It is not part of `__init__`: an interrupt there would leave a thread that no one can stop.
        """
        if not self._started:
            try:
                start_thread(self._run, ())
            except RuntimeError as error:
                if limits.refusal(error):  # left open, the context would hang the garbage collector
                    self._ended = True
                    self._close()
                raise
            self._started = True

    def _greet(self, label: str | None, timeout: float) -> Welcome:
        hello = Hello(greeting.PROTOCOL, label, socket.gethostname(), marks_events=True)
        self._side.settimeout(timeout)
        self._side.connect(address.inside(self._folder, address.SIDE_SOCKET))
        self._side.send(codec.encode(hello), socket.MSG_NOSIGNAL)
        answer = self._side.recv(1 << 16)
        if not answer:
            raise ConnectionResetError("the daemon hung up")
        self._side.setblocking(False)
        return greeting.read_welcome(answer, self.path)

    def _open_dealer(self) -> None:
        try:
            # A context of our own: one inherited through a fork would hang.
            self._context = zmq.Context()
            self._dealer = self._context.socket(zmq.DEALER)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        self._dealer.linger = 0
        self._dealer.hwm = 0  # no limit on the messages that wait, so a send never blocks
        self._dealer.reconnect_ivl = -1  # or a request would be delivered to a later daemon
        self._dealer.connect(f"ipc://{address.inside(self._folder, address.REQUEST_SOCKET)}")
        self._dealer_fd = self._dealer.fileno()
        self._watched.register(self._dealer_fd, select.EPOLLIN)
        self._arrivals = unpatched.poll()  # what wakes a caller that reads its own reply
        self._arrivals.register(self._dealer_fd, select.POLLIN)

    def submit(
        self,
        command: Command[Any],
        call: Call,
        timeout: float,
        wait: float | None = 0,
        fds: Sequence[int] = (),
    ) -> None:
        """Send a command that the daemon must not begin later than `timeout` + `wait` from now."""
        now = time.monotonic()
        envelope = Envelope(self._token, command.op, call.id, wait)
        envelope.expires = now + timeout + self._clock_offset
        if call.first_sent:
            envelope.first_sent = call.first_sent + self._least_clock_offset
        # Noted before taking the lock, so that a thread in a tight loop makes way for another.
        caller = unpatched.get_ident()
        follows_itself = self._last_caller == caller
        self._last_caller = caller
        with self._lock:
            if self.closed:
                raise self.gone()
            self._streak = self._streak + 1 if now - self._last_sent < _BUSY_MS / 1000 else 0
            self._last_sent = now
            is_alone = follows_itself and not (self._calls or self._left_unfinished)
            reads_reply = call.may_block and is_alone
            self._calls[call.id] = call
            try:
                if reads_reply:
                    self._left_unfinished = True
                    self._watched.modify(self._dealer_fd, 0)
                if fds:
                    self._send_handles(call.id, fds, timeout)
                self._send(envelope, codec.fields_of(command))
                if reads_reply:
                    self._receive_own_reply()
            finally:
                # ZeroMQ's fd signals only that the socket's state has changed, and our send may
                # have used up the signal for a reply. If so, wake the reading thread ourselves.
                has_more = not self.closed and self._readable()
                if has_more or (self._left_unfinished and not reads_reply):
                    self._releases.ring()
            # After an empty frame there is more, and no caller may read on until the thread has.
            if reads_reply and not has_more:
                self._watched.modify(self._dealer_fd, select.EPOLLIN)
                self._left_unfinished = False

    def _receive_own_reply(self) -> None:
        """Take in one frame, if it comes soon. Whatever else comes is left to the thread."""
        self._arrivals.poll(_OWN_REPLY_MS)
        if self.closed:  # a signal handler has forked, and this is the child
            raise self.gone()
        try:
            frame = self._dealer.recv(_NOBLOCK)
        except zmq.Again:
            return
        if frame:
            self._take_in(frame)

    def _send_handles(self, request_id: str, fds: Sequence[int], timeout: float) -> None:
        try:
            handles.send(self._side, codec.encode(Tagged(request_id)), fds, timeout)
        except (ConnectionError, BlockingIOError):
            raise self.gone() from None
        except OSError:
            raise handles.out_of_fds("this process") from None

    def _send(self, envelope: Envelope, fields: dict[str, Any]) -> None:
        # Every message carries the releases that are due, so a call sees the effect of every
        # earlier `del`. They leave the queue only once sent, and the daemon ignores a repeat.
        envelope.release = list(self._releases.ids.copy())
        frame = codec.encode(fields | codec.fields_of(envelope))
        if len(frame) > MAX_MESSAGE_BYTES:  # ZeroMQ would hang up without a word
            raise InvalidRequestError(
                f"the request takes {format_size(len(frame))}, "
                f"over the limit of {format_size(MAX_MESSAGE_BYTES)}"
            )
        try:
            self._dealer.send(frame, _NOBLOCK)
        except zmq.Again:
            self.stop()
            raise self.gone() from None
        for _ in envelope.release:
            self._releases.ids.popleft()

    def cancel(self, request_id: str, *, release: bool = True) -> None:
        """Give up on a request, and on any lease that it has taken or will take."""
        self._calls.pop(request_id, None)
        if release:
            self._releases.ids.append(request_id)
        self._releases.ring()

    def stop(self) -> None:
        """Hang up, which ends every lease. Takes no lock, so a finalizer may call it."""
        self._stopping = True
        self._releases.ring()

    def join(self, timeout: float = -1) -> None:
        """Wait until the channel has closed its sockets."""
        if self._ended or not self._started or self._reader == unpatched.get_ident():
            return  # garbage collection can make the reading thread itself close a client
        if self._running.acquire(timeout=timeout):
            self._running.release()

    def abandon(self) -> None:
        """In a forked child: leave the parent's sockets alone, but do not keep its end open."""
        self.closed = True
        self._ended = True  # its thread is not in this process
        self._side.close()
        self._watched.close()
        for call in self._calls.values():
            call.handles.clear()

    def is_interrupted_here(self) -> bool:
        """Whether the calling thread is in the middle of this channel's own work.

        That happens when a finalizer or a signal handler makes a call. The channel cannot serve
        such a call, since its work goes on only when the call has returned.
        """
        return self._lock._is_owned() or self._reader == unpatched.get_ident()  # type: ignore[attr-defined]

    def has_hung_up(self) -> bool:
        """Whether the daemon has gone, even if the reading thread has not yet run to see it."""
        watch = unpatched.poll()  # threads cannot share one
        watch.register(self._side_fd, select.POLLRDHUP)
        # `closed` comes last, since by then the fd's number may be another file's.
        return bool(watch.poll(0)) or self.closed

    def gone(self) -> ShmTensorError:
        """The error for a call that this channel will never answer."""
        if self._failure:
            return ShmTensorError(
                f"the thread that reads replies in this process failed with {self._failure!r}; "
                "the next call starts a new one"
            )
        return CutOff(f"the daemon at {self.path} went away")

    def _readable(self) -> bool:
        return bool(self._dealer.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _run(self) -> None:
        """The reading thread: it delivers replies, and sends the releases that no request took."""
        if not self._first_reader.acquire(blocking=False):
            return
        self._reader = unpatched.get_ident()
        side = self._side_fd
        bell = self._releases.bell
        muted = False  # while the channel is busy, releases do not wake this thread
        answered: list[Call] = []
        try:
            self._watched.register(bell, select.EPOLLIN)
            self._watched.register(side, select.EPOLLRDHUP)  # a hang-up; fds come with replies
            self._releases.mute(False)
            self._releases.ring()
            while not self._stopping:
                ready = dict(self._watched.poll(_BUSY_MS / 1000 if muted else None, 3))
                if not ready and time.monotonic() - self._last_sent < _BUSY_MS / 1000:
                    continue
                if bell in ready:
                    os.eventfd_read(bell)
                with self._lock:
                    if self._left_unfinished:
                        self._finish_for_caller()
                    if side in ready:
                        self._stopping = True
                    if time.monotonic() - self._last_sent >= _BUSY_MS / 1000:
                        self._streak = 0
                    if muted != (self._streak >= _BUSY_STREAK):
                        muted = not muted
                        self._releases.mute(muted)
                    if self._releases.ids and not (muted or self._stopping):
                        self._send(Envelope(self._token, RELEASE), {})
                    self._receive_replies(answered)
                # Wake the callers last. Woken earlier, they would only wait for us to give up
                # the GIL.
                while answered:
                    answered.pop().done()
        except DaemonUnavailableError:
            pass
        except Exception as error:
            self._failure = error.with_traceback(None)
        finally:
            try:
                for call in answered:
                    call.done()
                self._close()
            finally:
                self._ended = True
                self._reader = None  # a later thread may get the same id
                self._running.release()

    def _finish_for_caller(self) -> None:
        """Take the reading back from a caller that has raised, or has found more than its reply."""
        self._left_unfinished = False
        self._watched.modify(self._dealer_fd, select.EPOLLIN)
        while self._receive_handles():  # it may have lost the reply that tells of these
            pass

    def _receive_replies(self, answered: list[Call]) -> None:
        """Fill in each call whose reply has come, and add it to `answered`."""
        while self._readable():
            frame = self._dealer.recv(_NOBLOCK)
            call = self._take_in(frame) if frame else None
            if call:
                answered.append(call)

    def _take_in(self, frame: bytes) -> Call | None:
        """Act on a reply or an event. Returns the call that it has filled in, if any."""
        header = codec.decode(frame, Reply)
        if header.id is None:
            self._on_event(codec.decode(frame, Event))
            return None
        call = self._calls.get(header.id)
        expected = header.handles or 0
        # The fds of a cancelled or failed request must be read too, and are closed at once.
        # The daemon stops sending fds to a client that leaves many of them unread.
        while call is None or header.error or len(call.handles) < expected:
            if not self._receive_handles():
                break
        call = self._calls.pop(header.id, None)  # its caller may have cancelled it meanwhile
        if call:
            if len(call.handles) < expected:
                call.handles.clear()
                header = Reply.of_error(handles.out_of_fds("this process"))
            call.frame = frame
            call.header = header  # last, since this is what the caller waits for
        return call

    def _receive_handles(self) -> bool:
        """One packet, if one waits. A reply's packets were sent before it."""
        packet = handles.receive(self._side)
        if not (packet and packet.data):
            return False
        call = self._calls.get(codec.decode(packet.data, Tagged).id)
        if call:
            call.handles += packet.handles
        return True

    def _close(self) -> None:
        with self._lock:
            self.closed = True
            for call in self._calls.copy().values():
                call.cut_off = True
                call.done()
            self._calls.clear()
            self._side.shutdown(socket.SHUT_RDWR)  # hangs up even if a forked child has a copy
            self._side.close()
            self._watched.close()
            self._context.destroy(linger=0)
            self._folder.close()
        self._on_close()
