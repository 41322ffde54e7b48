"""The commands that stop or restart the daemon, and wait for that to be done.

Each asks the daemon with a request, which any admin may send from any container. A daemon of
another protocol, as after an upgrade, would not understand that. It gets a signal instead.
"""

import contextlib
import signal
import time
from collections.abc import Callable

import psutil
import typer

import shmtensor
from shmtensor._session.connection import Connection
from shmtensor._wire.commands import CountEntries, Shutdown
from shmtensor._wire.greeting import PROTOCOL, OtherProtocolError
from shmtensor_ctl import serving_process
from shmtensor_ctl.arguments import Daemon, daemon_of

_NOT_RESTARTED = "has not restarted; see its log"


def shutdown(context: typer.Context) -> None:
    """Stop the daemon. Tensors that processes hold stay valid, except those of cuda_ipc."""
    daemon = daemon_of(context)
    news = ""
    try:
        connection = daemon.connection()
        news = _what_ends(connection)  # first, since it may hang up before it answers a shutdown
        has_stopped = _stop_by_request(daemon, connection)
    except OtherProtocolError:
        has_stopped = _end_by_signal(daemon, signal.SIGTERM)
    if not has_stopped:
        raise shmtensor.DaemonUnavailableError(f"the daemon did not stop in {daemon.timeout:g} s")
    print(f"The daemon has stopped.{news}")


def _what_ends(connection: Connection) -> str:
    count = connection.call(CountEntries()).reply
    ended = f" It ended {count.ending} {'entry' if count.ending == 1 else 'entries'}"
    return f"{ended}, and left {count.lasting} for the next one." if count.lasting else f"{ended}."


def _stop_by_request(daemon: Daemon, connection: Connection) -> bool:
    channel = connection.open()
    with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may hang up before it answers
        connection.call(Shutdown())
    # Closing its connections is the last thing that the daemon does. Once ours is closed, a new
    # daemon can start in the same folder.
    channel.join(daemon.timeout)
    return channel.closed


def _end_by_signal(daemon: Daemon, number: signal.Signals) -> bool:
    """SIGTERM is a full stop, and SIGKILL a restart. Returns whether the process ended in time."""
    process = serving_process.find(daemon.path, daemon.timeout)
    try:
        if number == signal.SIGKILL:
            serving_process.require_restarter(process, daemon.path, daemon.timeout)
        process.send_signal(number)
        process.wait(daemon.timeout)
    except psutil.TimeoutExpired:
        return False
    except psutil.AccessDenied:
        raise shmtensor.AccessDeniedError(
            f"you may not signal the daemon (pid {process.pid}); run this command as its own user"
        ) from None
    except (psutil.NoSuchProcess, FileNotFoundError):
        raise shmtensor.DaemonUnavailableError(
            "the serving process has just ended by itself; try again"
        ) from None
    return True


def restart(context: typer.Context) -> None:
    """Replace the serving process, as after an upgrade. All but cuda_ipc entries stay."""
    daemon = daemon_of(context)
    try:
        pid = _restart(daemon)
    except OtherProtocolError as error:
        news = f"has restarted, and speaks protocol {error.daemon_protocol}"
        if error.daemon_protocol < PROTOCOL:
            raise shmtensor.ShmTensorError(
                f"the daemon {news}, not {PROTOCOL}, since it runs from another installation than "
                "this command; upgrade shmtensor there too, and restart it again"
            ) from None
        print(f"The daemon {news}. To use it, upgrade the shmtensor of this command.")
    else:
        print(f"The daemon has restarted, with pid {pid}.")


def _restart(daemon: Daemon) -> int:
    """Returns the new pid. An `OtherProtocolError` from here is about the new serving process."""
    try:
        client = daemon.client()
        old = client.stats().pid
    except OtherProtocolError:
        return _restart_by_signal(daemon)
    deadline = time.monotonic() + daemon.timeout
    with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may hang up before it answers
        client.connection.call(Shutdown(restart=True))
    return await_stats(client, lambda now: now.pid != old, deadline, _NOT_RESTARTED).pid


def _restart_by_signal(daemon: Daemon) -> int:
    if _end_by_signal(daemon, signal.SIGKILL):
        with contextlib.suppress(shmtensor.DaemonUnavailableError):
            return daemon.client().stats().pid  # the manager's socket holds us until one serves
    raise shmtensor.DaemonUnavailableError(f"the time is up, and the daemon {_NOT_RESTARTED}")


def await_stats(
    client: shmtensor.Client,
    wanted: Callable[[shmtensor.Stats], bool],
    deadline: float,
    otherwise: str,
) -> shmtensor.Stats:
    """Ask until the stats are as `wanted`. At the deadline, the error ends with `otherwise`."""
    while True:
        with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may be restarting
            client.connection.open(patience=0)
            totals = client.stats()
            if wanted(totals):
                return totals
        if time.monotonic() > deadline:
            raise shmtensor.DaemonUnavailableError(f"the time is up, and the daemon {otherwise}")
        time.sleep(0.05)
