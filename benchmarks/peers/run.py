"""The run itself. `__main__` starts it, and cleans up after it however it ends."""

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.peers import arguments, chart, memory, table, timing
from benchmarks.peers.jobs import GROUPS, SCALES, Job, Scale
from benchmarks.peers.results import Row
from benchmarks.peers.teams import Team, start_together
from shmtensor._units import MIB, format_size


def main() -> None:
    scratch = Path(sys.argv[1])
    options = arguments.parse(sys.argv[2:])
    scale = SCALES[options.scale]
    output = options.output
    _write_noise(scratch / "noise", scale.nbytes)

    @contextlib.contextmanager
    def new_teams(with_model: bool) -> Iterator[list[Team]]:
        logs = output / "logs"
        teams = [Team(name, scratch, logs, scale.patience, with_model) for name in options.only]
        with contextlib.ExitStack() as stack:
            for team in teams:
                stack.callback(team.close)
            start_together(teams)
            yield teams

    rows: list[Row] = []
    began = time.monotonic()

    def record(group: str, more: list[Row]) -> None:
        """After each group, so that an interrupted run keeps what it has."""
        rows.extend(more)
        (output / "peers.json").write_text(json.dumps([dataclasses.asdict(row) for row in rows]))
        (output / "peers.md").write_text(table.render(rows, options.only, scale))
        (output / "peers.svg").write_text(chart.render(rows, options.only))
        print(f"{time.monotonic() - began:4.0f} s  {group}: done", flush=True)

    if groups := [group for group in GROUPS if group in options.rows and group != "model"]:
        with new_teams(with_model=False) as teams:
            for group in groups:
                record(group, _rows_of(group, teams, scale))
    if "model" in options.rows:
        with new_teams(with_model=True) as teams:
            record("model", _rows_of_model(teams, scratch / "model", scale))

    print(f"Wrote {output / 'peers.md'} and {output / 'peers.svg'}")


def _rows_of(group: str, teams: list[Team], scale: Scale) -> list[Row]:
    if group == "workers":
        return memory.with_workers(teams, group, scale.sizes(group), scale.workers)
    return timing.at_both_sizes(teams, group, scale)


def _rows_of_model(teams: list[Team], folder: Path, scale: Scale) -> list[Row]:
    nbytes = (folder / "weights.safetensors").stat().st_size
    job = Job(f"distilgpt2 as bf16, {format_size(nbytes)}", 1, 1, nbytes, is_model=True)
    held = memory.with_workers(teams, "model", [job], [scale.model_workers])
    return timing.with_model(teams, job, scale) + held


def _write_noise(path: Path, nbytes: int) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(max(nbytes // MIB, 4)):
            file.write(random.random(MIB // 4, np.float32).data)
        file.flush()
        os.fsync(file.fileno())  # or the kernel would write it back during somebody's turn


if __name__ == "__main__":
    main()
