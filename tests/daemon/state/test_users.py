"""One daemon for several users, each a process with a uid of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import shmtensor
from shmtensor import InvalidRequestError
from tests.harness import wait_until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")

ANN, BOB, ADMIN = 61001, 61002, 61003
MEMBERS, TEAM, ADMINS = 62001, 62002, 62003

# Evaluates each line of its input. It loads all it needs first, which another user may not read.
SHELL = """
    client.put("warm", np.ones(1)); client.get("warm", framework="numpy"); client.delete("warm")
    client.close()
    os.setgroups({groups}); os.setgid({uid}); os.setuid({uid})
    def get(name, **options):
        return connect().get(name, framework="numpy", **options).tolist()
    def connect():
        return shmtensor.connect(timeout=60)
    from shmtensor._wire.commands import Get, Shutdown
    def writes_that_work(name, owner):
        call = connect().connection.call(Get(name, owner))
        fd, working = call.handles[0].fd, []
        reopened = lambda: os.open(f"/proc/self/fd/{{fd}}", os.O_RDWR)
        writes = [lambda: os.pwrite(fd, b"x", 0), lambda: os.pwrite(reopened(), b"x", 0)]
        for attempt in [*writes, lambda: os.ftruncate(fd, 0)]:
            try:
                working.append(attempt())
            except OSError:
                pass
        return working
    for line in sys.stdin:
        try:
            say(eval(line))
        except shmtensor.ShmTensorError as error:
            say(type(error).__name__)
