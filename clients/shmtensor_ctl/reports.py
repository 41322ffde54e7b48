"""Entries, holders and totals, as tables for people."""

import os
from collections.abc import Iterable

from rich.text import Text

from shmtensor import Entry, FollowerStatus, Holder, Stats
from shmtensor._os.terminal import printable
from shmtensor._units import format_size
from shmtensor_ctl.doctor import Finding
from shmtensor_ctl.output import (
    Row,
    ago,
    duration,
    is_mine,
    print_rows,
    print_table,
    to_json,
)

_MAX_PIDS = 4
_MAX_COMMAND = 80
_COLORS = {"ok": "green", "skipped": "dim", "warning": "yellow", "failure": "bold red"}


def entries(found: list[Entry], *, with_state: bool) -> None:
    on_gpus = any(entry.device != "cpu" for entry in found)
    with_contents = any(map(contents, found))
    with_owner = not all(map(is_mine, found))
    rows = [
        identity(entry, with_owner)
        | ({"STATE": entry.state} if with_state else {})
        | {
            ">SIZE": format_size(_size(entry)),
            ">TENSORS": entry.num_tensors,
            ">LEASES": entry.num_leases,
            "STRATEGY": entry.strategy,
        }
        | ({"ON": devices(entry.bytes_by_device)} if on_gpus else {})
        | ({"CONTENTS": contents(entry)} if with_contents else {})
        | {"USED": last_used(entry), "HELD BY": _pids(entry.holders)}
        for entry in found
    ]
    print_rows(rows) if rows else print("No entries.")


def entry(found: Entry, kept: list[int], followers: list[FollowerStatus]) -> None:
    rows = {
        "name": _name(found),
        "version": f"{found.version} ({found.state})",
        "size": format_size(found.nbytes)
        + (f" in {found.num_tensors} tensors" * (found.kind == "tree")),
        "contents": contents(found),
        "other data": format_size(found.record_bytes) if found.record_bytes else None,
        "memory": f"{found.strategy}, {found.device}, "
        + ("writable" if found.writable else "immutable"),
        "owner": found.owner,
        "readers": found.readers,
        "created": f"{ago(found.created)}, by {who(found.creator)}",
        "last used": last_used(found),
        "fingerprint": found.fingerprint,
        "idle ttl": None if found.idle_ttl is None else duration(found.idle_ttl),
        "evictable": "yes" if found.evictable else None,
        "keep": found.keep or None,
        "kept versions": ", ".join(map(str, kept)) or None,
        "metadata": to_json(found.metadata) if found.metadata else None,
        "leases": found.num_leases,
    }
    print_table(None, [row for row in rows.items() if row[1] is not None])
    if found.holders:
        print()
        leases([found])
    if followers:
        print()
        print_rows([_follower(each, found.version) for each in followers])


def _follower(follower: FollowerStatus, current: int) -> Row:
    behind = f"stuck: {follower.error}" if follower.error else "moving"
    return {
        ">FOLLOWER": follower.pid or follower.hostname,
        "LABEL": follower.label,
        ">SERVES": follower.version,
        "STATUS": "up to date" if follower.version == current else behind,
    }


def leases(found: list[Entry]) -> None:
    with_owner = not all(map(is_mine, found))
    rows = [
        identity(entry, with_owner)
        | {
            "STATE": entry.state,
            ">PID": holder.pid,
            ">LEASES": holder.num_leases,
            "SINCE": ago(holder.since),
            "LABEL": holder.label,
            "COMMAND": _command(holder),
        }
        for entry in found
        for holder in entry.holders
    ]
    print_rows(rows) if rows else print("No leases.")


def stats(totals: Stats) -> None:
    on_gpus = dict(totals.bytes_by_device)
    on_host = on_gpus.pop("cpu", 0)
    rows = {
        "daemon pid": totals.pid,
        "ready": "yes" if totals.ready else "no, still preloading",
        "memory": f"{format_size(on_host)} of {format_size(totals.max_bytes)}",
        **{device: format_size(nbytes) for device, nbytes in on_gpus.items()},
        "retired": format_size(totals.retired_bytes),
        "pending": format_size(totals.pending_bytes),
        "stranded": format_size(totals.stranded_bytes),
        "entries": totals.num_entries,
        "leases": totals.num_leases,
        "connections": totals.num_connections,
    }
    print_table(None, rows.items())


