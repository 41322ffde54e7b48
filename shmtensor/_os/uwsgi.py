"""Making uWSGI fork as Python does.

By default it forks each worker from C, whatever the other threads are doing. If one of ours just
then holds Python's global lock, the worker waits for that lock for ever.
"""

import ctypes
import os
import sys

from shmtensor.errors import InvalidRequestError

_OPTION = "py-call-uwsgi-fork-hooks"
# uWSGI imports a mount only after the step in which the fork hooks need it to let go of the global
# lock. With those hooks its mules crash, and a spooler is forked as a mule is.
_CONFLICTS = ("mount", "mule", "spooler")


def make_forks_safe() -> None:
    """In the process that uWSGI forks its workers from, turn its fork hooks on, or else raise.

    uWSGI then lets go of the global lock once it has imported the program, and takes it for each
    fork, just as if the option had been there from the start.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "masterpid"):
        return
    master = uwsgi.masterpid()  # with none, the first worker forks the others, if there are any
    will_fork = master == os.getpid() if master else uwsgi.numproc > 1
    if uwsgi.worker_id() or not will_fork:
        return
    conflicts = [option for option in uwsgi.opt if option.startswith(_CONFLICTS)]
    if conflicts:
        raise _unsafe(f"which it cannot do safely with --{conflicts[0]}")
    set_option = getattr(ctypes.PyDLL(None), "uwsgi_manage_opt", None)
    if not (set_option and set_option(_OPTION.encode(), None)):
        raise _unsafe(f"and this release of it has no --{_OPTION} to do that safely")


def _unsafe(reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"cannot connect before uWSGI forks its workers, {reason}; pass --lazy-apps, so that "
        "only the workers import the code that connects"
    )
