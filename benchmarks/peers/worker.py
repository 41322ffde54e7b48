"""A process that gets what was published, and times itself."""

import gc
import os
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import contestants, tensors


class Worker:
    def __init__(self, name: str, folder: Path, model_folder: Path | None) -> None:
        torch.set_num_threads(1)  # as Ray does for its actors
        self._contestant = contestants.load(name, folder)
        self._contestant.connect()
        self._held: tensors.Entries = []
        self._skeleton = None
        if model_folder:
            from benchmarks.peers.model import Skeleton

            self._skeleton = Skeleton(model_folder)
        gc.freeze()  # or collecting between turns would take longer than most turns

    def pid(self) -> int:
        return os.getpid()

    def get(self, message: Any, is_model: bool) -> tuple[float, float]:
        """Seconds until it has the tensors, and until it has also used them once."""
        began = time.perf_counter()
        self._held = self._contestant.get(message)
        got = time.perf_counter()
        if self._skeleton and is_model:
            self._skeleton.run(self._held[0])
        else:
            tensors.read_every_page(self._held)
        return got - began, time.perf_counter() - began

    def digest(self, whole: bool) -> int:
        return tensors.digest(self._held, whole=whole)

    def release(self) -> None:
        if self._skeleton:
            self._skeleton.unbind()
        self._held = []
        gc.collect()
