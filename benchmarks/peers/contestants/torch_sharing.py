"""torch.multiprocessing, under each of its strategies: what its queues do at either end."""

import pickle
from multiprocessing.reduction import ForkingPickler

import torch.multiprocessing

from benchmarks.peers.contestants import Contestant
from benchmarks.peers.tensors import Entries


class FileDescriptor(Contestant):
    strategy = "file_descriptor"

    def connect(self) -> None:
        torch.multiprocessing.set_sharing_strategy(self.strategy)

    def publish(self, entries: Entries) -> Entries:
        return [{key: tensor.share_memory_() for key, tensor in each.items()} for each in entries]

    def message(self, published: Entries) -> bytes:
        return bytes(ForkingPickler.dumps(published))

    def get(self, message: bytes) -> Entries:
        entries: Entries = pickle.loads(message)
        return entries


class FileSystem(FileDescriptor):
    strategy = "file_system"
