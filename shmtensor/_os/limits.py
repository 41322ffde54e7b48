"""The errors by which the kernel says that this process is out of fds, threads or address space."""

import contextlib
import errno
import mmap
import resource
from collections.abc import Iterator
from functools import partial

from shmtensor._os import libc
from shmtensor._os.threads import without_signals
from shmtensor._units import MIB
from shmtensor.errors import OutOfSpaceError

_NO_THREAD = "can't start new thread"  # its stack needs addresses, and Python gives no errno


def refusal(error: BaseException) -> OutOfSpaceError | None:
    """What to raise in this error's place, if a limit has caused it."""
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.EMFILE, errno.ENFILE):
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return OutOfSpaceError(
            f"this process is out of file descriptors (its limit is {limit}); close some files, "
            "or raise 'ulimit -n'"
        )
    if code == errno.ENOMEM:
        return OutOfSpaceError(
            "this process cannot map more memory; check 'ulimit -v', vm.max_map_count and "
            "vm.overcommit_memory"
        )
    if isinstance(error, RuntimeError) and str(error) == _NO_THREAD:
        return _out_of_threads()
    return None


def refuse(error: BaseException) -> None:
    """Raise `OutOfSpaceError` if a limit has caused this error."""
    out_of_space = refusal(error)
    if out_of_space:
        raise out_of_space from error


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """As `refuse`, for whatever the block raises."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        refuse(error)
        raise


def require_room_for_threads(count: int) -> None:
    """Raise unless so many threads can start, with some addresses to spare for their work."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        stack, _ = resource.getrlimit(resource.RLIMIT_STACK)  # also each new thread's, if it is set
        mapped(-1, count * (max(stack, 8 * MIB) + MIB), mmap.MAP_PRIVATE).close()
    if not without_signals(partial(libc.can_run_threads, count)):
        raise _out_of_threads()


def _out_of_threads() -> OutOfSpaceError:
    return OutOfSpaceError(
        "this process cannot start a thread; check 'ulimit -v', 'ulimit -u' and its cgroup's "
        "pids.max"
    )


def mapped(fd: int, size: int, flags: int = mmap.MAP_SHARED, offset: int = 0) -> mmap.mmap:
    """Python's own mapping, which takes an fd as well as addresses."""
    with refusing():
        return mmap.mmap(fd, size, flags, offset=offset)
