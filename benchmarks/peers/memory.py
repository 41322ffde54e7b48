"""Memory and page tables, as more and more workers hold the same tensors."""

import contextlib
import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import sizes_in
from benchmarks.peers.jobs import Job
from benchmarks.peers.processes import Failure
from benchmarks.peers.results import ADDED, NEW_READ, TABLES, TOTAL, Row
from benchmarks.peers.teams import Team, require_room
from shmtensor._units import KIB

# Enough for every process to have imported and connected all that it will.
PRIMER = Job("primer", 1, 1, 128 * KIB)


@dataclass(frozen=True)
class Usage:
    """One process's. `shared` is its proportional share, so a sum counts each page once."""

    private: int
    shared: int
    page_tables: int


def with_workers(
    teams: Sequence[Team], group: str, jobs: Sequence[Job], counts: Sequence[int]
) -> list[Row]:
    """The teams must not have published yet: a store that reuses memory keeps what it has used."""
    rows = {
        (job, measure, count): Row(group, job.title, job != jobs[0], measure, count)
        for job in jobs
        for measure in (TOTAL, ADDED, TABLES)
        for count in counts
    }
    if group == "workers":
        rows[jobs[0], NEW_READ, 0] = Row(group, jobs[0].title, False, NEW_READ)
    for team in teams:  # one at a time: all teams' workers would not fit
        try:
            workers = team.set_workers(max(counts))
            _prime(team, len(workers))
            idle = _usage(team)
            for job in jobs:
                if team.name == "ray":
                    time.sleep(2)  # it frees once a second, and only then reuses the memory
                _measure(team, job, workers, idle, counts, rows)
            team.set_workers(1)
        except Failure as failure:
            team.close()
            for row in rows.values():
                row.cells.setdefault(team.name, str(failure))
    return sorted(rows.values(), key=lambda row: row.tenfold)


def _prime(team: Team, count: int) -> None:
    team.call("prepare", PRIMER)
    team.call("publish")
    for number in range(count):
        team.call("get", number, True)
    team.call("delete")
    team.call("drop_source")


def _measure(
    team: Team,
    job: Job,
    workers: list[int],
    idle: dict[int, Usage],
    counts: Sequence[int],
    rows: dict[tuple[Job, str, int], Row],
) -> None:
    require_room(job)
    team.call("prepare", job)
    team.call("publish")
    team.call("drop_source")
    reads = []
    for count in range(1, len(workers) + 1):
        reads.append(team.call("get", count - 1, False)[1])
        if count in counts:
            total, tables = _sum(_usage(team), without=workers[count:])
            idle_total, idle_tables = _sum(idle, without=workers[count:])
            rows[job, TOTAL, count].cells[team.name] = total
            rows[job, ADDED, count].cells[team.name] = total - idle_total
            rows[job, TABLES, count].cells[team.name] = tables - idle_tables
    if row := rows.get((job, NEW_READ, 0)):
        row.samples[team.name] = reads
        row.cells[team.name] = statistics.median(reads)
    team.call("delete")


def _sum(usage: dict[int, Usage], without: list[int]) -> tuple[int, int]:
    """All memory, and page tables alone. A worker that is left out may still map shared pages."""
    counted = [each for pid, each in usage.items() if pid not in without]
    tables = sum(each.page_tables for each in counted)
    private = sum(each.private for each in counted)
    return private + tables + sum(each.shared for each in usage.values()), tables


def _usage(team: Team) -> dict[int, Usage]:
    """Libraries' code is left out: the whole machine shares it."""
    on_disk = any(team.folder.glob("*.safetensors")) and not _is_tmpfs(team.folder)
    usage = {}
    for process in team.processes():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            rollup = sizes_in(f"/proc/{process.pid}/smaps_rollup")
            shared = rollup["Pss_Shmem"]
            if on_disk:
                maps = process.memory_maps()
                shared += sum(each.pss for each in maps if each.path.startswith(str(team.folder)))
            tables = sizes_in(f"/proc/{process.pid}/status")["VmPTE"]
            usage[process.pid] = Usage(rollup["Pss_Anon"], shared, tables)
    return usage


def _is_tmpfs(folder: Path) -> bool:
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return any(line.split()[2] == number and " - tmpfs " in line for line in mounts)
