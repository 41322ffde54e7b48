"""What is published: tensors that carry their own checksum, and the stamp of their order."""

import zlib

import numpy as np
import torch

_LENGTHS = [3, 100, 512, 5000, 40_000, 300_000]  # the last takes a huge page
_WEIGHTS = [4, 4, 4, 4, 2, 1]
_NOISE = np.random.default_rng(0).integers(1 << 62, size=max(_LENGTHS)) * 2 + 1


def _checksum(key, words):
    """Each word has a random odd factor, so it shows if it is changed or in another's place."""
    return words[1:].dot(_NOISE[1 : len(words)]) ^ zlib.crc32(key.encode())


def part(key, stamp, length):
    """int64s: the checksum, the stamp, and noise."""
    words = _NOISE[:length] * (2 * stamp + 1)
    words[1] = stamp
    words[0] = _checksum(key, words)
    return torch.from_numpy(words).clone()


def tree(keys, stamp, random):
    return {key: part(key, stamp, random.choices(_LENGTHS, _WEIGHTS)[0]) for key in keys}


def model(stamp):
    """A tree whose shapes never change."""
    return {key: part(key, stamp, length) for key, length in zip("abc", _LENGTHS[1:], strict=False)}


def batch_names(name):
    return [name, *(f"{name}/{number}" for number in range(3))]


def batch(name, stamp, random):
    return {each: tree("abc", stamp, random) for each in batch_names(name)}


def verify(tensors):
    """Read every byte. Gives each part's stamp."""
    stamps = {}
    for key, tensor in (tensors if isinstance(tensors, dict) else {"only": tensors}).items():
        if key != "scratch":
            words = np.asarray(tensor)
            assert words[0] == _checksum(key, words), (
                f"wrong bytes in {key!r}, of {words.nbytes} bytes and stamped {words[1]}"
            )
            stamps[key] = int(words[1])
    return stamps
