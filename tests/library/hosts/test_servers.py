"""The client inside real gunicorn, uWSGI and Celery."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.harness import PATIENCE, Daemon, is_gone, slow_except, wait_until

HERE = Path(__file__).parent
GUNICORN = [sys.executable, "-m", "gunicorn", "--bind", "unix:http.sock", "--umask", "0"]
UWSGI = [str(Path(sys.executable).with_name("uwsgi")), "--http-socket", "http.sock", "--master"]
UWSGI += ["--die-on-term", "--virtualenv", sys.prefix, "--module", "app"]
NO_MASTER = [flag for flag in UWSGI if flag != "--master"]
# Each can serve exactly two requests at once.
WORKERS = {
    "sync": ["--workers", "2"],
    "gthread": ["--threads", "2"],
    "gevent": ["--worker-class", "gevent"],
}
SERVERS = {
    f"gunicorn {kind} {' '.join(preload)}".strip(): [*GUNICORN, *flags, *preload, "app"]
    for kind, flags in WORKERS.items()
    for preload in ([], ["--preload"])
} | {
    "uwsgi processes": [*UWSGI, "--processes", "2"],
    "uwsgi threads": [*UWSGI, "--threads", "2"],
    "uwsgi lazy": [*UWSGI, "--processes", "2", "--lazy-apps"],
    "uwsgi mount": [*UWSGI[:-2], "--mount=/=app:application", "--processes", "2", "--lazy-apps"],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("app.py", "tasks.py"):
        shutil.copy(HERE / name, tmp_path)
    monkeypatch.chdir(tmp_path)  # so that the socket's path is short
    return tmp_path


def execute(command):
    return f"os.execv({command[0]!r}, {command!r})"


def request(path):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(PATIENCE)
        wait_until(lambda: sock.connect_ex("http.sock") == 0)
        sock.sendall(f"GET /{path} HTTP/1.0\r\n\r\n".encode())
        return json.loads(sock.makefile("rb").read().partition(b"\r\n\r\n")[2])


def check_two_requests_at_once(client, ask, **put):
    """One waits for the other, and then sees a version that came after the workers' fork."""
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, "wait")
        wait_until(lambda: client.list("waiting") or (waiting.done() and waiting.result()))
        client.put("table", np.full(4, 2), **put)
        assert ask("publish") == 1
        assert waiting.result() == [4, 8, "None"]


def check_that_it_stops_cleanly(server, client):
    server.process.terminate()
    server.process.wait(PATIENCE)
    wait_until(lambda: client.stats().num_leases == 0)


@pytest.mark.parametrize(
    "name", slow_except(["gunicorn sync --preload", "uwsgi processes"], SERVERS)
)
def test_a_web_server(daemon, client, run, folder, name):
    client.put("table", np.ones(4))
    server = run(daemon, execute(SERVERS[name]))
    check_two_requests_at_once(client, request)
    check_that_it_stops_cleanly(server, client)


@pytest.mark.slow
def test_uwsgi_replaces_a_worker_with_a_fork_that_python_knows_of(daemon, client, run, folder):
    client.put("table", np.ones(4))
    server = run(daemon, execute(UWSGI))
    worker, hooks, _ = request("forked")
    assert hooks == ["ran"]
    client.put("table", np.ones(4))
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: is_gone(worker))
    assert request("forked")[1:] == [["ran"], 2]
    check_that_it_stops_cleanly(server, client)


@pytest.mark.slow
def test_uwsgi_runs_the_fork_hooks_of_a_program_that_only_connects(daemon, client, run, folder):
    (folder / "app.py").write_text(
        "import os, shmtensor\n"
        "client = shmtensor.connect()\n"
        "os.register_at_fork(after_in_child=lambda: open('ran', 'w').close())\n"
        "application = print\n"
    )
    server = run(daemon, execute(UWSGI))
    wait_until((folder / "ran").exists)
    server.process.send_signal(signal.SIGINT)
    server.process.wait(PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["mount=/b=app:application", "mules=1", "spooler=spool"])
def test_forks_that_uwsgi_cannot_make_safe_are_refused(daemon, client, run, folder, option):
    (folder / "spool").mkdir()
    client.put("table", np.ones(4))
    command = [*UWSGI, f"--{option}", "--need-app", "--single-interpreter", "--logto", "log"]
    assert run(daemon, execute(command)).process.wait(PATIENCE) != 0
    assert f"--{option.partition('=')[0]}; pass --lazy-apps" in (folder / "log").read_text()
    server = run(daemon, execute([*command, "--lazy-apps"]))
    assert request("publish") == 1
    check_that_it_stops_cleanly(server, client)


@pytest.mark.slow
def test_uwsgi_with_no_master_forks_from_its_first_worker(daemon, client, run, folder):
    client.put("table", np.ones(4))
    server = run(daemon, execute([*NO_MASTER, "--processes", "2"]))
    check_two_requests_at_once(client, request)
    (second,) = psutil.Process(server.pid).children()
    second.terminate()
    check_that_it_stops_cleanly(server, client)


@pytest.mark.slow
def test_a_mount_needs_no_option_if_uwsgi_does_not_fork(daemon, client, run, folder):
    client.put("table", np.ones(4))
    server = run(daemon, execute([*NO_MASTER[:-2], "--mount=/=app:application"]))
    assert request("publish") == 1
    check_that_it_stops_cleanly(server, client)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_workers_that_drop_root_go_on_following_roots_entry(run, folder):
    with contextlib.ExitStack() as stack:
        public = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        public.chmod(0o755)
        daemon = Daemon(public / "run", "--users", "everyone")
        stack.callback(daemon.close)
        client = stack.enter_context(daemon.connect())
        client.put("table", np.ones(4), readers="everyone")
        flags = ["--threads", "2", "--preload", "--user", "61001", "--group", "61001"]
        server = run(daemon, execute([*GUNICORN, *flags, "--worker-tmp-dir", "/tmp", "app"]))
        check_two_requests_at_once(client, request, readers="everyone")
        assert client.list("published")[0].owner == "61001"
        check_that_it_stops_cleanly(server, client)


@pytest.mark.slow
@pytest.mark.parametrize("pool", slow_except(["prefork"], ["prefork", "eventlet"]))
def test_celery(daemon, client, run, folder, pool):
    (folder / "queue").mkdir()
    client.put("table", np.ones(4))
    worker = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "--pool", pool]
    worker += ["--concurrency", "2", "--without-mingle", "--without-gossip"]
    server = run(daemon, execute(worker))

    def ask(task):
        code = f"import tasks, json; say(json.dumps(tasks.{task}.delay().get(60, interval=0.05)))"
        return json.loads(run(daemon, code).finish())

    check_two_requests_at_once(client, ask)
    check_that_it_stops_cleanly(server, client)
