"""Fuzz the parsers: `python -m tests.fuzz --seconds 300`. The exit status is 1 after a finding."""

import argparse
import importlib
import logging
import math
import sys
import tempfile
import warnings
from pathlib import Path

from tests.fuzz import runner

TARGETS = ["wire", "manifests", "node_types", "records", "shared_lists", "caches", "checkpoints"]
TARGETS += ["stored_files", "streams", "stamps", "merges", "needs", "proofs", "samples", "settings"]
TARGETS += ["queues", "permits"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--seconds", type=float, default=math.inf, help="for all targets together")
    length.add_argument("--inputs", type=int, default=sys.maxsize, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first input")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}")

    warnings.simplefilter("ignore")
    logging.getLogger("shmtensor").addHandler(logging.NullHandler())
    names, failed = options.targets or TARGETS, False
    seeds = range(options.first, options.first + options.inputs)
    for name in names:
        target = importlib.import_module(f"tests.fuzz.{name}").target
        with tempfile.TemporaryDirectory(prefix="fuzz-") as folder, target(Path(folder)) as attempt:
            tally = runner.run(name, attempt, seeds, options.seconds / len(names))
        print(f"{name}: {tally.inputs} inputs, {tally.accepted} accepted, {tally.failed} failed")
        failed |= bool(tally.failed)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
