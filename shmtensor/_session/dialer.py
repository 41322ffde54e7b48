"""Keeps a channel to a daemon open: at first, after a fork, and after the daemon has restarted."""

import contextlib
import time
import weakref
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shmtensor._os import limits, unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session import forks, launch
from shmtensor._session.channel import Channel
from shmtensor._session.ledger import Ledger
from shmtensor._session.waiters import InThread, Waiter, finish
from shmtensor.errors import AccessDeniedError, DaemonUnavailableError, ShmTensorError

# In a forked child, the parent's channels. Collecting one would touch the parent's sockets.
_inherited: list[Channel] = []
_RETRIES = 3  # of a greeting that the daemon has cut off


class Settings(NamedTuple):
    """The arguments of `connect`."""

    path: Path
    timeout: float
    label: str | None


class Dialer:
    """Has at most one open channel, and the ledger that outlasts each of them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._reset()

    def _reset(self) -> None:
        self.channel: Channel | None = None
        self.ledger = Ledger()
        self._lock = unpatched.RLock()  # held while dialling
        self._is_dialling = False

    def reset_after_fork(self) -> None:
        """The inherited sockets and leases are still the parent's, so the child starts afresh."""
        if self.channel:
            self.channel.abandon()
            _inherited.append(self.channel)
        self.ledger.releases.abandon()
        self._reset()

    def open(self, *, patience: float | None = None, start: bool = False) -> Channel:
        """The live channel, waiting up to `patience` (by default, the timeout) for a daemon.

        Only `connect` may `start` one: replacing a daemon that died would hide its entries' loss.
        """
        forks.notice()
        return self._live() or finish(
            self._open(InThread(), self.settings.timeout, patience, start)
        )

    def is_interrupted_here(self) -> bool:
        """Whether a finalizer or a signal handler is running in the middle of our own work."""
        dialling: bool = self._lock._is_owned()  # type: ignore[attr-defined]
        return dialling or bool(self.channel and self.channel.is_interrupted_here())

    def _live(self) -> Channel | None:
        """The channel, if it is open and has been told all that the ledger has."""
        channel = self.channel
        return channel if channel and channel.resumed and not channel.closed else None

    async def _open(
        self, waiter: Waiter, timeout: float, patience: float | None, start: bool = False
    ) -> Channel:
        """Dial until a daemon answers. If one refuses us, raise at once, and start no other.

        Without `patience`, all of this takes at most `timeout`. With it, each attempt does.
        """
        path = self.settings.path
        pause = 0.002
        deadline = time.monotonic() + (timeout if patience is None else patience)
        while True:
            channel = self._live()
            if channel:
                return channel
            left = deadline - time.monotonic()
            # While another caller is dialling, just wait. In an event loop, each attempt of our
            # own would tie up one of the executor's few threads.
            if self._is_dialling and left <= 0 and patience is None:
                raise self._no_answer()
            if not self._is_dialling or left <= 0:
                dial = partial(self._dial, max(left, 0.05) if patience is None else timeout)
                channel = await waiter.aside(dial)
                if channel:
                    return channel
                left = deadline - time.monotonic()
                if left < 0:
                    raise DaemonUnavailableError(
                        f"no daemon is running at {path}; "
                        f"start one with 'shmtensord --address {path}'"
                    )
                if start:
                    launch.start_daemon(path, left)
            await waiter.wait(pause)
            pause = min(pause * 2, 0.05)

    def _dial(self, seconds: float, retries: int = _RETRIES) -> Channel | None:
        """One attempt. None if no daemon is there."""
        path = self.settings.path
        try:
            with self._lock:
                try:
                    self._is_dialling = True
                    return self._resumed_channel(seconds)
                finally:
                    self._is_dialling = False
        except TimeoutError:
            raise self._no_answer() from None
        except PermissionError:
            raise AccessDeniedError(
                f"the daemon at {path} is not open to you; its 'users' setting, or its "
                "sockets' group, says who may connect"
            ) from None
        except (ConnectionResetError, BrokenPipeError):
            # It crashed as it greeted us. Its supervisor still listens, and starts another.
            return self._dial(seconds, retries - 1) if retries else None
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            return None
        except (OSError, RuntimeError) as error:  # the second, if no thread can be started
            limits.refuse(error)
            raise DaemonUnavailableError(
                f"this process cannot connect to {path}: {error}; check its limits"
            ) from error

    def _resumed_channel(self, seconds: float) -> Channel:
        path, _, label = self.settings
        ledger = self.ledger
        if self.channel is None or self.channel.closed:
            # libzmq aborts the whole process if it cannot start its two threads.
            limits.require_room_for_threads(3)  # the third is ours
            # Weakly, or the channel's thread would keep us alive, and we never hang up.
            on_close = partial(_after_close, weakref.ref(self))
            self.channel = Channel(path, label, seconds, ledger.releases, ledger.on_event, on_close)
        self.channel.start()
        if not self.channel.resumed:
            ledger.resume(self.channel, ledger.held())
            for notice in ledger.notices:
                notice.post(self.channel)
            self.channel.resumed = True
        return self.channel

    def _no_answer(self) -> DaemonUnavailableError:
        path, timeout, _ = self.settings
        return DaemonUnavailableError(f"the daemon at {path} did not answer within {timeout:g} s")

    def __del__(self) -> None:
        if self.channel and not self.channel.closed:
            self.channel.stop()


def _after_close(reference: weakref.ref[Dialer]) -> None:
    """Runs in a channel's thread, once that channel has closed."""
    dialer = reference()
    if dialer and dialer.ledger.held():
        dialer.ledger.on_daemon_gone()
        start_thread(_redial, (reference,))


def _redial(reference: weakref.ref[Dialer]) -> None:
    """Reconnect in the background for as long as there are leases.

    A process that only computes makes no call, and its memory must still count as held. A
    refusal does not end the attempts, which slow to one a second: a daemon that is full, or that
    speaks another protocol, may be restarted as one that admits us.
    """
    pause = 0.01
    while True:
        dialer = reference()
        if not (dialer and dialer.ledger.held()):
            return
        with contextlib.suppress(ShmTensorError):
            dialer.open(patience=0)
            return
        del dialer  # or this thread would keep the connection alive
        pause = min(pause * 2, 1)
        unpatched.sleep(pause)
