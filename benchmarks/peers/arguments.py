"""The command line, which is read both outside the namespace and inside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers.jobs import GROUPS, SCALES
from benchmarks.peers.roster import ROSTER


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/compare", description="Run shmtensor beside its peers; write a table and a chart."
    )
    parser.add_argument("--scale", choices=SCALES, default="full", help="default: full")
    parser.add_argument(
        "--quick", action="store_const", dest="scale", const="quick", help="--scale quick"
    )
    parser.add_argument(
        "--rows", nargs="+", choices=GROUPS, default=GROUPS, help="only these groups of rows"
    )
    parser.add_argument(
        "--only", nargs="+", choices=ROSTER, default=ROSTER, help="only these contestants"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build/peers"), help="default: build/peers"
    )
    options = parser.parse_args(words)
    options.only = [name for name in ROSTER if name in options.only]
    return options
