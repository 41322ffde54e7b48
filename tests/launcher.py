"""Forks daemons from a process that has imported their code already.

Python takes far longer to import the daemon than most tests take to use it. A forked daemon is
still a new process that runs the command's `main`, with the test's flags and environment.
"""

import gc
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time


class Launcher:
    def __init__(self):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, flags, log):
        pid = self.ask(flags=flags, log=str(log), folder=os.getcwd(), env=dict(os.environ))
        return Forked(self, pid)

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


class Forked:
    """The part of `subprocess.Popen` that tests use, for a child of the launcher."""

    def __init__(self, launcher, pid):
        self._launcher, self.pid, self.returncode = launcher, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._launcher.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"pid {self.pid} still runs after {timeout} s"
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    """Answer each line of standard input with a line."""
    from shmtensord.cli import main

    for name in modules_of_a_daemon():
        importlib.import_module(name)
    gc.freeze()  # or a collection in each fork would copy every page
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if ended else None), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            take_on(**request)
            sys.exit(main())


def modules_of_a_daemon():
    """Start one that stops at once, and see which of our modules it imports."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-X", "importtime", "-m", "shmtensord", "--address", folder]
        command += ["--shm-dir", folder, "--exit-when-idle", "0.001"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall(r"^import time:.* (shmtensor\S*)$", log, re.MULTILINE)


def take_on(flags, log, folder, env):
    """Give this process what it would have had if the test had started it."""
    with open(os.devnull, "r+") as nothing, open(log, "a") as log_file:
        for fd, file in enumerate((nothing, nothing, log_file)):
            os.dup2(file.fileno(), fd)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["shmtensord", *flags]


if __name__ == "__main__":
    serve()
