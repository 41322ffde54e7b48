"""Entries, holders and totals, as tables for people."""

import os

from shmtensor import Entry, Holder, Stats
from shmtensor.sizes import format_size
from shmtensor_ctl.output import ago, duration, print_table, printable, to_json

_MAX_PIDS = 4
_MAX_COMMAND = 80


def entries(found: list[Entry], *, with_state: bool) -> None:
    if not found:
        print("No entries.")
        return
    columns = {
        "NAME": [_name(entry) for entry in found],
        ">VERSION": [entry.version or None for entry in found],
        "STATE": [entry.state for entry in found],
        ">SIZE": [format_size(entry.nbytes) for entry in found],
        ">TENSORS": [entry.num_tensors for entry in found],
        ">LEASES": [entry.num_leases for entry in found],
        "STRATEGY": [entry.strategy for entry in found],
        "ON": [_devices(entry.bytes_by_device) for entry in found],
        "USED": ["now" if entry.holders else ago(entry.last_used) for entry in found],
        "HELD BY": [_pids(entry.holders) for entry in found],
    }
    if not with_state:
        del columns["STATE"]
    if all(entry.device == "cpu" for entry in found):
        del columns["ON"]
    print_table(list(columns), zip(*columns.values(), strict=True))


def entry(found: Entry) -> None:
    rows = {
        "name": _name(found),
        "version": f"{found.version} ({found.state})",
        "size": f"{format_size(found.nbytes)} in {found.num_tensors} tensors",
        "memory": f"{found.strategy}, {found.device}, "
        + ("writable" if found.writable else "immutable"),
        "owner": found.owner,
        "created": f"{ago(found.created)}, by {_who(found.creator)}",
        "last used": "now" if found.holders else ago(found.last_used),
        "fingerprint": found.fingerprint,
        "idle ttl": None if found.idle_ttl is None else duration(found.idle_ttl),
        "evictable": "yes" if found.evictable else None,
        "metadata": to_json(found.metadata) if found.metadata else None,
        "leases": found.num_leases,
    }
    print_table(None, [row for row in rows.items() if row[1] is not None])
    if found.holders:
        print()
        leases([found])


def leases(found: list[Entry]) -> None:
    rows = [
        (
            _name(entry),
            entry.version or None,
            entry.state,
            holder.pid,
            holder.num_leases,
            ago(holder.since),
            holder.label,
            _command(holder),
        )
        for entry in found
        for holder in entry.holders
    ]
    if rows:
        headers = ["NAME", ">VERSION", "STATE", ">PID", ">LEASES", "SINCE", "LABEL", "COMMAND"]
        print_table(headers, rows)
    else:
        print("No leases.")


def stats(totals: Stats) -> None:
    on_gpus = dict(totals.bytes_by_device)
    on_host = on_gpus.pop("cpu", 0)
    rows = {
        "daemon pid": totals.pid,
        "memory": f"{format_size(on_host)} of {format_size(totals.max_bytes)}",
        **{device: format_size(nbytes) for device, nbytes in on_gpus.items()},
        "retired": format_size(totals.retired_bytes),
        "pending": format_size(totals.pending_bytes),
        "entries": totals.num_entries,
        "leases": totals.num_leases,
        "connections": totals.num_connections,
    }
    print_table(None, rows.items())


def deleted(gone: Entry, still_held: list[Entry]) -> None:
    print(f"Deleted {gone.name} (version {gone.version}, {format_size(gone.nbytes)}).")
    for held in still_held:
        print(f"{format_size(held.nbytes)} of version {held.version} is still held by:")
        for holder in held.holders:
            print(f"  {printable(_who(holder))}")


def _name(found: Entry) -> str:
    return "(unnamed)" if found.name is None else found.name


def _devices(nbytes: dict[str, int]) -> str:
    """A GPU goes by the start of its UUID, as 'nvidia-smi -L' shows it."""
    return ", ".join(f"{device[:17]} {format_size(size)}" for device, size in nbytes.items())


def _pids(holders: list[Holder]) -> str | None:
    names = [str(holder.pid or holder.label or holder.hostname) for holder in holders]
    more = f" +{len(names) - _MAX_PIDS}" if len(names) > _MAX_PIDS else ""
    return " ".join(names[:_MAX_PIDS]) + more or None


def _command(holder: Holder) -> str:
    """The command without its program's folder; for another PID namespace, where it runs."""
    program, space, arguments = holder.command.partition(" ")
    text = os.path.basename(program) + space + arguments or f"on {holder.hostname}"
    return text if len(text) <= _MAX_COMMAND else text[: _MAX_COMMAND - 3] + "..."


def _who(holder: Holder) -> str:
    pid = f"pid {holder.pid}" if holder.pid else "a process"
    return f"{pid}{f' [{holder.label}]' if holder.label else ''}: {_command(holder)}"
