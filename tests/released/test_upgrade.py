"""A released daemon is upgraded in place, under its own supervisor and its running clients."""

import textwrap

import numpy as np
import pytest

import shmtensor
from shmtensor.data import SharedCache
from tests.harness import MIB, ROOT, STRATEGIES, wait_until
from tests.released.conftest import FIRST, SECOND

SIZES = {"small": 3, "large": 1 << 18}  # the second release stores the two in different ways

PUBLISH = f"""
for strategy in {STRATEGIES}:
    for size, count in {SIZES}.items():
        for value in (6, 7):
            options = dict(strategy=strategy, metadata=dict(size=size))
            client.put(f"{{strategy}}/{{size}}", np.full(count, value), **options)
    client.put(f"{{strategy}}/deleted", 1, strategy=strategy)
    client.delete(f"{{strategy}}/deleted")
"""
# What the first release did not have.
PUBLISH_MORE = f"""
from shmtensor.data import SharedCache
for strategy in {STRATEGIES}:
    for value in range(3):
        client.put(f"{{strategy}}/kept", np.full(1 << 14, value), strategy=strategy, keep=1)
queue = shmtensor.Queue("items", client=client)
cache = SharedCache("values", max_bytes="1MiB", when_full="evict", client=client)
for number in range(5):
    queue.put(np.full(10**number, number))
    cache[number] = np.full(100, number)
"""


def upgrade(daemon, how="restart"):
    old_pid = daemon.pid
    daemon.installation.install(ROOT)
    if how == "restart":
        output = daemon.ctl("restart").stdout
        daemon.pid = daemon.serving_pid()
        assert output == f"The daemon has restarted, with pid {daemon.pid}.\n"
    else:
        daemon.crash()
    assert daemon.pid != old_pid
    assert daemon.process.poll() is None, "the released supervisor stays"


def open_cache(client):
    return SharedCache("values", max_bytes="1MiB", when_full="evict", client=client)


@pytest.mark.parametrize("how", ["restart", "crash"])
@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_an_upgrade_in_place_keeps_everything(start_release, install, run, release, how):
    daemon = start_release(release)
    code = PUBLISH + (PUBLISH_MORE if release == SECOND else "")
    run(daemon, code, prefix=install(release).prefix).finish()

    upgrade(daemon, how)
    daemon.crash()  # what today's code has taken over must outlive it too

    with daemon.connect() as client:
        for strategy in STRATEGIES:
            for size, count in SIZES.items():
                lease = client.lease(f"{strategy}/{size}", framework="numpy")
                entry = lease.entry
                assert (entry.version, entry.metadata) == (2, {"size": size})
                assert entry.strategy == strategy
                assert np.array_equal(lease.tensors, np.full(count, 7))
            assert client.put(f"{strategy}/deleted", 1).version == 2
        if release == SECOND:
            for strategy in STRATEGIES:
                assert client.rollback(f"{strategy}/kept").version == 4
                assert set(client.get(f"{strategy}/kept", framework="numpy")) == {1}
            queue = shmtensor.Queue("items", client=client)
            cache = open_cache(client)
            for number in range(5):
                assert np.array_equal(queue.get_nowait(), np.full(10**number, number))
                assert np.array_equal(cache[number], np.full(100, number))
            assert queue.empty()


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_released_supervisor_hands_over_the_last_good_settings(start_release, tmp_path, release):
    file = tmp_path / "shmtensord.toml"
    file.write_text("max_bytes = '64MiB'")
    daemon = start_release(release, "--config", str(file))
    if release == FIRST:  # which stored none itself
        upgrade(daemon)
    file.unlink()
    upgrade(daemon, "crash")
    assert daemon.connect().stats().max_bytes == 64 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_running_client_is_told_to_restart_and_its_memory_never_changes(
    start_release, install, run, release
):
    """It cannot take its leases again, so the new daemon frees all that it held."""
    daemon = start_release(release)
    hold = f"""
        import torch
        held = []
        for strategy in {STRATEGIES}:
            for size, count in {SIZES}.items():
                client.put(f"{{strategy}}/{{size}}", np.full(count, 7), strategy=strategy)
                held.append(client.get(f"{{strategy}}/{{size}}", framework="numpy"))
            shared = torch.full((9000,), 7)
            client.share(f"{{strategy}}/shared", shared, strategy=strategy)
            held.append(shared.numpy())
        client.put("retired", np.full(9000, 7), strategy="file_system")
        held.append(client.get("retired", framework="numpy"))
        client.delete("retired")
        follower = client.follow("file_system/large", framework="numpy")
    """
    hold_more = """
        from shmtensor.data import SharedCache
        queue = shmtensor.Queue("items", client=client)
        queue.put(np.full(100, 7))
        held.append(queue.get())
        cache = SharedCache("values", max_bytes="1MiB", when_full="evict", client=client)
        cache[0] = np.full(100, 7)
        held.append(cache[0])
    """
    check = """
        say("holding"); pause()
        for _ in range(20):
            try:
                client.stats()
            except shmtensor.InvalidRequestError as error:
                message = str(error)
        say(message); pause()
        held.append(follower.current().tensors)
        say(all((each == 7).all() for each in held), str(follower.error) == message)
    """
    parts = [hold, hold_more, check] if release == SECOND else [hold, check]
    old = run(daemon, "".join(map(textwrap.dedent, parts)), prefix=install(release).prefix)
    old.hear()

    upgrade(daemon)

    old.resume()
    assert "the daemon speaks protocol 2; restart this program" in old.hear()
    with daemon.connect() as client:
        if release == SECOND:
            queue = shmtensor.Queue("items", client=client)
            cache = open_cache(client)
            for number in range(2000):  # enough to reuse every slot, and to fill the cache
                queue.put(np.zeros(100, int))
                queue.get()
                cache[number] = np.zeros(100, int)
            del queue, cache
        names = [entry.name for entry in client.list()]
        for name in names:
            client.delete(name)
        # The queue stays, since the daemon sees by a lock that the old program has it open.
        wait_until(lambda: all(entry.kind == "queue" for entry in client.list(all=True)))
        for strategy in STRATEGIES:
            for name in names:
                client.put(name, np.zeros(SIZES["large"], int), strategy=strategy)
    old.resume()
    assert old.finish() == "True True"
    assert daemon.log().count(f"pid {old.pid} of") == 1


def test_a_queued_item_keeps_its_slot_while_a_refused_client_views_it(start_release, install, run):
    """The old program both writes and reads, and goes on with the arena that it has."""
    daemon = start_release(SECOND)
    code = """
        import shmtensor._items.slots
        shmtensor._items.slots.IDLE = 1e9
        queue = shmtensor.Queue("items", client=client)
        queue.put(np.full(9, 7))
        held = queue.get()
        say("holding"); pause()
        for number in range(5):
            queue.put(np.full(9, number))
        say("sent"); pause()
        say(held.tolist())
    """
    old = run(daemon, code, prefix=install(SECOND).prefix)
    old.hear()
    upgrade(daemon)
    old.resume()
    old.hear()
    with daemon.connect() as client:
        queue = shmtensor.Queue("items", client=client)
        assert [queue.get_nowait().tolist() for _ in range(5)] == [[n] * 9 for n in range(5)]
    old.resume()
    assert old.finish() == str([7] * 9)
