"""For `top` and `leases`: how much of its weights each process below `run` shares."""

from dataclasses import asdict
from typing import Any

from shmtensor import Client, Entry, Holder
from shmtensor._units import format_size
from shmtensor._wire.weight_reports import ListWeights, ProcessWeights
from shmtensor_ctl import reports
from shmtensor_ctl.output import show
from shmtensor_ctl.tables import Cell, Row, Table

_FIGURES = ("shared_bytes", "private_bytes", "reasons", "fallbacks")


def of_processes(client: Client) -> list[ProcessWeights]:
    """Those with the most private bytes come first."""
    found = client.connection.call(ListWeights()).reply.processes
    return sorted(found, key=lambda process: -process.private_bytes)


def of_holders(entries: list[Entry], processes: list[ProcessWeights]) -> list[ProcessWeights]:
    """Those of the processes that hold one of these entries."""
    held = {_identity(holder) for entry in entries for holder in entry.holders}
    return [process for process in processes if _identity(process) in held]


def _identity(process: ProcessWeights | Holder) -> object:
    """A process in another PID namespace has no pid here."""
    return process.pid or (process.hostname, process.label)


def print_table(processes: list[ProcessWeights]) -> None:
    if processes:
        print()
        show(Table.of(rows(processes)))


def rows(processes: list[ProcessWeights]) -> list[Row]:
    return [
        {
            ">PID": process.pid,
            ">SHARED": format_size(process.shared_bytes),
            ">PRIVATE": Cell(
                format_size(process.private_bytes), "yellow" if process.private_bytes else ""
            ),
            "WEIGHTS OF": reports.process(process),
            "WHY": _why(process),
        }
        for process in processes
    ]


def _why(process: ProcessWeights) -> str | None:
    largest_first = sorted(process.reasons.items(), key=lambda each: -each[1])
    return "; ".join(f"{format_size(nbytes)}: {why}" for why, nbytes in largest_first) or None


def leases_as_json(entries: list[Entry], processes: list[ProcessWeights]) -> list[dict[str, Any]]:
    """An object for each holder of each version, and then one for each process with no lease."""
    reported = {_identity(process): process for process in processes}
    found = [
        {"name": entry.name, "version": entry.version, "state": entry.state}
        | asdict(holder)
        | {key: getattr(reported.get(_identity(holder)), key, None) for key in _FIGURES}
        for entry in entries
        for holder in entry.holders
    ]
    no_lease = dict.fromkeys(("name", "version", "state", "since")) | {"num_leases": 0}
    holders = of_holders(entries, processes)
    return found + [no_lease | asdict(each) for each in processes if each not in holders]
