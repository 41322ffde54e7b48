"""A fork against the new interpreter that it stands in for."""

import os
import signal
import subprocess

import pytest

from tests.launcher import LAUNCHER, Forked, template_for

SURROUNDINGS = """
    import atexit, pickle, signal, threading
    class Mine: pass
    say(__name__, sys.argv, sys.path, sys.flags, os.getcwd(), sorted(os.environ.items()))
    say(os.getsid(0) == os.getpid(), sorted(os.listdir("/proc/self/fd")), threading.active_count())
    say(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGPIPE), pickle.dumps(Mine))
    say(sys.stdin.seekable(), sys.stdout.seekable(), sys.stdout.encoding, input())
    atexit.register(print, "an exit handler")
    threading.Timer(0.01, print, ["a thread"]).start()
"""


def test_a_fork_finds_what_a_new_interpreter_finds(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = {}
    for launcher in (LAUNCHER, None):
        program = run(None, SURROUNDINGS, {"SHMTENSOR_MINE": 7}, launcher=launcher)
        program.process.stdin.write("typed\n")
        outputs[type(program.process)] = program.finish()
    assert outputs[Forked] == outputs[subprocess.Popen]
    assert outputs[Forked].endswith("typed\na thread\nan exit handler")


@pytest.mark.parametrize(
    ("code", "status"),
    [("sys.exit(3)", 3), ("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
def test_a_fork_ends_with_the_same_status(run, code, status):
    programs = [run(None, code, launcher=launcher) for launcher in (LAUNCHER, None)]
    assert [program.process.wait() for program in programs] == [status, status]


def test_forks_share_no_random_state(run):
    code = """
        import multiprocessing, random, torch
        key = multiprocessing.current_process().authkey.hex()
        say(random.random(), np.random.rand(), torch.rand(1, dtype=torch.double).item(), key)
    """
    programs = [run(None, code) for _ in range(2)]
    assert all(isinstance(program.process, Forked) for program in programs)
    assert len({word for program in programs for word in program.finish().split()}) == 8


@pytest.mark.parametrize(
    ("code", "options"),
    [("sys.modules", {}), ("", {"prefix": ["env"]}), ("", {"env": {"PYTHONHASHSEED": 1}})],
)
def test_what_a_fork_cannot_do_gets_a_new_interpreter(run, code, options):
    assert isinstance(run(None, code, **options).process, subprocess.Popen)


def test_torch_is_there_only_for_code_that_starts_by_importing_it():
    assert template_for("import gc\nfrom torch.nn import Linear") == "torch"
    assert template_for("client.get('w')\nimport torch") == "numpy"


def test_the_commands_answer_alike(start_daemon):
    answers = {}
    for launcher in (LAUNCHER, None):
        daemon = start_daemon(launcher=launcher)
        assert os.getsid(daemon.pid) == os.getsid(0)
        results = [daemon.ctl(*words, check=False) for words in (["--help"], ["info", "absent"])]
        answers[type(daemon.process)] = [(r.returncode, r.stdout, r.stderr) for r in results]
    assert answers[Forked] == answers[subprocess.Popen]
    assert [status for status, _, _ in answers[Forked]] == [0, 1]
