"""The commands. Exit status: 0 done, 1 failed (with one line on stderr), 2 wrong usage."""

import contextlib
import sys
import time
from dataclasses import asdict
from typing import Annotated

import typer

import shmtensor
from shmtensor.transport import address as addresses
from shmtensor_ctl import checkpoints, reports
from shmtensor_ctl.arguments import Daemon, Json, Name, Pattern, daemon_of
from shmtensor_ctl.output import print_json, printable

app = typer.Typer(
    help="Look at a shmtensor daemon, and manage its entries.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def options(
    context: typer.Context,
    address: Annotated[
        str | None,
        typer.Option(metavar="DIR", help=f"The daemon's runtime folder, or ${addresses.VARIABLE}."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, metavar="SECONDS", help="How long an answer may take.")
    ] = 10.0,
) -> None:
    context.obj = Daemon(address, timeout)


@app.command("list")
def list_entries(
    context: typer.Context,
    pattern: Pattern = "*",
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Add retired, pending and unnamed versions.")
    ] = False,
    json: Json = False,
) -> None:
    """List the entries."""
    entries = daemon_of(context).client().list(pattern, all=everything)
    if json:
        print_json([asdict(entry) for entry in entries])
    else:
        reports.entries(entries, with_state=everything)


@app.command()
def info(
    context: typer.Context,
    name: Name,
    version: Annotated[int | None, typer.Option(min=1, help="A retired version.")] = None,
    json: Json = False,
) -> None:
    """Describe one entry, and who holds it."""
    entry = daemon_of(context).client().info(name, version=version)
    print_json(asdict(entry)) if json else reports.entry(entry)


@app.command()
def leases(context: typer.Context, pattern: Pattern = "*", json: Json = False) -> None:
    """List who holds what."""
    entries = daemon_of(context).client().list(pattern, all=True)
    if json:
        print_json(
            [
                {"name": entry.name, "version": entry.version, "state": entry.state}
                | asdict(holder)
                for entry in entries
                for holder in entry.holders
            ]
        )
    else:
        reports.leases(entries)


@app.command()
def stats(context: typer.Context, json: Json = False) -> None:
    """Show the daemon's totals."""
    totals = daemon_of(context).client().stats()
    print_json(asdict(totals)) if json else reports.stats(totals)


app.command()(checkpoints.load)
app.command()(checkpoints.export)
app.command()(checkpoints.inspect)


@app.command()
def rm(
    context: typer.Context, names: Annotated[list[str], typer.Argument(metavar="NAME...")]
) -> None:
    """Delete entries, and say who still holds their memory."""
    client, missing = daemon_of(context).client(), []
    for name in dict.fromkeys(names):
        try:
            deleted = client.delete(name)
        except shmtensor.NotFoundError as error:
            missing.append(str(error))
            continue
        older = [entry for entry in client.list(all=True) if entry.name == name]
        reports.deleted(deleted, [entry for entry in older if entry.state == "retired"])
    if missing:
        raise shmtensor.NotFoundError("; ".join(missing))


@app.command()
def wait(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Without one, wait for the daemon.")
    ] = None,
    min_version: Annotated[int | None, typer.Option(min=1, help="Wait for this version.")] = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Fail after this long.")
    ] = float("inf"),
    json: Json = False,
) -> None:
    """Wait until the daemon is up and has an entry."""
    deadline = time.monotonic() + timeout
    client = daemon_of(context).client(patience=timeout)
    if name is None:
        if json:
            print_json(asdict(client.stats()))
        return
    entry = client.info(name, min_version=min_version, wait=max(deadline - time.monotonic(), 0))
    print_json(asdict(entry)) if json else reports.entries([entry], with_state=False)


@app.command()
def shutdown(context: typer.Context) -> None:
    """Stop the daemon. Tensors that processes hold stay valid."""
    daemon = daemon_of(context)
    connection = daemon.connection()
    channel = connection.open()
    with contextlib.suppress(shmtensor.DaemonUnavailableError):  # it may hang up before it answers
        connection.call("shutdown", {})
    channel.join(daemon.timeout)  # it hangs up last of all, when its folder is free again
    if not channel.closed:
        raise shmtensor.DaemonUnavailableError(f"the daemon did not stop in {daemon.timeout:g} s")
    print("The daemon has stopped.")


def main() -> None:
    try:
        app(prog_name="shmtensor-ctl")
    except shmtensor.ShmTensorError as error:
        sys.exit(f"shmtensor-ctl: {printable(str(error))}")
