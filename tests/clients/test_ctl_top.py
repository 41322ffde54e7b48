"""`shmtensor-ctl top`, on a pipe and on a terminal."""

import json
import mmap
import os
import select
import subprocess
import sys
import termios
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from shmtensor_ctl import reports, top
from shmtensor_ctl.usage import Usage, copied_by
from tests.harness import MIB, PATIENCE

WORKER = "w = client.get('w', framework='numpy'); w[:{}] = 2; w.sum(); say('held'); pause()"


@pytest.mark.both_strategies
def test_it_shows_what_is_saved_retired_and_dirtied(daemon, client, run):
    client.put("w", np.ones(MIB, np.uint8))
    careless = run(daemon, WORKER.format(3 * mmap.PAGESIZE))
    careful = run(daemon, WORKER.format(0))
    assert careless.hear() == careful.hear()
    client.put("w", np.ones(2 * MIB, np.uint8))

    seen = json.loads(daemon.ctl("top", "--json").stdout)
    assert (seen["used_bytes"], seen["retired_bytes"], seen["saved_bytes"]) == (3 * MIB, MIB, MIB)
    dirtied = {each["pid"]: each["dirtied_bytes"] for each in seen["entries"][0]["holders"]}
    assert dirtied == {careless.pid: seen["dirtied_bytes"], careful.pid: 0}
    assert seen["dirtied_bytes"] == 3 * mmap.PAGESIZE

    lines = [" ".join(line.split()) for line in daemon.ctl("top").stdout.splitlines()]
    assert lines[6] == "w 1 retired 1.0 MiB 2 1.0 MiB now"
    assert lines[10].startswith(f"w 1 retired {careless.pid} {3 * mmap.PAGESIZE / 1024} KiB")


def test_a_holder_out_of_sight_goes_by_label_and_hostname(client, capsys):
    entry = client.put("[red]w", None)
    holder = replace(entry.creator, pid=None, label="web\x1b[2J", hostname="pod-7")
    entry = replace(entry, holders=[holder])
    Console(width=200).print(top.frame(Usage(client.stats(), [entry], {}), "run"))
    reports.entries([entry], with_state=False)
    output = capsys.readouterr().out
    for text in ("[red]w", "unknown", r"[web\x1b[2J] on pod-7", r"web\x1b[2J@pod-7"):
        assert text in output


def test_a_holder_that_has_exited_has_copied_nothing():
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert copied_by(process.pid) == {}  # a zombie
    assert copied_by(2**22 + 1) == {}  # above any pid


def test_a_short_terminal_keeps_both_tables(client, capsys):
    entry = client.put("w" * 200, None)
    entries = [replace(entry, holders=[replace(entry.creator, pid=None)])] * 50
    Console(width=80).print(top.frame(Usage(client.stats(), entries, {}), "run", height=24))
    output = capsys.readouterr().out
    assert (output.count("\n"), output.count(" more\n")) == (24 - 2, 2)


def test_it_outlives_the_daemon_and_restores_the_terminal(daemon):
    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)

    def wait_for(text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 65536)

    command = [sys.executable, "-m", "shmtensor_ctl", "--address", daemon.address]
    process = subprocess.Popen(
        [*command, "--timeout", "2", "top", "--interval", "0.1"],
        stdin=theirs,
        stdout=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "300", "LINES": "24"},
    )
    try:
        wait_for(f"pid {daemon.pid}")
        daemon.stop()
        wait_for("Waiting")
        daemon.start()
        wait_for(f"pid {daemon.pid}")
        os.write(ours, b"q")
        wait_for("\x1b[?1049l")  # leaves the alternate screen
        assert process.wait(PATIENCE) == 0
        assert termios.tcgetattr(theirs) == settings
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
