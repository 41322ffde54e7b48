"""A full stop loses no deploy that a follower still serves, and brings back none that has ended."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import shmtensor
from shmtensor._wire.address import is_served
from tests.harness import MIB, is_gone, stop, wait_until

FOLLOW = """
follower = client.follow("w", framework="numpy")
say("following")
for line in sys.stdin:
    try:
        follower.refresh()
    except shmtensor.NotFoundError:
        pass
    say(follower.current().tensors[0])
"""


@pytest.fixture(params=["the folder stays", "the folder is lost"])
def full_stop(request, daemon):
    def restart():
        daemon.stop()
        if request.param == "the folder is lost":
            shutil.rmtree(daemon.address)
        daemon.start()

    return restart


@pytest.fixture
def sleeper(daemon, run):
    """Starts a follower that stands still, so that the test decides who reaches a daemon first."""

    def start(code=FOLLOW, **options):
        program = run(daemon, code, **options)
        program.hear()
        stop(program.pid)
        return program

    return start


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def wake(program):
    """What it serves once it has heard the daemon out."""
    os.kill(program.pid, signal.SIGCONT)
    program.resume()
    return float(program.hear())


def build(client, value, **options):
    return client.get_or_create("w", lambda: np.full(4, value), framework="numpy", **options)[0]


def test_a_deploy_comes_back_whole_with_its_options_and_history(daemon, client, full_stop):
    for release in ("r1", "r2"):
        build(client, 1, fingerprint=release)
    daemon.crash()
    options = {"metadata": {"step": 7}, "readers": "everyone", "keep": 2, "idle_ttl": 900}
    client.put("w", {"a": np.zeros(MIB), "b": np.zeros(3), "c": "text"}, **options)
    client.update("w", {"b": np.arange(3.0)})
    before = client.info("w")
    follower = client.follow("w", keys=["a"], framework="numpy")
    follower.current().tensors["a"][:] = 9
    full_stop()
    after = client.info("w", wait=60)
    tree = client.get("w", framework="numpy")
    assert (tree["a"].any(), tree["b"].tolist(), tree["c"]) == (False, [0, 1, 2], "text")
    for field in ("metadata", "readers", "keep", "idle_ttl", "strategy", "origin", "nbytes"):
        assert getattr(after, field) == getattr(before, field)
    assert after.version > before.version
    assert "a" in client.get_or_create("w", lambda: 0, fingerprint="r1", framework="numpy")
    wait_until(lambda: follower.current().entry.version == after.version)
    assert build(client, 3, fingerprint="r3") == 3


def test_a_module_follower_brings_it_back_time_and_again(client, full_stop):
    client.put_module("w", deployed := torch.nn.Linear(2, 2))
    follower = client.follow_module("w", torch.nn.Linear(2, 2))
    for number in (2, 3):
        full_stop()
        assert torch.equal(client.get("w", wait=60)["weight"], deployed.weight)
        wait_until(lambda n=number: [each.version for each in client.followers("w")] == [n])
    follower.close()


def test_an_entry_of_a_batch_comes_back_without_its_neighbours(client, full_stop):
    client.put_many({name: np.full(1024, index) for index, name in enumerate("stuvwxyz")})
    with client.follow("w"):
        full_stop()
        assert set(client.get("w", wait=60, framework="numpy")) == {4}
        assert client.stats().used_bytes < 2 * 8192


@pytest.mark.slow
@pytest.mark.parametrize(("fingerprint", "served"), [(None, 2), ("old", 2), ("new", 1)])
def test_a_builder_that_comes_first_wins_only_with_a_new_fingerprint(
    client, full_stop, sleeper, fingerprint, served
):
    build(client, 0, fingerprint="old")
    client.put("w", np.full(4, 2))
    program = sleeper()
    full_stop()
    build(client, 1, fingerprint=fingerprint)
    assert wake(program) == served
    assert build(client, 1, fingerprint=fingerprint) == served


def test_a_follower_overtakes_a_build_that_is_under_way(client, full_stop, sleeper):
    client.put("w", np.full(4, 2))
    program = sleeper()
    full_stop()
    built = client.get_or_create("w", lambda: np.full(4, wake(program) - 1), framework="numpy")
    assert built[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_the_newest_deploy_wins_and_is_copied_once(daemon, client, full_stop, sleeper, order):
    programs = []
    for value in (1, 2, 2):
        if not programs or value != client.get("w")[0]:
            client.put("w", np.full(4, value))
        programs.append(sleeper())
    full_stop()
    for program in programs[::order]:
        wake(program)
        daemon.crash()
    assert [wake(program) for program in programs] == [2, 2, 2]
    assert client.info("w").version >= 3
    wait_until(lambda: [each.num_leases for each in client.list(all=True)] == [3])


def test_a_fresh_deploy_wins(client, full_stop, sleeper):
    for _ in range(3):
        client.put("w", np.full(4, 1))
    program = sleeper()
    full_stop()
    client.put("w", np.full(4, 2))
    assert wake(program) == 2


def test_a_deleted_name_stays_deleted(daemon, client, full_stop, run):
    client.put("w", np.ones(4))
    program = run(daemon, FOLLOW)
    program.hear()
    client.delete("w")
    wake(program)
    full_stop()
    assert (wake(program), client.list()) == (1, [])
    build(client, 5)
    assert wake(program) == 5


@pytest.mark.parametrize("when", ["before the stop", "after it"])
def test_a_follower_that_missed_the_delete_brings_nothing_back(daemon, client, sleeper, when):
    client.put("w", np.ones(4))
    program = sleeper()
    daemon.crash()
    if when == "before the stop":
        client.delete("w")
    daemon.stop()
    daemon.start()
    if when == "after it":
        client.put("w", np.zeros(4))
        client.delete("w")
    assert (wake(program), client.list()) == (1, [])


@pytest.mark.parametrize("kind", ["disk", pytest.param("file_descriptor", marks=pytest.mark.slow)])
def test_a_missed_delete_holds_without_the_runtime_folder(daemon, client, full_stop, sleeper, kind):
    client.put("w", np.ones(4), strategy=kind)
    program = sleeper()
    daemon.crash()
    client.delete("w")
    full_stop()
    assert (wake(program), client.list()) == (1, [])


@pytest.mark.slow
def test_a_forked_worker_that_missed_the_delete_brings_nothing_back(daemon, client, full_stop, run):
    client.put("w", np.ones(4))
    code = """
        follower = client.follow("w", framework="numpy")
        if os.fork() == 0:
            pause()
            try:
                follower.refresh()
            except shmtensor.NotFoundError:
                say(follower.current().tensors[0])
            os._exit(0)
        say("forked")
        os.wait()
    """
    program = run(daemon, code)
    program.hear()
    client.delete("w")
    full_stop()
    assert (wake(program), client.list()) == (1, [])


def test_a_delete_that_no_follower_can_miss_makes_no_data_folder(client):
    client.put("w", np.ones(4))
    client.follow("w", framework="numpy").close()
    wait_until(lambda: client.stats().num_leases == 0)
    client.delete("w")
    assert not os.path.exists(client.stats().data_dir)


def test_a_built_version_is_left_to_its_builders(client, full_stop, sleeper):
    build(client, 1)
    program = sleeper()
    full_stop()
    assert (wake(program), client.list()) == (1, [])


def test_a_forked_worker_brings_it_back(daemon, client, full_stop, run):
    client.put("w", np.full(4, 2))
    code = """
        follower = client.follow("w", framework="numpy")
        if os.fork() == 0:
            pause()
            say(follower.current().tensors[0])
            os._exit(0)
        follower.close()
        say("forked")
        os.wait()
    """
    program = run(daemon, code)
    program.hear()
    full_stop()
    build(client, 1)
    assert (wake(program), build(client, 1)) == (2, 2)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_follower_that_may_not_publish_stays_on_its_deploy(open_folder, start_daemon, run):
    code = """
        follower = client.follow("w", framework="numpy")
        if os.fork() == 0:
            os.setresuid(61001, 61001, 61001)
            for line in sys.stdin:
                try:
                    follower.refresh()
                except shmtensor.AccessDeniedError as error:
                    say(error)
                say(follower.current().tensors[0])
            os._exit(0)
        follower.close()
        say("forked")
        os.wait()
    """
    daemon = start_daemon("--users", "everyone", address=open_folder / "run")
    client = daemon.connect()
    client.put("w", np.full(4, 2), readers="everyone")
    program = run(daemon, code)
    program.hear()
    daemon.stop()
    daemon.start()
    build(client, 1, readers="everyone")
    program.resume()
    assert "only its owner can publish it again" in program.hear()
    assert program.hear() == "2"
    client.put("w", np.full(4, 3), readers="everyone")
    assert wake(program) == 3


def test_weights_that_exist_nowhere_else_inherit_no_expiry(client):
    build(client, 1, evictable=True, idle_ttl=900, keep=3)
    made = [client.clone("w", "copy"), client.rollback("w", 1)]
    client.get_or_create("cached", lambda: {"a": 1}, evictable=True, idle_ttl=900)
    made.append(client.update("cached", {"a": 2}))
    assert [(each.evictable, each.idle_ttl) for each in made] == [(False, None)] * 3


def test_a_name_that_has_expired_stays_gone(daemon, client, sleeper):
    client.put("w", np.ones(4))
    program = sleeper()
    client.put("w", np.zeros(4), idle_ttl=0.01)
    wait_until(lambda: not client.list())
    daemon.stop()
    daemon.start()
    assert (wake(program), client.list()) == (1, [])


@pytest.mark.slow
def test_a_worker_that_starts_the_next_daemon_takes_the_deploy(run):
    address = Path(os.environ["XDG_RUNTIME_DIR"]) / "shmtensor"
    try:
        client = shmtensor.connect(timeout=60)
        client.put("w", np.full(4, 2))
        with client.follow("w", framework="numpy") as follower:
            os.kill(client.stats().pid, signal.SIGTERM)
            wait_until(lambda: not is_served(address))
            code = "shmtensor.connect(timeout=60).get_or_create('w', lambda: 1)"
            run(None, code).finish()
            wait_until(lambda: follower.current().entry.version > 1)
            assert (follower.current().tensors[0], build(client, 1)) == (2, 2)
    finally:
        pid = shmtensor.connect(timeout=60).stats().pid
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: is_gone(pid))
