"""The commands. Exit status: 0 done, 1 failed (with one line on stderr), 2 wrong usage."""

import contextlib
import glob
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import shmtensor
from shmtensor._os.terminal import printable
from shmtensor._wire import address as addresses
from shmtensor_ctl import (
    checkpoints,
    idle_entries,
    lifecycle,
    reports,
    rollouts,
    running,
    stragglers,
    weights,
)
from shmtensor_ctl.arguments import (
    Daemon,
    Json,
    Name,
    Owner,
    Pattern,
    Version,
    complete_name,
    daemon_of,
    parse_age,
)
from shmtensor_ctl.doctor import examine
from shmtensor_ctl.output import print_json, show
from shmtensor_ctl.top import frame, watch
from shmtensor_ctl.usage import Usage

app = typer.Typer(
    help="Look at a shmtensor daemon, and manage its entries.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Plain help. In typer's Rich layout every flag is followed by "<bool>", as if it took a value.
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shmtensor-ctl {shmtensor.__version__}")
        raise typer.Exit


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
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    context.obj = Daemon(address, min(timeout, 1e6))  # no wait can take 'inf'


@app.command("list")
def list_entries(
    context: typer.Context,
    pattern: Pattern = "*",
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Add the versions that are not current.")
    ] = False,
    json: Json = False,
) -> None:
    """List the entries."""
    entries = daemon_of(context).with_entries().client().list(pattern, all=everything)
    if json:
        print_json([asdict(entry) for entry in entries])
    else:
        reports.entries(entries, with_state=everything)


@app.command()
def info(
    context: typer.Context,
    name: Name,
    version: Version = None,
    owner: Owner = None,
    json: Json = False,
) -> None:
    """Describe one entry, its kept versions, and who holds or follows it."""
    client = daemon_of(context).with_entries().client()
    entry = client.info(name, version=version, owner=owner)
    followers = []
    versions = client.list(glob.escape(name), all=True)
    kept = [each.version for each in versions if (each.owner, each.state) == (entry.owner, "kept")]
    if entry.state == "current":
        followers = client.followers(name, owner=owner)
    if json:
        print_json(asdict(entry) | {"kept": kept, "followers": list(map(asdict, followers))})
    else:
        reports.entry(entry, kept, followers)


@app.command()
def leases(context: typer.Context, pattern: Pattern = "*", json: Json = False) -> None:
    """List who holds what, and how much of its weights each process below `run` shares."""
    client = daemon_of(context).client()
    entries = client.list(pattern, all=True)
    processes = weights.of_processes(client)
    if pattern != "*":
        processes = weights.of_holders(entries, processes)
    if json:
        print_json(weights.leases_as_json(entries, processes))
    else:
        reports.leases(entries)
        weights.print_table(processes)


@app.command()
def stats(context: typer.Context, json: Json = False) -> None:
    """Show the daemon's version and totals."""
    totals = daemon_of(context).client().stats()
    if json:
        print_json(asdict(totals))
    else:
        reports.stats(totals)


@app.command()
def top(
    context: typer.Context,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Refresh this often.")
    ] = 2.0,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, as for a pipe.")] = False,
    json: Json = False,
) -> None:
    """Watch entries, holders and memory, live."""
    client = daemon_of(context).client()
    if json:
        print_json(Usage.of(client).as_json())
    elif once or not sys.stdout.isatty():
        show(frame(Usage.of(client), client.address))
    else:
        watch(client, interval)


@app.command()
def doctor(
    context: typer.Context,
    shm_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="The daemon's --shm-dir.", readable=False)
    ] = Path("/dev/shm"),
    json: Json = False,
) -> None:
    """Check the daemon and the machine, and say how to fix problems."""
    found = dict(examine(daemon_of(context), shm_dir))
    answers = found["socket"].status == "ok"
    found["followers"] = stragglers.check(daemon_of(context), answers=answers)
    if json:
        print_json([{"check": check} | asdict(finding) for check, finding in found.items()])
    else:
        reports.findings(found)
    failed = [check for check, finding in found.items() if finding.status == "failure"]
    if failed:
        raise shmtensor.ShmTensorError(f"failed checks: {', '.join(failed)}")


app.command()(checkpoints.load)
app.command()(checkpoints.export)
app.command()(checkpoints.inspect)


@app.command()
def rm(
    context: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME", help="The entries to delete.", autocompletion=complete_name),
    ],
    globs: Annotated[
        bool, typer.Option("--glob", help="Take each NAME as a glob, such as 'tmp/*'.")
    ] = False,
    owner: Owner = None,
) -> None:
    """Delete entries, and say who still holds their memory."""
    client = daemon_of(context).with_entries().client()
    missing = []
    if globs:
        matches = {pattern: list(_names_matching(client, pattern, owner)) for pattern in names}
        whose = "yours" if owner is None else f"user {owner}"
        missing = [f"no entry of {whose} matches {each!r}" for each in matches if not matches[each]]
        names = [name for found in matches.values() for name in found]
    for name in dict.fromkeys(names):
        try:
            deleted = client.delete(name, owner=owner)
        except shmtensor.NotFoundError as error:
            if not globs:  # a match that someone else has just deleted is gone, as was wanted
                looks_like_glob = glob.escape(name) != name
                hint = "; to delete every entry that matches it, add --glob"
                missing.append(f"{error}{hint}" if looks_like_glob else str(error))
            continue
        older = client.list(glob.escape(name), all=True)
        held = [
            entry for entry in older if (entry.owner, entry.state) == (deleted.owner, "retired")
        ]
        reports.deleted(deleted, held)
    if missing:
        raise shmtensor.NotFoundError("; ".join(missing))


def _names_matching(client: shmtensor.Client, pattern: str, owner: str | None) -> Iterator[str]:
    """The names that match among the entries of `owner`, or else of the caller.

    A listing includes other users' entries, and only the daemon knows which user a name or a uid
    means. So the daemon is asked, for each listed name, whether this owner has such an entry.
    """
    for name in dict.fromkeys(entry.name for entry in client.list(pattern) if entry.name):
        with contextlib.suppress(shmtensor.NotFoundError):
            client.info(name, owner=owner)
            yield name


@app.command()
def prune(
    context: typer.Context,
    idle: Annotated[
        float,
        typer.Option(parser=parse_age, metavar="TIME", help="With no lease this long, as in 12h."),
    ],
    pattern: Pattern = "*",
    owner: Owner = None,
    all_users: Annotated[bool, typer.Option("--all-users", help="Not only your own.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = False,
) -> None:
    """Delete the entries that no one has used for a while."""
    if owner and all_users:
        raise typer.BadParameter("choose one of --owner and --all-users")
    client = daemon_of(context).with_entries().client()
    gone = idle_entries.prune(
        client, pattern, idle, owner=owner, all_users=all_users, dry_run=dry_run
    )
    if json:
        print_json([asdict(entry) for entry in gone])
    else:
        reports.pruned(gone, dry_run=dry_run)


app.command()(rollouts.wait)
app.command()(rollouts.clone)
app.command()(rollouts.rollback)
app.command(context_settings={"allow_interspersed_args": False})(running.run)
app.command()(lifecycle.shutdown)
app.command()(lifecycle.restart)


def main() -> None:
    """Run the command line, and turn any of our errors into one line on stderr."""
    try:
        app(prog_name="shmtensor-ctl")
    except shmtensor.ShmTensorError as error:
        sys.exit(f"shmtensor-ctl: {printable(str(error))}")