def deleted(gone: Entry, still_held: list[Entry]) -> None:
    print(f"Deleted {gone.name} (version {gone.version}, {format_size(_size(gone))}).")
    for held in still_held:
        why = (
            "is still held by:"
            if held.holders
            else "stays until its holders have had time to reconnect."
        )
        print(f"{format_size(_size(held))} of version {held.version} {why}")
        for holder in held.holders:
            print(f"  {printable(who(holder))}")


def pruned(gone: Iterable[Entry], *, dry_run: bool) -> None:
    """Print each entry as soon as it is deleted, so that a later error does not hide it."""
    verb = "Would delete" if dry_run else "Deleted"
    sizes = []
    for each in gone:
        sizes.append(_size(each))
        whose = "" if is_mine(each) else f" of {each.owner}"
        facts = f"{format_size(_size(each))}, last used {ago(each.last_used)}"
        print(printable(f"{verb} {each.name}{whose} (version {each.version}, {facts})."))
    print(f"{len(sizes)} in all, of {format_size(sum(sizes))}." if sizes else "Nothing to prune.")


def findings(found: dict[str, Finding]) -> None:
    rows: list[tuple[object, ...]] = []
    for check, finding in found.items():
        rows.append((check, Text(finding.status, _COLORS[finding.status]), finding.detail))
        if finding.fix:
            rows.append(("", "", Text(f"Fix: {finding.fix}", "cyan")))
    print_table(["CHECK", "RESULT", "DETAIL"], rows)


def identity(found: Entry, with_owner: bool) -> Row:
    """The columns that say which version a row is about."""
    owner: Row = {"OWNER": found.owner} if with_owner else {}
    return {"NAME": _name(found), **owner, ">VERSION": found.version or None}


def contents(found: Entry) -> str | None:
    """A queue's depth, or a cache's hit rate."""
    if found.depth is not None:
        return f"queue, depth {found.depth}"
    if found.hits is None or found.misses is None:
        return None
    reads = found.hits + found.misses
    return f"cache, {found.hits / reads:.0%} hits" if reads else "cache, not yet read"


def last_used(found: Entry) -> str:
    return "now" if found.holders else ago(found.last_used)


def process(holder: Holder) -> str:
    return (f"[{holder.label}] " if holder.label else "") + _command(holder)


def _size(found: Entry) -> int:
    return found.nbytes + found.record_bytes


def _name(found: Entry) -> str:
    return "(unnamed)" if found.name is None else found.name


def devices(nbytes: dict[str, int]) -> str:
    """The bytes on each device. A GPU is named by the start of its UUID in 'nvidia-smi -L'."""
    return ", ".join(f"{device[:17]} {format_size(size)}" for device, size in nbytes.items())


def _pids(holders: list[Holder]) -> str | None:
    names = [str(each.pid or f"{each.label or ''}@{each.hostname}") for each in holders]
    more = f" +{len(names) - _MAX_PIDS}" if len(names) > _MAX_PIDS else ""
    return " ".join(names[:_MAX_PIDS]) + more or None


def _command(holder: Holder | FollowerStatus) -> str:
    """A holder's command line, without the folder of its program.

    For a holder in another PID namespace, which has no pid here, this is its hostname instead.
    """
    program, space, arguments = holder.command.partition(" ")
    text = os.path.basename(program) + space + arguments if holder.pid else f"on {holder.hostname}"
    return text if len(text) <= _MAX_COMMAND else text[: _MAX_COMMAND - 3] + "..."


def who(holder: Holder | FollowerStatus) -> str:
    pid = f"pid {holder.pid}" if holder.pid else "a process"
    return f"{pid}{f' [{holder.label}]' if holder.label else ''}: {_command(holder)}"
