"""What deriving an identity and watching a sample's reads cost, against their floors."""

import hashlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import race, ratios, report, report_pair
from shmtensor import _identity

COUNT = 100_000
NAMES_PER_FILE = 50_000  # ext4 allows a file 65,000 names


def make_files(folder: str, count: int) -> list[str]:
    """Most are hard links, which are quicker to make."""
    paths = [f"{folder}/{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index % NAMES_PER_FILE:
            os.link(paths[index - 1], path)
        else:
            Path(path).touch()
    return paths


def many_strings(folder: str) -> None:
    paths = make_files(folder, COUNT)
    captions = [f"a photo of thing number {index}" for index in range(COUNT)]
    contestants = {
        "identity": lambda: _identity.of(paths),
        "a stat of each": lambda: sum(os.stat(path).st_size for path in paths),
        "captions": lambda: _identity.of(captions),
    }
    times = race(contestants, rounds=7)
    report_pair(f"{COUNT:,} paths", times, "<= 5")
    report("as many captions / paths", ratios(times["captions"], times["identity"]), "<= 1")


def large_array() -> None:
    array = np.ones(256 << 20, np.uint8)
    contestants = {
        "identity": lambda: _identity.of(array),
        "SHA-256": lambda: hashlib.sha256(array.data),
    }
    report_pair("an array of 256 MiB", race(contestants, rounds=3), "<= 1.2")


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
    times = race(
        {
            "watched": watched,
            "plain": decode,
            "check": lambda: _identity.are_unchanged(stamps),
            "generators": _identity.random_state,
        },
        rounds=300,
    )
    report_pair("a JPEG decode", times, "<= 1.2")
    report("a decode / the check of its file", ratios(times["plain"], times["check"]), ">= 50")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        one_sample(folder)
        large_array()
        many_strings(folder)


if __name__ == "__main__":
    main()
