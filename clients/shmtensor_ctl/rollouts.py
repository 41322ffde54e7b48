"""The commands of a deploy script: `wait`, `clone` and `rollback`."""

import time
from dataclasses import asdict
from typing import Annotated, cast

import typer

import shmtensor
from shmtensor._wire.commands import ListFollowers
from shmtensor._wire.limits import Strategy
from shmtensor_ctl import reports
from shmtensor_ctl.arguments import (
    Evictable,
    IdleTtl,
    IfVersion,
    Json,
    Keep,
    Metadata,
    Name,
    Owner,
    Readers,
    StrategyChoice,
    Version,
    complete_name,
    daemon_of,
    pairs,
)
from shmtensor_ctl.lifecycle import await_stats
from shmtensor_ctl.output import print_json

_POLL = 0.02


def wait(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Without one, wait for the daemon.")
    ] = None,
    min_version: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Wait for this version.")
    ] = None,
    followers: Annotated[
        bool,
        typer.Option("--followers", help="Then wait until every follower serves it. Fail if none."),
    ] = False,
    min_followers: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="As --followers, but wait until there are N."),
    ] = None,
    owner: Owner = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Fail after this long.")
    ] = float("inf"),
    json: Json = False,
) -> None:
    """Wait until the daemon is ready, or has an entry."""
    followers = followers or min_followers is not None
    if followers and name is None:
        raise typer.BadParameter("--followers needs a NAME")
    deadline = time.monotonic() + timeout
    daemon = daemon_of(context) if name is None else daemon_of(context).with_entries()
    client = daemon.client(patience=timeout)
    if name is None:
        totals = await_stats(client, lambda now: now.ready, deadline, "is not ready")
        if json:
            print_json(asdict(totals))
        return
    left = max(deadline - time.monotonic(), 0)
    entry = client.info(name, min_version=min_version, wait=left, owner=owner)
    if followers:
        _await_followers(client, name, owner, min_followers, deadline)
        entry = client.info(name, owner=owner)
    if json:
        print_json(asdict(entry))
    else:
        reports.entries([entry], with_state=False)


def _await_followers(
    client: shmtensor.Client, name: str, owner: str | None, fewest: int | None, deadline: float
) -> None:
    """Wait until each follower has moved or given up, so that an error can name them all."""
    while True:
        listing = client.connection.call(ListFollowers(name, owner)).reply
        behind = [
            each for each in listing.followers if each.error or each.version != listing.version
        ]
        count = len(listing.followers)
        if not count and fewest is None:
            raise shmtensor.ShmTensorError(
                f"{name!r} has no follower; to wait for one, pass --min-followers 1, "
                "or to allow none, --min-followers 0"
            )
        if not behind and count >= (fewest or 0):
            typer.echo(f"Followers that serve version {listing.version}: {count}", err=True)
            return
        if (behind and all(each.error for each in behind)) or time.monotonic() > deadline:
            break
        time.sleep(_POLL)
    if not behind:
        raise shmtensor.ShmTensorError(f"{name!r} has {count} followers, and not {fewest}")
    reasons = "; ".join(
        f"{reports.who(each)} is on version {each.version} ({each.error or 'the time is up'})"
        for each in behind
    )
    raise shmtensor.ShmTensorError(
        f"{len(behind)} of {count} followers do not serve version "
        f"{listing.version} of {name!r}: {reasons}"
    )


def clone(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="The entry to clone.", autocompletion=complete_name),
    ],
    name: Name,
    version: Version = None,
    source_owner: Annotated[
        str | None, typer.Option(metavar="USER", help="Whose SOURCE it is. Default: yours.")
    ] = None,
    metadata: Metadata = None,
    strategy: Annotated[
        StrategyChoice | None, typer.Option(help="Copy it to this kind of memory.")
    ] = None,
    if_version: IfVersion = None,
    readers: Readers = None,
    idle_ttl: IdleTtl = None,
    evictable: Evictable = False,
    keep: Keep = None,
    json: Json = False,
) -> None:
    """Publish SOURCE as the next version of NAME, with no copy."""
    client = daemon_of(context).with_entries().client()
    entry = client.clone(
        source,
        name,
        version=version,
        source_owner=source_owner,
        metadata=pairs(metadata),
        strategy=cast(Strategy | None, strategy and strategy.value),
        if_version=if_version,
        readers=readers,
        idle_ttl=idle_ttl,
        evictable=evictable,
        keep=keep,
    )
    if json:
        print_json(asdict(entry))
    else:
        print(f"Cloned {source} to {name} (version {entry.version}).")


def rollback(
    context: typer.Context,
    name: Name,
    version: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Default: the one before the current version."),
    ] = None,
    if_version: IfVersion = None,
    json: Json = False,
) -> None:
    """Publish an earlier version again, as the next one."""
    client = daemon_of(context).with_entries().client()
    entry = client.rollback(name, version, if_version=if_version)
    if json:
        print_json(asdict(entry))
    else:
        print(f"Version {entry.version} of {name} is version {version or entry.version - 2} again.")
