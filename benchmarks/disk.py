"""`strategy="disk"` beside safetensors. Both write under $TMPDIR, which must be on a disk."""

import os
import tempfile
from pathlib import Path

import safetensors.torch

from benchmarks.measure import get_by_request, in_ms, medians, private_daemon, report, state_dict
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

        seconds = medians({"put": put, "save_file": save}, rounds=5, between=tidy_up)
        ratio = seconds["put"] / seconds["save_file"]
        report("put to disk / save_file and fsync, 1 GiB", ratio, "<= 1.2", in_ms(seconds))

        save()
        put()
        readers = {
            "get": lambda: get_by_request(client, "weights"),
            "load_file": lambda: safetensors.torch.load_file(path),
        }
        seconds = medians(readers, rounds=30)
        ratio = seconds["load_file"] / seconds["get"]
        what = f"load_file / first get, {TENSORS} tensors, 1 GiB in the page cache"
        report(what, ratio, ">= 3", in_ms(seconds))


if __name__ == "__main__":
    main()
