"""shmtensor, with its default settings."""

import subprocess
import sys
import time

import shmtensor
from benchmarks.peers.contestants import Contestant
from benchmarks.peers.tensors import Entries


class Shmtensor(Contestant):
    def serve(self) -> None:
        self._daemon = subprocess.Popen(
            [sys.executable, "-m", "shmtensord", "--address", self.folder]
        )

    def connect(self) -> None:
        self._client = shmtensor.connect(self.folder, timeout=60)

    def publish(self, entries: Entries) -> list[str]:
        named = {f"entry-{n}": entry for n, entry in enumerate(entries)}
        if len(named) > 1:
            self._client.put_many(named)
        else:
            self._client.put(*next(iter(named.items())))
        return list(named)

    def get(self, message: list[str]) -> Entries:
        return self._client.get_many(message) if message[1:] else [self._client.get(message[0])]

    def delete(self, published: list[str]) -> None:
        for name in published:
            self._client.delete(name)
        while self._client.stats().used_bytes:  # or freeing would fall in the next one's turn
            time.sleep(0.01)
