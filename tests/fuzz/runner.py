"""Try one input for each seed, in a child whose memory and CPU time are capped.

A target's `attempt(random)` makes an input from `random` alone, and returns whether the parser
accepted it. Any exception is a finding, and so is the child's death.
"""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import resource
import signal
import sys
import time
import traceback
from random import Random

import psutil

from shmtensor import ShmTensorError
from tests.harness import MIB

SPARE_MEMORY = 512 * MIB
CPU_SECONDS = 5  # for one input, which should take milliseconds. A busy machine does not add to it.
_EXHAUSTION = ("MemoryError", "RecursionError", "can't allocate memory")


class Tally(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("inputs", "accepted", "failed")]


def cap_memory(pid=0):
    used = psutil.Process(pid or None).memory_info().data
    resource.prlimit(pid, resource.RLIMIT_DATA, (used + SPARE_MEMORY, used + SPARE_MEMORY))


def check_message(message):
    """Without our cap, such a refusal would have come only once the machine had run out."""
    assert not any(sign in message for sign in _EXHAUSTION), message


@contextlib.contextmanager
def may_refuse():
    try:
        yield
    except ShmTensorError as error:
        check_message(str(error))


def run(name, attempt, seeds, seconds):
    context = multiprocessing.get_context("fork")
    deadline = time.monotonic() + seconds
    tally = context.RawValue(Tally)
    while tally.inputs < len(seeds) and time.monotonic() < deadline:
        child = context.Process(target=_work, args=(name, attempt, seeds, deadline, tally))
        child.start()
        child.join()
        status = child.exitcode
        if status:
            cause = "it spins" if status == -signal.SIGPROF else f"it died with status {status}"
            _report(name, seeds[tally.inputs], cause)
            tally.inputs += 1
            tally.failed += 1
    return tally


def _work(name, attempt, seeds, deadline, tally):
    cap_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    # The signal kills, since a loop in C would never run a handler of ours.
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    reported = set()
    for seed in seeds[tally.inputs :]:
        if time.monotonic() > deadline:
            break
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            tally.accepted += attempt(Random(seed))
        except Exception as error:
            tally.failed += 1
            last = traceback.extract_tb(error.__traceback__)[-1]
            kind = (type(error), last.filename, last.lineno, str(error)[-20:])
            if kind not in reported:
                reported.add(kind)
                _report(name, seed, traceback.format_exc(limit=-8))
        signal.setitimer(signal.ITIMER_PROF, 0)
        tally.inputs += 1


def _report(name, seed, cause):
    command = f"python -m tests.fuzz {name} --first {seed} --inputs 1"
    print(f"FINDING, which '{command}' repeats:\n{cause}", file=sys.stderr, flush=True)
