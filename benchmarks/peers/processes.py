"""An object in another process, and ending a process with all that it started."""

import contextlib
import multiprocessing
import resource
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import psutil


class Failure(Exception):
    """A contestant could not do a job. The table shows the message up to its colon."""


class Remote:
    """Calls the methods of `build(*arguments)`, which lives in a newly spawned process."""

    def __init__(self, build: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, build, arguments))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def call(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(patience):
                raise Failure(f"too slow: a step took over {patience:g} s")
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise Failure(
                f"crashed: a process ended with status {self._process.exitcode}"
            ) from None
        if isinstance(reply, Failure):
            raise reply
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, build: Callable[..., object], arguments: tuple[object, ...]) -> None:
    try:
        target = build(*arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(target, method)(*arguments))
    except EOFError:
        return
    except Exception as error:
        pipe.send(_failure_of(error))
        traceback.print_exc()
        pipe.poll(None)  # our children stay our children until the caller has ended them


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    last_line = (str(error).strip().splitlines() or [""])[-1]
    if "Too many open files" in last_line:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return Failure(f"out of fds: the limit is {limit:,}")
    if "unable to mmap" in last_line:
        with open("/proc/sys/vm/max_map_count") as file, open("/proc/self/maps") as maps:
            if (most := int(file.read())) <= sum(1 for _ in maps) + 100:
                return Failure(f"out of mappings: vm.max_map_count is {most:,}")
    return Failure(f"{type(error).__name__}: {last_line:.160}")


def end(roots: Iterable[psutil.Process]) -> None:
    """Kill these processes and their descendants, and wait until they have gone."""
    found = set()
    spared = set()
    waiting = list(roots)
    while waiting:
        if (process := waiting.pop()) in found:
            continue
        found.add(process)
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == "torch_shm_manager":
                spared.add(process)  # it unlinks its users' files in /dev/shm, then exits
            else:
                process.suspend()  # so that it starts nothing after we have looked
                waiting += process.children()
    for process in found - spared:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    _wait(found, seconds=60)


def _wait(processes: set[psutil.Process], seconds: float) -> None:
    """Unlike `psutil.wait_procs`, this leaves the reaping to each process's parent."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
