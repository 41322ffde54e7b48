import contextlib
import json
import subprocess
import sys
import textwrap

import pytest

from tests.harness import PATIENCE

PRELUDE = """
import copy, hashlib, json, os, sys, warnings
import torch
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
X = torch.randn(2, 512)
def net(): return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
def digest(tensor): return hashlib.sha256(repr(tensor.tolist()).encode()).hexdigest()
def say(value): os.write(1, json.dumps(value).encode() + b"\\n")
def pause(): sys.stdin.readline()
def private(model):
    import shmtensor
    return shmtensor.unshared(model)
def our_calls(work):
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    work()
    sys.setprofile(None)
    return sum("/shmtensor/_" in file for file in files)
"""
NET_BYTES = 2 * 513 * 512 * 4


class Unedited:
    """A new interpreter, which is below `run` unless `flags` is None."""

    def __init__(self, code, address, flags, folder):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        if flags is not None:
            ctl = [sys.executable, "-m", "shmtensor_ctl", f"--address={address}"]
            command = [*ctl, "run", *flags, "--", *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=folder, text=True, **pipes)
        self.pid = self.process.pid

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with status {self.process.wait()}"
        return json.loads(line)

    def resume(self):
        print(file=self.process.stdin, flush=True)

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0


@pytest.fixture
def unedited(daemon, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(code, flags=(), address=daemon.address):
            program = Unedited(code, address, flags, tmp_path)
            stack.enter_context(program.process)
            stack.callback(program.process.kill)
            return program

        yield start


def weights_of(daemon):
    """What `top` says of each process, by its pid."""
    frame = json.loads(daemon.ctl("top", "--json").stdout)
    return {process["pid"]: process for process in frame["processes"]}
