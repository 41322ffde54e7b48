"""The two sockets to one daemon process, and the thread that reads them.

Callers send their own requests, under a lock. Only the thread receives, so an interrupt in a
caller can never lose a reply or an fd, and a waiting caller holds up no other.
"""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shmtensor._os import handles
from shmtensor._os.finalizer import start_thread
from shmtensor._os.handles import Handle
from shmtensor._session.releases import Releases
from shmtensor._wire import address, protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import DaemonUnavailableError, InvalidRequestError
from shmtensor.sizes import format_size

_EVENTS, _POLLIN, _NOBLOCK = 15, 1, 1  # ZeroMQ's, which its ABI fixes
# After this many requests in a row, each this soon after the last, a release waits that long for
# the next request to carry it. A message of its own would add a third to the cost of a `get`.
_BUSY_STREAK, _BUSY_MS = 16, 1


class CutOff(DaemonUnavailableError):
    """The serving process ended during a request, which it may or may not have carried out."""


@dataclass(slots=True)
class Call:
    """A request under way. The channel's thread fills it in, then calls `done`."""

    done: Callable[[], object]
    reply: Message = field(default_factory=dict)
    handles: list[Handle] = field(default_factory=list)
    cut_off: bool = False


class Channel:
    def __init__(
        self,
        path: Path,
        label: str | None,
        timeout: float,
        releases: Releases,
        on_event: Callable[[Message], None],
    ) -> None:
        """Raises OSError if no daemon answers."""
        self.path = path
        self.closed = self.resumed = False
        self._on_event = on_event
        self._lock = threading.Lock()
        self._calls: dict[str, Call] = {}
        self._releases = releases
        self._stopping = False
        self._streak, self._last_sent = 0, 0.0
        self._reader: int | None = None  # its thread's id
        self._first_reader = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()
        self._started = self._ended = False
        self._folder = address.open_folder(path, as_guest=True)
        self._side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            # Read first: a pause before the answer must not make every request look late.
            before = time.monotonic()
            welcome = self._greet(label, timeout)
            self._token: str = welcome["token"]
            self._clock_offset: float = welcome["clock"] - before
            self._open_dealer()
        except BaseException:
            self._side.close()
            raise

    def start(self) -> None:
        """Apart from `__init__`, and safe to repeat, so that Ctrl-C cannot orphan a thread."""
        if not self._started:
            start_thread(self._run, ())
            self._started = True

    def _greet(self, label: str | None, timeout: float) -> Message:
        hello = {"protocol": protocol.VERSION, "label": label, "hostname": socket.gethostname()}
        self._side.settimeout(timeout)
        self._side.connect(address.inside(self._folder, address.SIDE_SOCKET))
        self._side.send(protocol.encode(hello), socket.MSG_NOSIGNAL)
        if not (data := self._side.recv(4096)):
            raise ConnectionResetError("the daemon hung up")
        self._side.setblocking(False)
        welcome = protocol.decode(data)
        protocol.raise_if_error(welcome)
        return welcome

    def _open_dealer(self) -> None:
        import zmq  # late, since the daemon's supervisor imports this package and must stay small

        self._would_block = zmq.Again
        try:
            # A context of our own: one inherited through a fork would hang.
            self._context = zmq.Context()
            self._dealer = self._context.socket(zmq.DEALER)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        self._dealer.linger = 0
        self._dealer.hwm = 0
        self._dealer.reconnect_ivl = -1  # or a request would be delivered to a later daemon
        self._dealer.connect(f"ipc://{address.inside(self._folder, address.REQUEST_SOCKET)}")

    def submit(self, request: Message, call: Call, timeout: float, fds: Sequence[int] = ()) -> None:
        """Send a request that the daemon must not begin later than `timeout` from now."""
        now = time.monotonic()
        with self._lock:
            if self.closed:
                raise self.gone()
            self._streak = self._streak + 1 if now - self._last_sent < _BUSY_MS / 1000 else 0
            self._last_sent = now
            self._calls[request["id"]] = call
            try:
                if fds:
                    self._send_handles(request["id"], fds, timeout)
                request["expires"] = now + timeout + self._clock_offset
                self._send(request)
            finally:
                # ZeroMQ's fd is edge-triggered, and a send can swallow a reply's edge.
                if self._readable():
                    self._releases.ring()

    def _send_handles(self, request_id: str, fds: Sequence[int], timeout: float) -> None:
        self._side.settimeout(timeout)
        try:
            handles.send(self._side, request_id, fds)
        except (ConnectionError, TimeoutError):
            raise self.gone() from None
        except OSError:
            raise handles.out_of_fds("this process") from None
        finally:
            self._side.setblocking(False)

    def _send(self, request: Message) -> None:
        # Releases ride ahead of the request, so a call sees the effect of every earlier `del`.
        # They leave the queue only once sent; the daemon ignores a repeat.
        releases = request["release"] = list(self._releases.ids.copy())
        request["token"] = self._token
        frame = protocol.encode(request)
        if len(frame) > protocol.MAX_MESSAGE_BYTES:  # ZeroMQ would hang up without a word
            raise InvalidRequestError(
                f"the request takes {format_size(len(frame))}, "
                f"over the limit of {format_size(protocol.MAX_MESSAGE_BYTES)}"
            )
        try:
            self._dealer.send(frame, _NOBLOCK)
        except self._would_block:
            self.stop()
            raise self.gone() from None
        for _ in releases:
            self._releases.ids.popleft()

    def cancel(self, request_id: str) -> None:
        """Give up on a request, and on any lease that it has taken or will take."""
        self._calls.pop(request_id, None)
        self._releases.add(request_id)

    def stop(self) -> None:
        """Hang up, which ends every lease. Takes no lock, so a finalizer may call it."""
        self._stopping = True
        self._releases.ring()

    def join(self, timeout: float = -1) -> None:
        """Wait until the channel has closed its sockets."""
        if self._ended or not self._started or self._reader == threading.get_ident():
            return  # a collection may run in any thread
        if self._running.acquire(timeout=timeout):
            self._running.release()

    def abandon(self) -> None:
        """In a forked child: leave the parent's sockets alone, but do not keep its end open."""
        self.closed = True
        self._side.close()

    def gone(self) -> CutOff:
        return CutOff(f"the daemon at {self.path} went away")

    def _readable(self) -> bool:
        return bool(self._dealer.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _run(self) -> None:
        if not self._first_reader.acquire(blocking=False):
            return
        self._reader = threading.get_ident()
        poller = select.poll()
        side, bell = self._side.fileno(), self._releases.bell
        poller.register(self._dealer.fileno(), select.POLLIN)
        poller.register(bell, select.POLLIN)
        poller.register(side, select.POLLRDHUP)  # its fds are read along with their reply
        muted = False
        answered: list[Call] = []
        try:
            self._releases.mute(False)
            self._releases.ring()
            while not self._stopping:
                ready = dict(poller.poll(_BUSY_MS if muted else None))
                if bell in ready:
                    os.eventfd_read(bell)
                with self._lock:
                    if side in ready:
                        self._stopping = True
                    if time.monotonic() - self._last_sent >= _BUSY_MS / 1000:
                        self._streak = 0
                    if muted != (self._streak >= _BUSY_STREAK):
                        self._releases.mute(muted := not muted)
                    if self._releases.ids and not (muted or self._stopping):
                        self._send({"op": "release"})
                    self._receive_replies(answered)
                # Last, or the callers would wake only to wait for this thread to give up the GIL.
                while answered:
                    answered.pop().done()
        except DaemonUnavailableError:
            pass
        finally:
            try:
                for call in answered:
                    call.done()
                self._close()
            finally:
                self._ended = True
                self._running.release()

    def _receive_replies(self, answered: list[Call]) -> None:
        while self._readable():
            reply = protocol.decode(self._dealer.recv(_NOBLOCK))
            if "event" in reply:
                self._on_event(reply)
                continue
            call, expected = self._calls.get(reply["id"]), reply.get("handles", 0)
            # Also those that no one wants now: the daemon sends no more while many are unread.
            while call is None or "error" in reply or len(call.handles) < expected:
                if not self._receive_handles():
                    break
            if call and len(call.handles) < expected:
                call.handles.clear()
                reply |= protocol.encode_error(handles.out_of_fds("this process"))
            if call := self._calls.pop(reply["id"], None):
                call.reply = reply
                answered.append(call)

    def _receive_handles(self) -> bool:
        """One packet, if one waits. A reply's packets were sent before it."""
        packet = handles.receive(self._side)
        if not (packet and packet.data):
            return False
        if call := self._calls.get(protocol.decode(packet.data)["id"]):
            call.handles += packet.handles
        return True

    def _close(self) -> None:
        with self._lock:
            self.closed = True
            for call in self._calls.copy().values():
                call.cut_off = True
                call.done()
            self._calls.clear()
            self._side.shutdown(socket.SHUT_RDWR)  # reaches the daemon past any inherited copy
            self._side.close()
            self._context.destroy(linger=0)
            self._folder.close()
        self._on_event({"event": "closed", "releases": self._releases})
