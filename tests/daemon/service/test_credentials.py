"""A daemon in a sandbox that reports every peer as the daemon's own user."""

import os
import subprocess
import sys

import pytest

from tests.harness import PATIENCE

# The start of a daemon's script. It fakes the call for that daemon alone.
SANDBOX = """
import os, socket, struct
real = socket.socket.getsockopt
def getsockopt(self, level, option, *rest):
    answer = real(self, level, option, *rest)
    if (level, option) != (socket.SOL_SOCKET, socket.SO_PEERCRED):
        return answer
    true_pid = struct.unpack("iII", answer)[0]
    return struct.pack("iII", {pid}, os.geteuid(), os.getegid())
socket.socket.getsockopt = getsockopt
"""
REFUSAL = "cannot tell users apart"


def sandboxed(pid="os.getpid()"):
    main = "import sys, shmtensord.cli as cli; del sys.argv[1:4]; cli.main()"
    return [sys.executable, "-c", SANDBOX.format(pid=pid) + main]


@pytest.mark.parametrize(
    ("pid", "flags"),
    [
        ("os.getpid()", ["--users", "everyone", "--detach", "--exit-when-idle", "1"]),
        ("0", ["--users", str(os.getegid())]),
        pytest.param(
            "true_pid",
            ["--users", "everyone"],
            marks=pytest.mark.skipif(os.geteuid() != 0, reason="only root can try another uid"),
        ),
    ],
)
def test_it_refuses_to_serve_several_users(tmp_path, pid, flags):
    command = [*sandboxed(pid), sys.executable, "-m", "shmtensord", "--address", tmp_path / "run"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert REFUSAL in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_it_serves_one_user(start_daemon):
    assert start_daemon(prefix=sandboxed()).connect().put("w", 1).version == 1
