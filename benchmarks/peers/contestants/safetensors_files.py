"""One safetensors file for each entry, mapped from the page cache."""

import os

import safetensors.torch

from benchmarks.peers.contestants import Contestant
from benchmarks.peers.tensors import Entries


class Safetensors(Contestant):
    def publish(self, entries: Entries) -> list[str]:
        paths = [f"{self.folder}/{n}.safetensors" for n in range(len(entries))]
        for entry, path in zip(entries, paths, strict=True):
            safetensors.torch.save_file(entry, path)
        return paths

    def get(self, message: list[str]) -> Entries:
        return [safetensors.torch.load_file(path) for path in message]

    def delete(self, published: list[str]) -> None:
        for path in published:
            os.unlink(path)