"""


@pytest.fixture
def open_folder():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def daemon(open_folder, start_daemon, strategy):
    flags = ["--users", str(MEMBERS), "--admin-group", str(ADMINS), "--strategy", strategy]
    return start_daemon(*flags, address=open_folder / "run")


@pytest.fixture
def user(daemon, run):
    def start(uid, *groups):
        program = run(daemon, SHELL.format(uid=uid, groups=list(groups)))

        def evaluate(line):
            print(line, file=program.process.stdin, flush=True)
            return program.hear()

        evaluate("None")
        return evaluate

    return start


@pytest.mark.both_strategies
def test_names_are_per_user_and_entries_private_until_opened(daemon, user):
    ann, bob = user(ANN, MEMBERS, TEAM), user(BOB, MEMBERS)
    assert ann("connect().put('w', np.array([1])).owner") == str(ANN)
    assert bob("get('w')") == "NotFoundError"
    assert bob("connect().put('w', np.array([2])).version") == "1"
    assert (ann("get('w')"), bob("get('w')")) == ("[1]", "[2]")
    for call in ("get('w', owner={})", "connect().info('w', owner={})"):
        assert bob(call.format(ANN)) == "AccessDeniedError"
    assert bob("[entry.owner for entry in connect().list(all=True)]") == f"['{BOB}']"

    ann(f"connect().put('w', np.array([3]), readers={TEAM})")
    bob(f"connect().put('w', np.array([4]), readers='{TEAM}')")
    daemon.crash()
    assert (bob(f"get('w', owner={ANN})"), ann(f"get('w', owner={BOB})")) == (
        "AccessDeniedError",
        "[4]",
    )
    assert ann("connect().put('w', np.array([5]), readers='everyone').readers") == "everyone"
    assert bob(f"get('w', owner='{ANN}')") == "[5]"
    assert bob(f"connect().get_or_create('w', None, owner={ANN}, framework='numpy')") == "[5]"
    assert bob(f"writes_that_work('w', {ANN})") == "[]"
    assert ann("get('w')") == "[5]"


def test_another_users_repeated_get_ends_with_its_right_to_read(daemon, user):
    ann, bob = user(ANN, MEMBERS), user(BOB, MEMBERS)
    ann("connect().put('w', np.array([1]), readers='everyone')")
    bob("(kept := connect())")
    array = f"(array := kept.get('w', owner={ANN}, framework='numpy'))"
    lease_id = f"shmtensor._segments.mapping.find({array}.ctypes.data).hold.id"
    wait_until(lambda: bob(lease_id).startswith("@"))
    ann("connect().put('w', np.array([2]))")
    assert bob(array) == "AccessDeniedError"


def test_only_the_owner_or_an_admin_changes_things(daemon, user):
    ann, bob, admin = user(ANN, MEMBERS), user(BOB, MEMBERS), user(ADMIN, MEMBERS, ADMINS)
    ann("connect().put('w', np.array([1]), readers='everyone')")
    changes = [
        f"connect().put('w', np.array([2]), owner={ANN}).version",
        f"connect().get_or_create('new', list, owner={ANN}, framework='numpy')",
        f"connect().delete('w', owner={ANN}).version",
        "connect().connection.call(Shutdown(restart=True))",
    ]
    assert [bob(change) for change in changes] == ["AccessDeniedError"] * 4
    assert admin(changes[0]) == "2"
    assert (ann("get('w')"), admin(f"get('w', owner={ANN})")) == ("[2]", "AccessDeniedError")
    assert admin("[entry.owner for entry in connect().list()]") == f"['{ANN}']"
    assert (admin(changes[2]), ann("get('w')")) == ("2", "NotFoundError")
    admin(changes[3])
    wait_until(lambda: int(ann("connect().stats().pid")) != daemon.pid)


def test_a_user_outside_the_group_cannot_connect(user):
    assert user(BOB)("connect()") == "AccessDeniedError"


def test_what_readers_cannot_be_given(client):
    with pytest.raises(InvalidRequestError, match="could write"):
        client.share("w", torch.ones(1), readers="everyone")
    with pytest.raises(InvalidRequestError, match="knows no group 'no such'"):
        client.put("w", 1, readers="no such")
    with pytest.raises(InvalidRequestError, match="knows no user 'no such'"):
        client.get("w", owner="no such")


def test_a_client_finds_the_systems_daemon_unless_it_has_its_own(daemon, start_daemon, monkeypatch):
    monkeypatch.setattr("shmtensor._wire.address.SYSTEM", daemon.address)
    assert shmtensor.connect().stats().pid == daemon.pid
    own = start_daemon(address=Path(os.environ["XDG_RUNTIME_DIR"], "shmtensor"))
    assert shmtensor.connect().stats().pid == own.pid


@pytest.mark.both_strategies
def test_a_client_in_a_container(run, open_folder, strategy):
    """Each side has a PID namespace of its own, and the client sees only the runtime folder."""
    apart = ["unshare", "--pid", "--fork", "--kill-child=TERM", "--mount-proc", "--uts", "--ipc"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no namespaces")
    address = open_folder / "run"
    arguments = ["-m", "shmtensord", "--address", str(address), "--strategy", strategy]
    arguments += ["--shm-dir", "/dev/shm"]
    own_shm = "mount -t tmpfs tmpfs /dev/shm"
    prefix = [*apart, "sh", "-c", f'{own_shm} && exec "$@"', "sh"]
    run(None, f"os.execv(sys.executable, [sys.executable, *{arguments}])", prefix=prefix)
    client = shmtensor.connect(address, timeout=60)
    client.put("w", np.arange(3))
    code = """
        import socket
        socket.sethostname("pod-7")
        client = shmtensor.connect("/mnt", label="worker", timeout=60)
        w = client.get("w", framework="numpy")
        client.put("back", w + 1)
        say(w.sum(), os.listdir("/dev/shm")); pause()
    """
    mounts = f"mount --bind {address} /mnt && mount -t tmpfs tmpfs {open_folder} && {own_shm}"
    worker = run(None, code, prefix=[*apart, "sh", "-c", f'{mounts} && exec "$@"', "sh"])
    assert worker.hear() == "3 []"
    (holder,) = client.info("w").holders
    assert (holder.pid, holder.label, holder.hostname) == (None, "worker", "pod-7")
    assert client.get("back").tolist() == [1, 2, 3]
    worker.close()
    wait_until(lambda: client.stats().num_leases == 0)


def test_other_users_see_a_program_and_not_its_arguments(daemon, client, user, run):
    code = """
        client.put("w", np.ones(1), readers="everyone")
        follower = client.follow("w", framework="numpy")
        say("ready"); pause()
    """
    run(daemon, code, launcher=None).hear()
    wait_until(lambda: client.followers("w"))
    assert " -c " in client.info("w").creator.command
    assert " -c " in client.lease("w", framework="numpy").entry.creator.command
    assert " -c " in client.followers("w")[0].command
    asks = [
        "[connect().info('w', owner='root').creator]",
        "connect().info('w', owner='root').holders",
        "connect().list()[0].holders",
        "[connect().lease('w', owner='root', framework='numpy').entry.creator]",
        "connect().followers('w', owner='root')",
    ]
    for other in (user(BOB, MEMBERS), user(ADMIN, MEMBERS, ADMINS)):
        for ask in asks:
            assert other(f"{ask}[0].command") == sys.executable


def test_the_log_is_private_once_the_folder_is_opened_to_others(open_folder, start_daemon):
    log = open_folder / "run/daemon.log"
    log.parent.mkdir(0o700)
    log.touch()
    log.chmod(0o644)
    start_daemon("--users", "everyone", address=log.parent)
    assert log.stat().st_mode & 0o777 == 0o600
