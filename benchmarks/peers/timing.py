"""Publish, get and first read, with the contestants taking turns."""

import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.peers.jobs import Job, Scale
from benchmarks.peers.processes import Failure
from benchmarks.peers.results import FORWARD, GET, PUBLISH, READ, Row
from benchmarks.peers.roster import OURS
from benchmarks.peers.teams import Team, require_room, start_together


def at_both_sizes(teams: Sequence[Team], group: str, scale: Scale) -> list[Row]:
    usual, tenfold = scale.sizes(group)
    rows = [Row(group, usual.title, False, measure) for measure in (PUBLISH, GET, READ)]
    _take_turns(teams, usual, scale, rows, {})
    more = [Row(group, tenfold.title, True, row.measure) for row in rows]
    _take_turns(teams, tenfold, scale, more, _hopeless_at_tenfold(rows, scale))
    return rows + more


def with_model(teams: Sequence[Team], job: Job, scale: Scale) -> list[Row]:
    rows = [Row("model", job.title, False, measure) for measure in (PUBLISH, GET, FORWARD)]
    _take_turns(teams, job, scale, rows, {})
    return rows


def _hopeless_at_tenfold(rows: list[Row], scale: Scale) -> dict[str, str]:
    """Those that failed already, or whose warm-up and fewest rounds would take minutes."""
    publish, _, read = rows
    reasons = {name: cell for name, cell in publish.cells.items() if isinstance(cell, str)}
    for name, seconds in publish.figures().items():
        if (turn := seconds + read.figures()[name]) * 10 > scale.patience / 2:
            reasons[name] = f"too slow: not run, since a turn took {turn:.1f} s at a tenth the size"
    return reasons


def _take_turns(
    teams: Sequence[Team], job: Job, scale: Scale, rows: list[Row], skipped: Mapping[str, str]
) -> None:
    """Fills in the rows."""
    failures = dict(skipped)
    turns: dict[str, list[tuple[float, ...]]] = {team.name: [] for team in teams}
    spent = dict.fromkeys(turns, 0.0)
    teams = [team for team in teams if team.name not in skipped]
    start_together(teams)
    for team in teams:
        try:
            team.set_workers(1)
            team.call("prepare", job)
        except Failure as failure:
            failures[team.name] = str(failure)

    for number in range(scale.max_rounds + 1):  # the first is the warm-up
        behind = _far_behind(turns)
        shift = number % max(len(teams), 1)  # so that nobody is always first
        for team in [*teams[shift:], *teams[:shift]]:
            has_enough = number > scale.min_rounds or team.name in behind
            budget = scale.seconds_per_job if has_enough else scale.most_seconds_per_job
            if spent[team.name] > budget or team.name in failures:
                continue
            began = time.monotonic()
            try:
                seconds = _turn(team, job, check_whole=not number)
            except Failure as failure:
                failures[team.name] = str(failure)
                continue
            if number:
                turns[team.name].append(seconds)
                spent[team.name] += time.monotonic() - began

    for column, row in enumerate(rows):
        for name, taken in turns.items():
            row.samples[name] = [seconds[column] for seconds in taken]
            row.cells[name] = failures.get(name) or statistics.median(row.samples[name])


def _far_behind(turns: Mapping[str, list[tuple[float, ...]]]) -> set[str]:
    """The peers that take twice as long as some other peer in every measure: they set no ratio."""
    peers = {name: np.min(taken, axis=0) for name, taken in turns.items() if taken and name != OURS}
    if not peers:
        return set()
    best = np.min(list(peers.values()), axis=0)
    return {name for name, seconds in peers.items() if all(seconds > 2 * best)}


def _turn(team: Team, job: Job, check_whole: bool) -> tuple[float, ...]:
    require_room(job)
    # A VM may hand idle memory back to its host. Whoever touched it next would pay seconds per GiB.
    np.empty(job.nbytes, np.uint8)[::4096] = 1
    seconds = (team.call("publish"), *team.call("get", 0, check_whole))
    team.call("delete")
    return seconds
