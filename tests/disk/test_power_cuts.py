"""The order of writes and syncs, and what goes on while a sync takes its time."""

import io
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from shmtensor import OutOfSpaceError, VersionConflictError
from tests.harness import slow_except, wait_until


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def daemon(start_daemon, data, out):
    script = Path(__file__).with_name("watched_daemon.py")
    swap = f'python=$1; shift 3; exec "$python" "{script}" "{data}" "{out}" "$@"'
    return start_daemon("--data-dir", str(data), prefix=["sh", "-c", swap, "sh"], launcher=None)


def tree(value):
    return {"big": np.full(2000, value), "small": np.full(3, value)}


def currents(client):
    """Each name's number and values."""
    found = {}
    for entry in client.list():
        arrays = client.get(entry.name, framework="numpy")
        found[entry.name] = (entry.version, {key: set(each) for key, each in arrays.items()})
    return found


def take_images(out):
    stream = io.BytesIO((out / "images").read_bytes())
    (out / "images").unlink()
    images = []
    while stream.tell() < len(stream.getbuffer()):
        image = pickle.load(stream)
        images.append({name: data for name, data in image.items() if "partial" not in name})
    return images


CALLS = {
    "put": lambda client: client.put("a", tree(3), strategy="disk", keep=0),
    "update": lambda client: client.update("a", {"small": np.full(3, 3)}),
    "put_many": lambda client: client.put_many({n: tree(3) for n in "abd"}, strategy="disk"),
    "clone": lambda client: client.clone("in memory", "b", strategy="disk"),
    "rollback": lambda client: client.rollback("a"),
    "delete": lambda client: client.delete("a"),
    "delete one of a batch": lambda client: client.delete("b"),
}


@pytest.mark.parametrize("call", slow_except(["delete one of a batch"], CALLS))
def test_a_cut_leaves_the_old_state_or_the_new(client, out, start_daemon, tmp_path, call):
    client.put("a", tree(1), strategy="disk", keep=1)
    client.put("a", tree(2), strategy="disk")
    client.put_many({"b": tree(1), "c": tree(1)}, strategy="disk")
    old = currents(client)
    client.put("in memory", tree(7))
    before = take_images(out)[-1]
    CALLS[call](client)
    images = [before, *take_images(out)]
    client.delete("in memory")
    new = currents(client)
    assert new != old

    outcomes = {}
    folder = tmp_path / "after"
    for image in images:
        key = frozenset(image.items())
        if key not in outcomes:
            folder.mkdir(0o700)
            for name, contents in image.items():
                (folder / name).write_bytes(contents)
            rebooted = start_daemon("--data-dir", str(folder))
            with rebooted.connect() as reader:
                outcomes[key] = currents(reader)
                assert outcomes[key] in (old, new)
                assert reader.stats().disk_faults == []
                assert reader.put("a", 0).version > 2
            rebooted.stop()
            shutil.rmtree(folder)
    assert outcomes[frozenset(before.items())] == old
    assert outcomes[frozenset(images[-1].items())] == new  # all was synced when the call returned


@pytest.fixture
def stalled(out):
    """Start a call, and return its future once its first sync hangs."""
    with ThreadPoolExecutor() as threads:

        def stalled(call, *arguments, **options):
            (out / "stall").touch()
            future = threads.submit(call, *arguments, **options)
            wait_until((out / "stalled").exists)
            return future

        yield stalled
        (out / "stall").unlink(missing_ok=True)


def test_others_are_served_during_a_sync_and_the_name_waits(client, out, stalled):
    client.put("a", tree(1), strategy="disk")
    first = stalled(client.put, "a", tree(2), strategy="disk")
    second = stalled(client.put, "a", tree(3))
    wait_until(lambda: [each.state for each in client.list("a", all=True)].count("pending") == 2)
    client.put("other", tree(4))
    assert client.get("a", framework="numpy")["big"][0] == 1
    assert not first.done()
    (out / "stall").unlink()
    assert (first.result().version, second.result().version) == (2, 3)


def test_a_delete_returns_only_once_it_is_synced(client, out, stalled):
    client.put("a", tree(1), strategy="disk")
    delete = stalled(client.delete, "a")
    assert client.list() == []
    assert not delete.done()
    (out / "stall").unlink()
    assert delete.result().version == 1


def test_an_update_does_not_undo_a_delete_during_its_sync(client, data, out, stalled):
    client.put("a", tree(1), strategy="disk")
    update = stalled(client.update, "a", {"small": np.full(3, 2)}, if_version=1)
    stalled(client.delete, "a")
    wait_until(lambda: client.list() == [])
    (out / "stall").unlink()
    with pytest.raises(VersionConflictError):
        update.result()
    wait_until(lambda: [path.name for path in data.iterdir()] == ["numbers"])


@pytest.mark.parametrize("call", ["put('a', ones", "put_many({'a': ones, 'b': ones}"])
def test_a_publisher_that_dies_during_the_sync_leaves_nothing(daemon, client, data, out, run, call):
    client.put("a", tree(1), strategy="disk")
    files = set(data.iterdir())
    (out / "stall").touch()
    publisher = run(daemon, f"ones = np.ones(9); client.{call}, strategy='disk')")
    wait_until((out / "stalled").exists)
    publisher.kill()
    wait_until(lambda: len(client.list(all=True)) == 1)
    (out / "stall").unlink()
    client.delete(client.put("after", tree(0), strategy="disk").name)
    assert set(data.iterdir()) == files
    assert client.put("a", tree(2), strategy="disk").version == 2


def test_a_sync_that_fails_loses_nothing(client, data, out):
    client.put("a", tree(1), strategy="disk")
    old = currents(client)
    (out / "fail").touch()
    with pytest.raises(OutOfSpaceError, match="No space left"):
        client.put("a", tree(2), strategy="disk")
    (out / "fail").unlink()
    assert currents(client) == old
    assert client.put("a", tree(2), strategy="disk").version == 2
