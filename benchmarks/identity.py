"""What deriving an identity and watching a sample's reads cost, against their floors."""

import hashlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import in_ms, medians, report
from shmtensor import _identity

COUNT = 1_000_000
NAMES_PER_FILE = 50_000  # ext4 allows a file 65,000 names


def many_strings(folder: str) -> None:
    paths = [f"{folder}/{index}.jpg" for index in range(COUNT)]
    for index, path in enumerate(paths):
        if index % NAMES_PER_FILE:
            os.link(paths[index - 1], path)
        else:
            Path(path).touch()
    captions = [f"a photo of thing number {index}" for index in range(COUNT)]
    seconds = medians(
        {
            "stat": lambda: sum(os.stat(path).st_size for path in paths),
            "paths": lambda: _identity.of(paths),
            "captions": lambda: _identity.of(captions),
        },
        rounds=1,
    )
    ratio = seconds["paths"] / seconds["stat"]
    report("1,000,000 paths / a stat of each", ratio, "<= 5", in_ms(seconds))
    report("1,000,000 other strings / paths", seconds["captions"] / seconds["paths"], "<= 1")


def large_array() -> None:
    array = np.ones(256 << 20, np.uint8)
    contestants = {
        "sha256": lambda: hashlib.sha256(array.data),
        "ours": lambda: _identity.of(array),
    }
    seconds = medians(contestants, rounds=3)
    report("256 MiB array / SHA-256", seconds["ours"] / seconds["sha256"], "<= 1.2", in_ms(seconds))


def one_sample(folder: str) -> None:
    path = Path(folder, "photo.jpg")
    pixels = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    Image.fromarray(pixels).save(path)

    def decode() -> None:
        Image.open(io.BytesIO(path.read_bytes())).load()

    def watched() -> bytes:
        with _identity.Reads() as reads:
            decode()
        return reads.stamps

    stamps = watched()
    seconds = medians(
        {
            "decode": decode,
            "watched": watched,
            "check": lambda: _identity.are_unchanged(stamps),
            "generators": _identity.random_state,
        },
        rounds=300,
    )
    ratio = seconds["watched"] / seconds["decode"]
    report("a watched JPEG decode / a plain one", ratio, "<= 1.2", in_ms(seconds))
    report("a JPEG decode / the check of its file", seconds["decode"] / seconds["check"], ">= 50")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        one_sample(folder)
        large_array()
        many_strings(folder)


if __name__ == "__main__":
    main()
