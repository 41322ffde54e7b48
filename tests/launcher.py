"""Starts Python programs as forks of a process that has imported their modules already.

Python takes far longer to import torch, the daemon or `shmtensor-ctl` than most tests take to use
them. So for each set of imports there is a *template*, a process that makes them and then only
forks (see template.py). It starts when a test first needs it.

A fork is a new process with the test's environment, folder and streams. It runs as `__main__`, has
random state of its own, and exits as any program does. It differs from a new interpreter in three
ways: the template is its parent, /proc shows the template's command line and environment, and the
forks of one template hash strings alike.

`Launcher.start` gives a new interpreter wherever it can tell that a fork would not do. Otherwise a
test asks for one with `launcher=None`, or for all its processes with the marker `no_launcher`.
"""

import ast
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

TEMPLATE = Path(__file__).with_name("template.py")
COMMANDS = ("shmtensord", "shmtensor_ctl")
# No import reads these, so a fork can have other values than its template.
READ_WHEN_USED = re.compile(r"SHMTENSOR_.*|XDG_RUNTIME_DIR|PYTEST_CURRENT_TEST")
# Code that asks what is imported, or that must run before something is.
NEEDS_A_NEW_INTERPRETER = re.compile(r"sys\.(modules|meta_path)|importlib|gevent|eventlet|\bhash\(")


class Launcher:
    def __init__(self):
        self._lock = threading.Lock()
        self._templates = {}
        self._usual = None

    def enable(self):
        """Fork from now on, for as long as this process stays in its present circumstances."""
        self._usual = circumstances(os.environ)

    def disable(self):
        self._usual = None

    def start(self, command, *, env=None, imports=None, **options):
        """As `subprocess.Popen`, in text mode. For `python -c`, `imports` names the template."""
        command = [str(word) for word in command]
        env = dict(os.environ if env is None else env)
        if command[:2] == [sys.executable, "-m"] and command[2] in COMMANDS:
            imports = command[2]
        if not imports or circumstances(env) != self._usual:
            return subprocess.Popen(command, env=env, text=True, **options)
        with self._lock:
            if imports not in self._templates:
                self._templates[imports] = Template(imports, read_at_start(env))
        return Forked(self._templates[imports], command, env, **options)

    def close(self):
        self.disable()
        while self._templates:
            self._templates.popitem()[1].close()


LAUNCHER = Launcher()


def circumstances(env):
    """What a new interpreter would take over from this process, and a fork would not."""
    return (
        read_at_start(env),
        re.findall(r"(?m)^(?:Pid|Umask|Uid|Gid|Cpus_allowed):.*", read_own("status")),
        read_own("cgroup"),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )


def read_at_start(env):
    return {key: value for key, value in env.items() if not READ_WHEN_USED.fullmatch(key)}


def read_own(name):
    return Path("/proc/self", name).read_text()


def template_for(code):
    """The template that suits a `Program` with this code, or None if none does.

    It has torch only if the code starts by importing torch, since shmtensor behaves differently
    once torch is there.
    """
    if NEEDS_A_NEW_INTERPRETER.search(code):
        return None
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Import):
            modules = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            modules = [statement.module]
        else:
            break
        if any(module.partition(".")[0] == "torch" for module in modules):
            return "torch"
    return "numpy"


class Template:
    def __init__(self, imports, env):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, TEMPLATE, imports, str(theirs.fileno())],
                # Python sets up its streams by what they are, and those of most forks are pipes.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=env,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, fds=(), **request):
        """Each answer has its own pipe, so that an interrupted test leaves none for the next."""
        reading, writing = os.pipe()
        with open(reading) as answer:
            try:
                socket.send_fds(self._socket, [json.dumps(request).encode()], [writing, *fds])
            finally:
                os.close(writing)
            line = answer.readline()
        assert line, f"the template gave no answer; its status is {self._process.poll()}"
        return json.loads(line)

    def close(self):
        self._socket.close()
        with self._process:
            self._process.kill()


class Forked:
    """The part of `subprocess.Popen` that tests use, for a child of a template."""

    def __init__(self, template, command, env, start_new_session=False, **streams):
        self._template = template
        self.args = command
        self.returncode = None
        fds = []
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            ours, theirs = open_stream(number, streams.pop(name, None))
            setattr(self, name, ours)
            fds.append(theirs)
        try:
            assert not streams, f"a fork has no option {list(streams)}"
            self.pid = template.ask(
                fds, arguments=command[1:], env=env, folder=os.getcwd(), session=start_new_session
            )
        finally:
            for fd in fds:
                os.close(fd)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._template.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def open_stream(number, choice):
    """For one of Popen's three streams: our end if it is a pipe, and a new fd for the child."""
    if choice != subprocess.PIPE:
        return None, os.dup(number if choice is None else choice.fileno())
    reading, writing = os.pipe()
    if number == 0:
        return open(writing, "w"), reading
    return open(reading), writing
