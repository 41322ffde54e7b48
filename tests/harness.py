"""Real daemons and real processes, for every test."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import shmtensor
from shmtensor._wire.address import is_served
from tests.launcher import LAUNCHER, template_for

ROOT = Path(__file__).parent.parent
STRATEGIES = ["file_descriptor", "file_system"]
START_METHODS = ["fork", "spawn", "forkserver"]
MIB = 1 << 20
PATIENCE = 60

multiprocessing.set_forkserver_preload(["torch"])


def wait_until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"not true within {timeout} s"
        time.sleep(0.005)


def is_gone(pid):
    """A zombie still has its files, and so its sockets and locks, until its last thread ends."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def stop(pid):
    """SIGSTOP a process, and wait until it has stopped."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def mapped_file(tensor):
    """The name of the file that a tensor or array lies in, which is empty for private memory."""
    address = tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *rest = line.split(maxsplit=5)
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= address < high:
            return rest[4] if len(rest) > 4 and rest[4].startswith("/") else ""
    raise AssertionError("the tensor points at no mapping")


def torchscript():
    """`torch.jit`, for a test that makes a ScriptModule."""
    import torch

    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch can no longer make TorchScript")
    return torch.jit


def with_small_tmpfs(folder, size):
    """A command prefix that runs a program with a tmpfs of its own over `folder`."""
    unshare = ["unshare", "--mount"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    prefix = [*unshare, "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"']
    probe = [*prefix, str(folder), "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs in a mount namespace")
    return [*prefix, str(folder)]


def start_process(launcher, command, imports=None, **options):
    if launcher:
        return launcher.start(command, imports=imports, **options)
    return subprocess.Popen(command, text=True, **options)


class Daemon:
    """The `shmtensord` command. With `launcher=None`, neither it nor its `ctl` is a fork."""

    def __init__(self, address, *flags, prefix=(), launcher=LAUNCHER):
        self.address = Path(address)
        self.shm_dir = Path(tempfile.mkdtemp(prefix="test-", dir="/dev/shm"))
        self._log = self.address.with_suffix(".log")
        self._flags = ["--address", str(address), "--shm-dir", str(self.shm_dir), *flags]
        self._command = [*prefix, sys.executable, "-m", "shmtensord", *self._flags]
        self._launcher = launcher
        try:
            self.start()
        except BaseException:
            self.process.kill()
            shutil.rmtree(self.shm_dir)
            raise

    def start(self):
        with self._log.open("a") as log:
            self.process = start_process(self._launcher, self._command, stderr=log)
        wait_until(lambda: self.process.poll() is not None or is_served(self.address))
        assert self.process.poll() is None, self.log()
        self.pid = self._wait_for_serving_process()

    def _wait_for_serving_process(self):
        try:
            with self.connect(label="harness") as client:
                return client.stats().pid
        except shmtensor.ShmTensorError as error:
            if "protocol" not in str(error):
                raise
        # It is of another release, and its refusal shows that it is serving.
        (serving,) = psutil.Process(self.process.pid).children()
        return serving.pid

    def connect(self, **options):
        return shmtensor.connect(self.address, **{"timeout": PATIENCE} | options)

    def ctl(self, *arguments, check=True):
        command = [sys.executable, "-m", "shmtensor_ctl", "--address", str(self.address)]
        command += map(str, arguments)
        with tempfile.TemporaryFile("w+") as errors:
            process = start_process(self._launcher, command, stdout=subprocess.PIPE, stderr=errors)
            try:
                with process.stdout:
                    output = process.stdout.read()
                status = process.wait()
            finally:
                process.kill()
            errors.seek(0)
            result = subprocess.CompletedProcess(command, status, output, errors.read())
        assert not check or result.returncode == 0, result.stderr
        return result

    def files(self):
        return [path for path in self.shm_dir.rglob("*") if path.is_file()]

    def segment_fds(self):
        """The shared memory that the daemon has open."""
        targets = []
        folders = [Path(f"/proc/{pid}/fd") for pid in (self.pid, self.process.pid)]
        for link in [link for folder in folders for link in folder.iterdir()]:
            with contextlib.suppress(FileNotFoundError):
                if link.is_file():
                    targets.append(os.readlink(link))
        return [target for target in targets if target.startswith(("/memfd:shm", "/dev/shm/"))]

    def wait_until_empty(self):
        """No byte, lease, fd or file is left."""
        with self.connect() as client:
            wait_until(lambda: client.list(all=True) == [])
            stats = client.stats()
        assert (stats.used_bytes, stats.num_leases) == (0, 0)
        wait_until(lambda: not self.segment_fds())
        assert self.files() == list(self.address.glob("state/*.*")) == []
        assert not any(slot[:1].isalpha() for slot in self.slots())

    def slots(self):
        """The contents of each slot for a record, full or empty."""
        path = self.address / "state/slots"
        data = path.read_bytes() if path.exists() else b""
        return [data[start : start + 4096] for start in range(0, len(data), 4096)]

    def log(self):
        return self._log.read_text()

    def crash(self):
        """kill -9 the serving process, and wait for the next."""
        os.kill(self.pid, signal.SIGKILL)
        wait_until(lambda: is_gone(self.pid))
        self.pid = self._wait_for_serving_process()

    def kill(self):
        """kill -9 the supervisor, which takes the serving process with it."""
        self.process.kill()
        self.process.wait()
        wait_until(lambda: is_gone(self.pid))

    def reboot(self):
        """Kill the daemon, wipe all that lies in memory, and start it again."""
        self.kill()
        shutil.rmtree(self.address)
        shutil.rmtree(self.shm_dir)
        self.shm_dir.mkdir(0o700)
        self.start()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0

    def close(self):
        if self.process.poll() is None:
            for serving in psutil.Process(self.process.pid).children():
                serving.resume()
            self.stop()
        shutil.rmtree(self.shm_dir)
        assert "Traceback" not in self.log()


class Program:
    """An unrelated Python process, with `client`, `say` and `pause` ready for its code.

    It is a fork where that makes no difference, or with `launcher=None`, a new interpreter.
    """

    PRELUDE = """
import os, sys, time
import numpy as np
import shmtensor
client = shmtensor.connect(timeout=60) if "SHMTENSOR_ADDRESS" in os.environ else None
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def pause(): sys.stdin.readline()
"""

    def __init__(self, code, env=None, prefix=(), launcher=LAUNCHER):
        code = textwrap.dedent(code)
        self.process = start_process(
            launcher,
            [*prefix, sys.executable, "-c", self.PRELUDE + code],
            imports=None if prefix else template_for(code),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {key: str(value) for key, value in (env or {}).items()},
            start_new_session=True,
        )
        self.pid = self.process.pid

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with status {self.process.wait()}"
        return line.strip()

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self):
        """The rest of its output, once it has exited cleanly."""
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert self.process.wait(PATIENCE) == 0
        return output.strip()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # its children too
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


def slow_except(quick, cases):
    """Cases for `parametrize`, of which all but the quick ones are marked slow."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@contextlib.contextmanager
def child(method, target, *arguments):
    """A multiprocessing child that must exit cleanly by the end of the block."""
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    try:
        yield process
        process.join(PATIENCE)
        assert process.exitcode == 0
    finally:
        process.kill()
        process.join()
