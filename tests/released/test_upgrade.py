"""Released clients and daemons beside today's, as real processes."""

import contextlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from shmtensor import InvalidRequestError
from shmtensor._wire.commands import Command
from shmtensor._wire.greeting import IGNORES_UNKNOWN_FIELDS, SHARED_SEGMENTS
from shmtensor._wire.replies import Reply
from tests.daemon.raw_client import RawClient
from tests.harness import ROOT, STRATEGIES, wait_until
from tests.released.conftest import PACKAGES, Installation

# Every operation of protocol 1 that needs no GPU, through the calls that users make.
EVERY_CALL = """
    import asyncio, pickle, torch
    from shmtensor.data import SharedList

    first = client.put("w", {"a": np.arange(4), "b": np.ones(9999)}, metadata={"k": 1}, idle_ttl=99)
    follower, watch = client.follow("w"), client.watch("w", min_version=2)
    client.update("w", {"a": np.arange(2)})
    assert (next(watch).version, client.info("w").metadata) == (2, {"k": 1})
    assert follower.current().tensors["a"].tolist() == [0, 1]
    passed = pickle.loads(pickle.dumps(client.lease("w")))
    assert (passed.entry.holders[0].pid, passed.tensors["b"].sum()) == (os.getpid(), 9999)
    assert asyncio.run(client.aget("w", keys=["a"]))["a"].tolist() == [0, 1]
    for _ in range(2):
        assert client.get_or_create("built", lambda: torch.ones(2), fingerprint=[1]).sum() == 2
    with client.create("made", 3, torch.int8, strategy="file_system") as made:
        made += 1
    counter = [torch.zeros(1), torch.zeros(1).share_memory_()]
    client.share("counter", counter)
    for each in client.get("counter"):
        each += client.get("made").sum()
    assert torch.cat(counter).tolist() == [3, 3]
    assert SharedList([bytes(3 << 20)] * 3, client=client)[2] == bytes(3 << 20)
    for call, error in [
        (lambda: client.get("none"), shmtensor.NotFoundError),
        (lambda: client.put("w", 1, if_version=1), shmtensor.VersionConflictError),
        (lambda: client.get("w", version=-1), shmtensor.InvalidRequestError),
    ]:
        try:
            call()
        except error:
            continue
        raise AssertionError(error)
    assert [entry.name for entry in client.list()] == ["built", "counter", "made", "w"]
    assert client.delete("built").state == "retired"
    say(client.stats().num_entries, os.path.realpath(shmtensor.__file__))
    pause()
    say(sum(entry.num_leases for entry in client.list()) > 0, client.put("w", 1).version)
"""


def make_every_call(daemon, run, checkout, env=None):
    program = run(daemon, EVERY_CALL, env)
    assert program.hear() == f"3 {checkout.resolve()}/shmtensor/__init__.py"
    daemon.crash()
    program.resume()
    assert program.finish() == "True 3"


def ctl_of(installation, daemon, *arguments):
    command = [sys.executable, "-m", "shmtensor_ctl", "--address", daemon.address, *arguments]
    return subprocess.check_output([*installation.prefix, *command], text=True)


def test_a_released_client_works_with_todays_daemon(daemon, run, released, released_checkout):
    make_every_call(daemon, run, released_checkout, released.env)
    assert json.loads(ctl_of(released, daemon, "top", "--json"))["num_entries"] == 3


def test_todays_client_works_with_a_released_daemon(start_daemon, run, released):
    daemon = start_daemon(prefix=released.prefix)
    make_every_call(daemon, run, ROOT)
    assert json.loads(daemon.ctl("top", "--json").stdout)["num_entries"] == 3


def test_a_call_that_the_daemon_lacks_says_to_upgrade_it(start_daemon, released):
    class Later(Command[Reply]):
        op = "later"

    with start_daemon(prefix=released.prefix).connect() as client:
        with pytest.raises(InvalidRequestError, match=r"lacks 'later'; it needs upgrading"):
            client.connection.call(Later())
        with pytest.raises(InvalidRequestError, match="needs upgrading"):
            client.connection.open().require(SHARED_SEGMENTS)
        assert client.put("w", 1).version == 1


@pytest.fixture
def later(tmp_path):
    """Today's code, with one more field in each report and in every reply."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / "checkout" / package)
    for file, last_lines in {
        "entry.py": ["    num_leases: int = 1\n", "    bytes_by_device: dict[str, int]\n"],
        "_wire/replies.py": ["    message: str | None = None\n"],
    }.items():
        path = tmp_path / "checkout/shmtensor" / file
        for line in last_lines:
            assert line in path.read_text()
            path.write_text(path.read_text().replace(line, f"{line}    added_later: int = 7\n"))
    (tmp_path / "site").mkdir()
    return Installation(tmp_path / "site", tmp_path / "checkout")


def test_new_fields_break_no_client(start_daemon, run, later, released, released_checkout):
    make_every_call(start_daemon(prefix=later.prefix), run, released_checkout, released.env)
    make_every_call(daemon := start_daemon(prefix=later.prefix), run, ROOT)

    for features, expected in [([], None), ([IGNORES_UNKNOWN_FIELDS], 7)]:
        with contextlib.closing(RawClient(daemon.address, features=features)) as raw:
            entry, stats = raw.call("info", name="w")["entry"], raw.call("stats")["stats"]
        reports = [entry, entry["creator"], stats]
        assert [report.get("added_later") for report in reports] == [expected] * 3


@pytest.mark.parametrize("how", ["restart", "crash"])
def test_an_upgrade_in_place_keeps_entries_and_readers(start_daemon, run, released, how):
    daemon = start_daemon(prefix=released.prefix)
    code = f"""
        for name in {STRATEGIES}:
            client.put(name, np.full(1 << 20, 7), strategy=name, metadata={{"k": name}})
        held = [client.get(name, framework="numpy") for name in {STRATEGIES}]
        follower = client.follow("file_system", framework="numpy")
        client.delete("file_descriptor")
        client.put("file_descriptor", np.arange(3))
        say("holding"); pause()
        follower.refresh(min_version=2, wait=60)
        say([int(each.sum()) >> 20 for each in held], follower.current().tensors)
        say(client.get("file_descriptor", framework="numpy"), client.put("new", 1).version)
    """
    reader = run(daemon, code, released.env)
    reader.hear()
    old_pid = daemon.pid

    released.install(ROOT)
    daemon.ctl("restart") if how == "restart" else daemon.crash()

    with daemon.connect() as client:
        daemon.pid = client.stats().pid
        assert (daemon.pid != old_pid, daemon.process.poll()) == (True, None)
        client.connection.open().require(SHARED_SEGMENTS)  # so it is today's code that serves
        assert client.get("file_system").sum() == 7 << 20
        assert client.info("file_system").metadata == {"k": "file_system"}
        holders = wait_until(lambda: client.info("file_descriptor", version=1).holders)
        assert [holder.pid for holder in holders] == [reader.pid]
        assert client.put("file_system", np.arange(2), strategy="file_system").version == 2
    reader.resume()
    assert reader.finish().splitlines() == ["[7, 7] [0 1]", "[0 1 2] 1"]
