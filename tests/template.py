"""A process that imports some modules and then forks on request. launcher.py starts it.

    python template.py IMPORTS SOCKET_FD

It never connects to a daemon or computes anything, so its forks inherit modules and no more.
"""

import gc
import importlib
import json
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import types

MAX_REQUEST = 1 << 20


def modules_to_import(imports):
    if imports == "shmtensord":
        return modules_of_a_daemon()
    return {
        "shmtensor_ctl": ["shmtensor_ctl.cli", "shmtensor.client"],
        "numpy": ["numpy", "shmtensor.client"],
        "torch": ["numpy", "shmtensor.client", "torch"],
    }[imports]


def modules_of_a_daemon():
    """Start one that stops at once, and see which of our modules it imports."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-X", "importtime", "-m", "shmtensord", "--address", folder]
        command += ["--shm-dir", folder, "--exit-when-idle", "0.001"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall(r"^import time:.* (shmtensor\S*)$", log, re.MULTILINE)


def serve(requests):
    """Returns only in a fork, with the arguments of the `python` that it stands for."""
    while True:
        data, fds, _, _ = socket.recv_fds(requests, MAX_REQUEST, 4)
        if not data:
            sys.exit()
        request = json.loads(data)
        answers, *streams = fds
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer(answers, os.waitstatus_to_exitcode(status) if ended else None)
        elif os.fork():
            for fd in fds:
                os.close(fd)
        else:
            requests.close()
            take_on(streams, request["env"], request["folder"], request["session"])
            answer(answers, os.getpid())  # only now, since the test may signal its session at once
            return request["arguments"]


def answer(fd, value):
    try:
        os.write(fd, f"{json.dumps(value)}\n".encode())
    except BrokenPipeError:
        pass  # the test was interrupted
    finally:
        os.close(fd)


def take_on(streams, env, folder, session):
    """Give this process what it would have had if the test had started it."""
    if session:
        os.setsid()
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    # Python's own `random` seeds itself again after a fork. These do not.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "multiprocessing.process" in sys.modules:
        process = sys.modules["multiprocessing.process"]
        process.current_process().authkey = os.urandom(32)
        process.ORIGINAL_DIR = folder


def run_as_python(option, target, *arguments):
    """Do what `python -c CODE` or `python -m MODULE` does."""
    main = types.ModuleType("__main__")
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    sys.argv = [option, *arguments]
    if option == "-c":
        sys.path.insert(0, "")
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.path.remove(os.path.dirname(os.path.realpath(__file__)))
    for name in modules_to_import(sys.argv[1]):
        importlib.import_module(name)
    gc.freeze()  # or a collection in each fork would copy every page
    run_as_python(*serve(socket.socket(fileno=int(sys.argv[2]))))
