"""Entries, holders and totals, as tables for people."""

import os
from collections.abc import Iterable

from shmtensor import Entry, FollowerStatus, Holder, Stats
from shmtensor._os.terminal import printable, shortened
from shmtensor._units import format_size
from shmtensor._wire.weight_reports import ProcessWeights
from shmtensor_ctl.doctor import Finding
from shmtensor_ctl.output import ago, duration, is_mine, show, to_json
from shmtensor_ctl.tables import Cell, Row, Table

_MAX_PIDS = 4
_MAX_COMMAND = 80
_COLORS = {"ok": "green", "skipped": "dim", "warning": "yellow", "failure": "bold red"}


def entries(found: list[Entry], *, with_state: bool) -> None:
    """Print a row for each version. A column is left out if it would say nothing for any row."""
    if not found:
        print("No entries.")
        return
    on_gpus = any(entry.device != "cpu" for entry in found)
    with_contents = any(map(contents, found))
    with_owner = not all(map(is_mine, found))
    rows = []
    for entry in found:
        row = identity(entry, with_owner)
        if with_state:
            row["STATE"] = entry.state
        row[">SIZE"] = format_size(_size(entry))
        row[">TENSORS"] = entry.num_tensors
        row[">LEASES"] = entry.num_leases
        row["STRATEGY"] = entry.strategy
        if on_gpus:
            row["ON"] = devices(entry.bytes_by_device)
        if with_contents:
            row["CONTENTS"] = contents(entry)
        row["USED"] = last_used(entry)
        row["HELD BY"] = _pids(entry.holders)
        rows.append(row)
    show(Table.of(rows))


def entry(found: Entry, kept: list[int], followers: list[FollowerStatus]) -> None:
    """Print all that is known of one version, and then its holders and its followers."""
    size = format_size(found.nbytes)
    if found.kind == "tree":
        size += f" in {found.num_tensors} tensors"
    access = "writable" if found.writable else "immutable"
    rows = {
        "name": _name(found),
        "version": f"{found.version} ({found.state})",
        "size": size,
        "contents": contents(found),
        "other data": format_size(found.record_bytes) if found.record_bytes else None,
        "memory": f"{found.strategy}, {found.device}, {access}",
        "owner": found.owner,
        "readers": found.readers,
        "created": f"{ago(found.created)}, by {who(found.creator)}",
        "last used": last_used(found),
        "origin": found.origin if found.kind == "tree" else None,
        "fingerprint": found.fingerprint,
        "idle ttl": None if found.idle_ttl is None else duration(found.idle_ttl),
        "evictable": "yes" if found.evictable else None,
        "keep": found.keep or None,
        "kept versions": ", ".join(map(str, kept)) or None,
        "metadata": to_json(found.metadata) if found.metadata else None,
        "leases": found.num_leases,
    }
    show(Table(None, [(label, value) for label, value in rows.items() if value is not None]))
    if found.holders:
        print()
        leases([found])
    if followers:
        print()
        show(Table.of([_follower(each, found.version) for each in followers]))


def _follower(follower: FollowerStatus, current: int) -> Row:
    behind = f"stuck: {follower.error}" if follower.error else "moving"
    return {
        ">FOLLOWER": follower.pid or follower.hostname,
        "LABEL": follower.label,
        ">SERVES": follower.version,
        "STATUS": "up to date" if follower.version == current else behind,
    }


def leases(found: list[Entry]) -> None:
    """Print a row for each holder of each version."""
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
    if rows:
        show(Table.of(rows))
    else:
        print("No leases.")


