"""The C calls that we need, because Python's own versions will not do.

Python's mmap keeps an fd per mapping and cannot pick an address. A Python that was built against
an old glibc, as conda's are, knows nothing of memfds, seals or pidfds.
"""

import ctypes
import os
import signal
from collections.abc import Iterable
from ctypes import c_int, c_int64, c_long, c_size_t, c_void_p

PROT_NONE = 0
MAP_FIXED = 0x10
MAP_NORESERVE = 0x40 if os.uname().machine.startswith("ppc") else 0x4000
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
F_ADD_SEALS = 1033
F_GET_SEALS = 1034
F_SEAL_SEAL = 1
F_SEAL_SHRINK = 2
F_SEAL_GROW = 4
F_SEAL_WRITE = 8
FIXED_SIZE_SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL
IMMUTABLE_SEALS = FIXED_SIZE_SEALS | F_SEAL_WRITE
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_SYS_PIDFD_OPEN = 434  # on every architecture that torch runs on
_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_SOFT = 1
_SIGSET_BYTES = 128
_RWLOCK_BYTES = 64  # no less than a pthread_rwlock_t, which is ready for use when zeroed

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
_libc.calloc.argtypes = [c_size_t, c_size_t]
_libc.calloc.restype = c_void_p
_MAP_FAILED = c_void_p(-1).value

munmap = _libc.munmap
madvise = _libc.madvise
memmove = ctypes.memmove  # releases the GIL, as all of these do
read = ctypes.string_at

# The same library, but no other thread runs Python while one of these calls does.
holding_gil = ctypes.PyDLL(None)
holding_gil.mmap.argtypes = _libc.mmap.argtypes
holding_gil.mmap.restype = c_void_p
holding_gil.munmap.argtypes = _libc.munmap.argtypes
holding_gil.madvise.argtypes = _libc.madvise.argtypes
holding_gil.memcmp.argtypes = [c_void_p, c_void_p, c_size_t]
holding_gil.memmove.argtypes = [c_void_p, c_void_p, c_size_t]
holding_gil.memmove.restype = c_void_p
holding_gil.memset.argtypes = [c_void_p, c_int, c_size_t]
holding_gil.memset.restype = c_void_p
holding_gil.pread.argtypes = [c_int, c_void_p, c_size_t, c_int64]


def return_free_memory() -> None:
    """Give freed memory back to the kernel.

    glibc holds on to freed blocks of up to 32 MiB, and most of a model's tensors are that small.
    """
    trim = getattr(_libc, "malloc_trim", None)
    if trim:
        trim(0)


def end_openmp_threads() -> None:
    """End the pool of threads that torch has started for this thread's parallel operations.

    A forked child would wait for ever for those threads. torch starts new ones when it needs them.
    """
    pause = getattr(_libc, "omp_pause_resource_all", None)
    if pause:
        pause(_OMP_PAUSE_SOFT)


def can_run_threads(count: int) -> bool:
    """Whether this many more threads can run at once, found by starting them and ending them.

    glibc keeps their stacks, so the next threads need no new addresses.
    """
    process = os.getpid()
    # Each thread waits for this lock. It is not Python's memory, which an interrupt would free.
    gate = c_void_p(_checked(_libc.calloc(1, _RWLOCK_BYTES), None))
    started: list[c_void_p] = []
    clocks = [c_int() for _ in range(count)]
    _libc.pthread_rwlock_wrlock(gate)
    try:
        for clock in clocks:
            thread = c_void_p()
            if _libc.pthread_create(ctypes.byref(thread), None, _libc.pthread_rwlock_rdlock, gate):
                break
            started.append(thread)
            _libc.pthread_getcpuclockid(thread, ctypes.byref(clock))
    finally:
        _libc.pthread_rwlock_unlock(gate)
        for thread in started:
            if os.getpid() == process:  # a signal handler may have forked
                _libc.pthread_join(thread, None)
    _libc.free(gate)
    # A joined thread counts against the limits for a moment more, for as long as it has a clock.
    for clock in clocks[: len(started)]:
        while clock.value and _libc.clock_getres(clock, None) == 0:
            os.sched_yield()
    return len(started) == count


def signal_set(numbers: Iterable[int]) -> bytes:
    """A `sigset_t` with these signals."""
    signals = ctypes.create_string_buffer(_SIGSET_BYTES)
    for number in numbers:
        _libc.sigaddset(signals, number)
    return signals.raw


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def mmap(
    address: int, size: int, protection: int, flags: int, fd: int = -1, offset: int = 0
) -> int:
    return _checked(_libc.mmap(address, size, protection, flags, fd, offset), _MAP_FAILED)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(c_long(_SYS_PIDFD_OPEN), c_long(pid), c_long(0)))


def _checked(result: int, failure: int | None = -1) -> int:
    if result == failure:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
