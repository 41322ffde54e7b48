"""Making uWSGI fork as Python does.

By default its master forks each worker from C, whatever its other threads are doing. A follower's
thread may just then hold Python's global lock, or have bound half a model.
"""

import ctypes
import os
import sys
import threading

# uWSGI imports a mount only after the step in which the fork hooks need it to let go of the global
# lock. With those hooks its mules crash, and a spooler is forked as a mule is.
_CONFLICTS = ("mount", "mule", "spooler")


def run_fork_hooks() -> None:
    """In uWSGI's master, turn `--py-call-uwsgi-fork-hooks` on, if this release has it.

    uWSGI then lets go of the global lock once it has imported the program, and takes it for each
    fork, just as if the option had been there from the start.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "masterpid"):
        return
    if any(option.startswith(_CONFLICTS) for option in uwsgi.opt):
        return
    if uwsgi.masterpid() == os.getpid() == threading.get_native_id():
        set_option = getattr(ctypes.PyDLL(None), "uwsgi_manage_opt", None)
        if set_option:
            set_option(b"py-call-uwsgi-fork-hooks", None)
