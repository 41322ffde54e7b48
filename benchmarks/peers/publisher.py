"""A contestant's main process: it starts the server and the workers, and publishes."""

import ctypes
import gc
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.peers import contestants, tensors
from benchmarks.peers.jobs import Job
from benchmarks.peers.processes import Failure
from benchmarks.peers.worker import Worker


class Publisher:
    def __init__(self, name: str, folder: Path, noise: Path, model_folder: Path | None) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # as torch's docs advise
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        self._noise = noise
        self._model_folder = model_folder
        self._worker_arguments = (name, folder, model_folder)
        self._contestant = contestants.load(name, folder)
        self._contestant.serve()
        self._contestant.connect()
        self._workers = [self._contestant.start_worker(Worker, *self._worker_arguments)]
        self._holders: list[contestants.Started] = []
        self._published: list[Any] = []
        self._source: tensors.Source | None = None
        self._digests: dict[bool, int] = {}
        gc.freeze()  # as in the workers

    def set_workers(self, count: int) -> list[int]:
        """Returns their pids, once they are all ready."""
        while len(self._workers) > count:
            self._workers.pop().stop()
        while len(self._workers) < count:
            self._workers.append(self._contestant.start_worker(Worker, *self._worker_arguments))
        return [worker.call("pid") for worker in self._workers]

    def prepare(self, job: Job) -> None:
        self._is_model = job.is_model
        self._source = None if job.is_model else tensors.Source(job, self._noise)
        entries = self._entries()
        self._digests = {whole: tensors.digest(entries, whole=whole) for whole in (False, True)}

    def drop_source(self) -> None:
        self._source = None
        ctypes.CDLL(None).malloc_trim(0)  # or a freed source on the heap would count as memory

    def publish(self) -> float:
        entries = self._entries()
        gc.collect()
        began = time.perf_counter()
        self._published = self._contestant.publish(entries)
        return time.perf_counter() - began

    def get(self, number: int, check_whole: bool) -> tuple[float, float]:
        """One worker's seconds for a get, and for that with the first read. It keeps holding."""
        worker = self._workers[number]
        self._holders.append(worker)
        began = time.perf_counter()
        message = self._contestant.message(self._published)
        sending = time.perf_counter() - began
        got, read = worker.call("get", message, self._is_model)
        if worker.call("digest", check_whole) != self._digests[check_whole]:
            raise Failure("wrong values")
        return sending + got, sending + read

    def delete(self) -> None:
        while self._holders:
            self._holders.pop().call("release")
        self._contestant.delete(self._published)
        self._published = []

    def _entries(self) -> tensors.Entries:
        if self._model_folder and self._is_model:
            from benchmarks.peers.model import load_weights

            return [load_weights(self._model_folder)]
        assert self._source
        return self._source.entries()