def stats(totals: Stats) -> None:
    """Print the daemon's totals, with a line for each GPU that is in use."""
    on_gpus = dict(totals.bytes_by_device)
    on_host = on_gpus.pop("cpu", 0)
    on_disk = format_size(totals.disk_bytes)
    if totals.max_disk_bytes is not None:
        on_disk += f" of {format_size(totals.max_disk_bytes)}"
    rows = {
        "daemon pid": totals.pid,
        "daemon version": totals.version,
        "ready": "yes" if totals.ready else "no, still preloading",
        "memory": f"{format_size(on_host)} of {format_size(totals.max_bytes)}",
        **{device: format_size(nbytes) for device, nbytes in on_gpus.items()},
        "disk": on_disk,
        "retired": format_size(totals.retired_bytes),
        "pending": format_size(totals.pending_bytes),
        "stranded": format_size(totals.stranded_bytes),
        "entries": totals.num_entries,
        "leases": totals.num_leases,
        "connections": totals.num_connections,
    }
    show(Table(None, list(rows.items())))


def deleted(gone: Entry, still_held: list[Entry]) -> None:
    """Say that an entry is deleted, and who keeps its versions' memory from being freed."""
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
    """Print the results of `doctor`, each with its fix under it."""
    rows: list[tuple[object, ...]] = []
    for check, finding in found.items():
        rows.append((check, Cell(finding.status, _COLORS[finding.status]), finding.detail))
        if finding.fix:
            rows.append(("", "", Cell(f"Fix: {finding.fix}", "cyan")))
    show(Table(["CHECK", "RESULT", "DETAIL"], rows))


def identity(found: Entry, with_owner: bool) -> Row:
    """The columns that say which version a row is about."""
    owner: Row = {"OWNER": found.owner} if with_owner else {}
    return {"NAME": _name(found), **owner, ">VERSION": found.version or None}


def contents(found: Entry) -> str | None:
    """A queue's depth, the lag of each of a stream's subscribers, or a cache's hit rate."""
    if found.subscribers is not None:
        lags = [
            f"{each.lag} (pid {each.pid}{', latest' if each.latest else ''})"
            for each in found.subscribers
        ]
        return f"stream, lag {', '.join(lags)}" if lags else "stream, no subscribers"
    if found.depth is not None:
        return f"queue, depth {found.depth}"
    if found.hits is None or found.misses is None:
        return None
    reads = found.hits + found.misses
    return f"cache, {found.hits / reads:.0%} hits" if reads else "cache, not yet read"


def last_used(found: Entry) -> str:
    return "now" if found.holders else ago(found.last_used)


def process(holder: Holder | ProcessWeights) -> str:
    """A holder as a table's cell: '[label] python serve.py'."""
    return (f"[{holder.label}] " if holder.label else "") + _command(holder)


def _size(found: Entry) -> int:
    """The size of a version's tensors, with that of its plain values, keys and metadata."""
    return found.nbytes + found.record_bytes


def _name(found: Entry) -> str:
    return "(unnamed)" if found.name is None else found.name


def devices(nbytes: dict[str, int]) -> str:
    """The bytes on each device. A GPU is named by the start of its UUID in 'nvidia-smi -L'."""
    return ", ".join(f"{device[:17]} {format_size(size)}" for device, size in nbytes.items())


def _pids(holders: list[Holder]) -> str | None:
    """The first few holders, by pid or else as 'label@hostname', and how many more there are."""
    names = [str(each.pid or f"{each.label or ''}@{each.hostname}") for each in holders]
    more = f" +{len(names) - _MAX_PIDS}" if len(names) > _MAX_PIDS else ""
    return " ".join(names[:_MAX_PIDS]) + more or None


def _command(holder: Holder | FollowerStatus | ProcessWeights) -> str:
    """A holder's command line, without the folder of its program.

    For a holder in another PID namespace, which has no pid here, this is its hostname instead.
    """
    program, space, arguments = holder.command.partition(" ")
    text = os.path.basename(program) + space + arguments if holder.pid else f"on {holder.hostname}"
    return shortened(text, _MAX_COMMAND)


def who(holder: Holder | FollowerStatus) -> str:
    """A process as part of a sentence: 'pid 7 [label]: python serve.py'."""
    pid = f"pid {holder.pid}" if holder.pid else "a process"
    label = f" [{holder.label}]" if holder.label else ""
    return f"{pid}{label}: {_command(holder)}"
