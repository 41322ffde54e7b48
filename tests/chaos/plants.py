"""Show that the chaos run finds faults: plant each in a copy of the source, and run on that.

The suite does not run this. It names each fault that a run has missed, or has failed on with
another message than the expected one.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.harness import ROOT


class Plant(NamedTuple):
    path: str
    sound: str
    faulty: str
    symptom: str  # a pattern for the run's error


PLANTS = {
    "repeated-get": Plant(  # a permit outlives its version's time as the current one
        "daemon/shmtensord/net/permits.py",
        "self._end(list(self._by_version[version]))",
        "pass",
        "a repeated get is stale|after the name had reached|differs from its source"
        "|is of another version|gave another version|two users' names mixed|DID NOT RAISE",
    ),
    "reboot": Plant(  # the data folder is read only if the folder in shared memory is there too
        "daemon/shmtensord/recovery/journal.py",
        "if data_folder:\n            folders[",
        "if data_folder and self._named_files.has_folder():\n            folders[",
        "a reboot has lost",
    ),
    "stream": Plant(  # a subscriber that is behind passes over an item now and then
        "shmtensor/_items/stream/subscription.py",
        "Progress(position + 1, skipped)",
        "Progress(min(position + 1 + (position % 16 == 0), self._log.end()), skipped)",
        "has missed .* of the stream|another got",
    ),
    "intern": Plant(  # equal samples pass for equal bytes
        "shmtensor/_models/interning/entries.py",
        "[move.equals(region.address + offsets[move]) for move in required]",
        "[move.is_in_place() for move in required]",
        "wrong bytes in the interned",
    ),
    "deploy": Plant(  # a builder with another identity replaces a deploy
        "daemon/shmtensord/net/handlers/build.py",
        "        if _has_new_fingerprint(store, key, command):\n",
        "        if command.is_derived or _has_new_fingerprint(store, key, command):\n",
        "a build has undone a deploy",
    ),
    "deleted-cache": Plant(  # a deleted cache is told that it has grown, and has not
        "daemon/shmtensord/net/handlers/caches.py",
        "            sizer.grow(command.levels,",
        '            cache.state != "retired" and sizer.grow(command.levels,',
        r"\(grow_cache .*\), hangs",  # which takes the run a minute to tell
    ),
    "signal-handler": Plant(  # a call in the middle of another gets no connection of its own
        "shmtensor/_session/connection.py",
        "self._spare = self._spare or Connection(self.settings)",
        'raise ShmTensorError("the connection is busy")',
        "the connection is busy",
    ),
    "full-folder": Plant(  # the daemon has no answer for a record that it cannot write
        "daemon/shmtensord/recovery/journal.py",
        "raise self._refusal(error, where, batch) from None",
        "raise",
        "No space left on device",
    ),
}


def run_with(plant, flags):
    """The run's output, on a copy of the source that has the fault."""
    with tempfile.TemporaryDirectory(prefix="plant-") as name:
        copy = Path(name)
        copy.chmod(0o755)  # for the guest
        for folder in ("shmtensor", "daemon", "tests"):
            shutil.copytree(ROOT / folder, copy / folder)
        source = (copy / plant.path).read_text()
        if source.count(plant.sound) != 1:
            sys.exit(f"{plant.path} has changed; correct its row in {__file__}")
        (copy / plant.path).write_text(source.replace(plant.sound, plant.faulty))
        paths = {"PYTHONPATH": f"{copy}:{copy / 'daemon'}", "TMPDIR": name}
        command = [sys.executable, "-m", "tests.chaos", *flags]
        run = subprocess.run(
            command, cwd=copy, env=os.environ | paths, capture_output=True, text=True
        )
    return run.stderr


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.plants", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(PLANTS)}")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--operations", default="1000")
    parser.add_argument("--kills", default="34")
    flags = parser.parse_args()
    unknown = set(flags.names) - PLANTS.keys()
    if unknown:
        parser.error(f"no such fault: {', '.join(unknown)}; choose from {', '.join(PLANTS)}")
    passed_on = ["--seed", flags.seed, "--operations", flags.operations, "--kills", flags.kills]
    missed = []
    for name in flags.names or PLANTS:
        errors = run_with(PLANTS[name], passed_on)
        # An unindented line is an error's own message, and not a line of source in its traceback.
        found = re.search(rf"^(?=\S).*({PLANTS[name].symptom}).*", errors, re.MULTILINE)
        print(f"{name}: caught: {found[0][:200]}" if found else f"{name}: MISSED\n{errors}")
        sys.stdout.flush()
        missed += [] if found else [name]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
