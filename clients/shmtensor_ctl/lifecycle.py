"""The commands that stop or restart the daemon, and wait for that to be done."""

import contextlib
import time
from collections.abc import Callable

import typer

import shmtensor
from shmtensor._wire.commands import Shutdown
from shmtensor_ctl.arguments import daemon_of


def shutdown(context: typer.Context) -> None:
    """Stop the daemon. Tensors that processes hold stay valid."""
    daemon = daemon_of(context)
    connection = daemon.connection()
    channel = connection.open()
    with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may hang up before it answers
        connection.call(Shutdown())
    # Closing its connections is the last thing that the daemon does. Once ours is closed, a new
    # daemon can start in the same folder.
    channel.join(daemon.timeout)
    if not channel.closed:
        raise shmtensor.DaemonUnavailableError(f"the daemon did not stop in {daemon.timeout:g} s")
    print("The daemon has stopped.")


def restart(context: typer.Context) -> None:
    """Replace the serving process, as after an upgrade. Entries in host memory stay."""
    daemon = daemon_of(context)
    client = daemon.client()
    old, deadline = client.stats().pid, time.monotonic() + daemon.timeout
    with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may hang up before it answers
        client.connection.call(Shutdown(restart=True))
    new = await_stats(
        client, lambda now: now.pid != old, deadline, "has not restarted; see its log"
    )
    print(f"The daemon has restarted, with pid {new.pid}.")


def await_stats(
    client: shmtensor.Client,
    wanted: Callable[[shmtensor.Stats], bool],
    deadline: float,
    otherwise: str,
) -> shmtensor.Stats:
    while True:
        with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may be restarting
            client.connection.open(patience=0)
            if wanted(totals := client.stats()):
                return totals
        if time.monotonic() > deadline:
            raise shmtensor.DaemonUnavailableError(f"the time is up, and the daemon {otherwise}")
        time.sleep(0.05)
