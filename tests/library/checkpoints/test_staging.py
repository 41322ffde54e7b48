"""An export keeps the permissions of what it replaces, and a kill leaves nothing hidden."""

import contextlib
import os
import resource
import signal
import struct

import pytest
import torch

from shmtensor._checkpoints import destinations, staging
from tests.harness import Program, wait_until

ACL = "system.posix_acl_access"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")

# Replaces the files a, b and index, and pauses at the given call of `write` or `os.replace`.
INSTALL = """
    import itertools
    from pathlib import Path
    from shmtensor._checkpoints import destinations, staging

    def pausing(name, function):
        calls = itertools.count(1)
        def call(*arguments):
            function(*arguments)
            if f"{name} {next(calls)}" == os.environ["PAUSE"]:
                say("paused")
                pause()
        return call

    if os.environ["NAMED"] == "True":
        staging.linux.O_TMPFILE = os.O_DIRECTORY  # what a kernel without that flag sees
    os.replace = pausing("replace", os.replace)
    write = pausing("write", lambda stream: (stream.write(b"new"), stream.flush()))
    destination = destinations.ExportTarget(Path(os.environ["FOLDER"]), ["stale"], [])
    staging.install(destination, dict.fromkeys(["a", "b", "index"], write), "net")
"""
OLD = dict.fromkeys(["a", "b", "index", "stale"], "old")
NEW = dict.fromkeys(["a", "b", "index"], "new")


@contextlib.contextmanager
def paused(folder, pause, named):
    for name, text in OLD.items():
        (folder / name).write_text(text)
    program = Program(INSTALL, {"FOLDER": folder, "PAUSE": pause, "NAMED": named})
    with contextlib.closing(program):
        assert program.hear() == "paused"
        yield program


def hidden(folder):
    return list(folder.glob(".*"))


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def install(folder, name, write=lambda stream: stream.write(b"new")):
    staging.install(destinations.ExportTarget(folder, [], []), {name: write}, "net")


def acl(user):
    """The owner may read and write, `user` may read, and no one else may do anything."""
    rows = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows)


@pytest.mark.parametrize("named", [False, True], ids=["O_TMPFILE", "no O_TMPFILE"])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(("pause", "left"), [("write 2", OLD), ("replace 1", NEW)])
def test_a_kill_leaves_one_whole_export_and_nothing_else(tmp_path, named, how, pause, left):
    with paused(tmp_path, pause, named) as program:
        os.killpg(program.pid, how)
        wait_until(lambda: not hidden(tmp_path))
    assert texts(tmp_path) == left


def test_the_next_export_removes_what_a_power_cut_left_but_not_a_live_exports(tmp_path):
    with paused(tmp_path, "write 2", named=True) as program:
        (tmp_path / ".shmtensor-export-dead/new").mkdir(parents=True)
        (tmp_path / ".shmtensor-export-dead/new/a").write_text("part")
        install(tmp_path, "other")
        (live,) = hidden(tmp_path)
        assert live.stat().st_mode & 0o077 == 0
        program.finish()
    assert texts(tmp_path) == NEW | {"other": "new"}


def test_there_may_be_more_shards_than_descriptors(client, load, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 2 * max(map(int, os.listdir("/proc/self/fd"))) + 32
    client.put("net", {f"w{n}": torch.ones(1) for n in range(most)})
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        client.export("net", tmp_path / "new", max_shard_size=4)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(load(tmp_path / "new")) == most
    assert os.listdir(tmp_path) == ["new"]


@pytest.mark.parametrize("first", ["model.safetensors", "pytorch_model.bin", "model.pt"])
def test_private_weights_stay_private_in_any_layout(client, tmp_path, first):
    client.put("net", {key: torch.ones(2) for key in "abc"})
    client.export("net", tmp_path / first)
    (tmp_path / first).chmod(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(tmp_path / first, *owner)
    for limit in (8, 16, None):
        client.export("net", tmp_path, max_shard_size=limit)
        found = {
            (at.st_mode & 0o777, at.st_uid, at.st_gid) for at in map(os.stat, tmp_path.iterdir())
        }
        assert found == {(0o640, *owner)}


def test_a_file_is_private_while_it_is_written_and_a_new_one_has_the_usual_mode(tmp_path):
    modes = []
    (tmp_path / "old").touch(0o640)
    install(tmp_path, "old", lambda stream: modes.append(os.fstat(stream.fileno()).st_mode & 0o777))
    assert modes == [0o600]
    install(tmp_path, "new")
    (tmp_path / "usual").touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_an_acl_is_kept_and_the_folders_is_not_gained(tmp_path):
    for name in ("with", "without"):
        (tmp_path / name).touch(0o640)
    try:
        os.setxattr(tmp_path / "with", ACL, acl(1234))
    except OSError:
        pytest.skip("this file system has no ACLs")
    os.setxattr(tmp_path, "system.posix_acl_default", acl(5678))
    for name in ("with", "without"):
        install(tmp_path, name)
    assert os.getxattr(tmp_path / "with", ACL) == acl(1234)
    assert ACL not in os.listxattr(tmp_path / "without")


@as_root
def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(tmp_path):
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, 0, 5678)
    code = """
        from shmtensor._checkpoints import access
        from pathlib import Path

        path = Path(os.environ["FILE"])
        allowed = access.common([path])
        fd = os.open(path.with_name("new"), os.O_CREAT | os.O_RDWR, 0o600)
        os.fchown(fd, 1234, 1234)
        os.setgroups([])
        os.setgid(1234)
        os.setuid(1234)
        access.grant(fd, allowed)
    """
    with contextlib.closing(Program(code, {"FILE": path})) as program:
        program.finish()
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o600
