"""Vineyard, through its own torch integration, with no etcd and no RPC port."""

import subprocess
import time
from pathlib import Path

import vineyard
from vineyard.contrib.ml.torch import torch_context

from benchmarks.peers.contestants import Contestant
from benchmarks.peers.processes import Failure
from benchmarks.peers.tensors import Entries


class Vineyard(Contestant):
    def serve(self) -> None:
        program = Path(vineyard.__file__).parent / "bdist/vineyardd"
        socket = self.folder / "socket"
        self._daemon = subprocess.Popen([program, "--meta=local", "--norpc", "--socket", socket])
        while not socket.exists():
            if self._daemon.poll() is not None:
                raise Failure(f"vineyardd ended with status {self._daemon.returncode}")
            time.sleep(0.05)

    def connect(self) -> None:
        # `config` keeps it from the machine's own file, which may name other hosts.
        self._client = vineyard.connect(str(self.folder / "socket"), config=str(self.folder))
        self._context = torch_context(self._client)
        self._context.__enter__()  # for good, so that entering is not timed

    def publish(self, entries: Entries) -> list[int]:
        return [int(self._client.put(entry)) for entry in entries]

    def get(self, message: list[int]) -> Entries:
        return [self._client.get(vineyard.ObjectID(number)) for number in message]

    def delete(self, published: list[int]) -> None:
        self._client.delete([vineyard.ObjectID(number) for number in published])
