"""The daemon's side of its keepers: one process per GPU, from first use until it holds nothing."""

import contextlib
import logging
import os
import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable

from shmtensor._wire import codec
from shmtensor.errors import DeviceError
from shmtensord.backends.keeper_files import KeeperFiles
from shmtensord.backends.keeper_messages import KeeperAnswer, KeeperOrder

log = logging.getLogger("shmtensord")

_MAX_KEEPERS = 32
_EXIT_SECONDS = 10

OnAnswer = Callable[[KeeperAnswer], None]


class KeeperProcess:
    """A running keeper. It answers in order, so each answer is for the oldest of `unanswered`."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.segments: set[str] = set()
        self.leases: set[str] = set()
        self.unsent: deque[bytes] = deque()
        self.unanswered: deque[OnAnswer | None] = deque()
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        # torch shares its "expandable segments" through pidfd_getfd, which containers deny.
        allocator = "backend:native,expandable_segments:False"
        settings = {
            "CUDA_VISIBLE_DEVICES": device.removeprefix("cuda:"),
            "PYTORCH_CUDA_ALLOC_CONF": allocator,
            "PYTORCH_ALLOC_CONF": allocator,
        }
        inherited = {k: v for k, v in os.environ.items() if k != "PYTORCH_NO_CUDA_MEMORY_CACHING"}
        command = [sys.executable, "-P", "-m", "shmtensord.backends.keeper"]
        with theirs:
            self.process = subprocess.Popen(
                [*command, device, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=inherited | settings,
            )
        self.files = KeeperFiles(self.process.pid)

    def ask(self, order: KeeperOrder, on_answer: OnAnswer | None = None) -> None:
        """Send an order without waiting. `on_answer` is called later, from the daemon's loop."""
        self.unsent.append(codec.encode(order))
        self.unanswered.append(on_answer)
        self.flush()

    def flush(self) -> None:
        # If its socket is full, we go on when its next answer arrives. If it has died, the loop
        # will see the hang-up.
        with contextlib.suppress(OSError):
            while self.unsent:
                self.socket.send(self.unsent[0], socket.MSG_NOSIGNAL)
                self.unsent.popleft()


class Keepers(dict[str, KeeperProcess]):
    """Those that are running, by their device."""

    def __init__(self, epoll: select.epoll, on_death: Callable[[str], None]) -> None:
        self._epoll = epoll
        self._on_death = on_death
        self._leaving: dict[KeeperProcess, float] = {}  # and when to kill it

    def on_ready(self, fd: int) -> None:
        """Read a keeper's answers. If it has hung up, fail all that it still owed."""
        for keeper in [each for each in self.values() if each.socket.fileno() == fd]:
            try:
                while data := keeper.socket.recv(1 << 16):
                    on_answer = keeper.unanswered.popleft()
                    if on_answer:
                        on_answer(codec.decode(data, KeeperAnswer))
            except BlockingIOError:
                keeper.flush()
                return
            except OSError:
                pass
            log.error("the keeper of %s died, and its cuda_ipc entries are lost", keeper.device)
            self._dismiss(keeper)
            self._on_death(keeper.device)
            failure = DeviceError(f"the keeper of {keeper.device} died; see the daemon's log")
            for on_answer in filter(None, keeper.unanswered):
                on_answer(KeeperAnswer.of_error(failure))

    def tick(self) -> None:
        """Dismiss the keepers that hold nothing, and reap or kill those dismissed earlier."""
        for keeper in list(self.values()):
            if not keeper.segments and not keeper.unanswered:
                self._dismiss(keeper)
        for keeper, deadline in list(self._leaving.items()):
            process = keeper.process
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                keeper.files.remove()  # if it was killed, it has left them
                process.wait()
                del self._leaving[keeper]
            elif time.monotonic() > deadline:
                os.kill(process.pid, 9)

    def close(self) -> None:
        for keeper in list(self.values()):
            self._dismiss(keeper)
        while self._leaving:
            time.sleep(0.01)
            self.tick()

    def start(self, device: str) -> KeeperProcess:
        if len(self) + len(self._leaving) >= _MAX_KEEPERS:
            raise DeviceError(f"the daemon runs at most {_MAX_KEEPERS} keepers; try again")
        try:
            keeper = self[device] = KeeperProcess(device)
        except OSError as error:
            raise DeviceError(f"the daemon cannot start a keeper for {device}: {error}") from None
        self._epoll.register(keeper.socket, select.EPOLLIN)
        return keeper

    def _dismiss(self, keeper: KeeperProcess) -> None:
        """Hang up, which is a keeper's signal to exit."""
        del self[keeper.device]
        self._epoll.unregister(keeper.socket)
        keeper.socket.close()
        self._leaving[keeper] = time.monotonic() + _EXIT_SECONDS
