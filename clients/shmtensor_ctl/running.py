"""The command `run`, which replaces this process with the user's program.

The program is not edited or wrapped. It finds startup/sitecustomize.py on its PYTHONPATH, which
Python imports before anything else, in the program and in each process below it.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from shmtensor._os.terminal import printable
from shmtensor._run.options import RunOptions
from shmtensor._wire import address as addresses
from shmtensor_ctl.arguments import daemon_of

_STARTUP = Path(__file__).resolve().with_name("startup")


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="With its arguments.")],
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Share parameters on GPUs too, read-only.")
    ] = False,
    require: Annotated[
        bool, typer.Option("--require", help="Raise an error in place of a private copy.")
    ] = False,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="Wait so long for a daemon that starts late.")
    ] = 0,
) -> None:
    """Run a program, and share the weights of its PyTorch models."""
    if not wait >= 0:
        raise typer.BadParameter("it is a number of seconds, from 0 up", param_hint="--wait")
    paths = [str(_STARTUP), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    RunOptions(gpu, require, wait).pass_on()
    daemon = daemon_of(context)
    if daemon.address:
        os.environ[addresses.VARIABLE] = str(daemon.path)
    # The program would inherit the ignoring of these signals.
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0] or "''", command)
    except OSError as error:
        print(
            printable(f"shmtensor-ctl: cannot run {command[0]!r}: {error.strerror}"),
            file=sys.stderr,
        )
        status = 127 if isinstance(error, FileNotFoundError) else 126  # as shells do
        raise typer.Exit(status) from None
