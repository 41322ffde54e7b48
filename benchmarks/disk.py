"""`strategy="disk"` beside safetensors. Both write under $TMPDIR, which must be on a disk."""

import os
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch

from benchmarks.measure import (
    first_get,
    private_daemon,
    race,
    report_pair,
    seconds_of,
    state_dict,
    take_turns,
)
from shmtensor._units import GIB

TENSORS = 300


def main() -> None:
    tensors = state_dict(TENSORS, GIB)
    with (
        tempfile.TemporaryDirectory() as folder,
        private_daemon("--data-dir", f"{folder}/data") as client,
    ):
        path = Path(folder, "weights.safetensors")

        def save() -> None:
            safetensors.torch.save_file(tensors, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())

        def put() -> None:
            client.put("weights", tensors, strategy="disk")

        def tidy_up() -> None:
            """So that neither pays for freeing the other's blocks."""
            path.unlink(missing_ok=True)
            for entry in client.list():
                client.delete(entry.name or "")
            os.sync()

        times = race({"save_file and fsync": save, "put": put}, rounds=5, between=tidy_up)
        report_pair("1 GiB to the disk", times, ">= 0.83")

        save()
        put()
        readers = {
            "load_file": partial(seconds_of, partial(safetensors.torch.load_file, path)),
            "first get": partial(first_get, client, "weights"),
        }
        report_pair(f"{TENSORS} tensors, 1 GiB in the page cache", take_turns(readers, 21), ">= 3")


if __name__ == "__main__":
    main()
