"""Memory that a forked child maps stays counted, whatever its parent does."""

import os
import signal

import numpy as np
import pytest

import shmtensor
from tests.daemon.net.test_limits import patched
from tests.daemon.state import test_users
from tests.harness import MIB, STRATEGIES, slow_except, wait_until

open_folder = test_users.open_folder

FORK = """
    child = os.fork()
    if not child:
        time.sleep(1000)
    say(child)
    pause()
    del held
    client.stats()
    say("let go")
    pause()
"""
GETS = {
    "get": 'held = client.get("w", framework="numpy")',
    "repeat": 'held = [client.get("w", framework="numpy") for _ in range(3)][-1]',
    "get_many": 'held = client.get_many(["w"], framework="numpy")',
}
PUBLISHES = {
    "create": 'with client.create("w", 1 << 20, np.uint8) as held: pass',
    "share": 'import torch; held = torch.ones(1 << 18); client.share("w", held)',
    "adopt": 'import torch; held = torch.ones(1 << 18).share_memory_(); client.share("w", held)',
}


def holders(client):
    return [each.pid for entry in client.list(all=True) for each in entry.holders]


@pytest.mark.parametrize("strategy", [*STRATEGIES, "disk"])
@pytest.mark.parametrize("how", GETS)
def test_it_is_listed_after_the_parents_death(daemon, client, run, how, strategy):
    client.put_many({"w": np.ones(MIB, np.uint8)})
    parent = run(daemon, f"    {GETS[how]}{FORK}")
    child = int(parent.hear())
    client.delete("w")
    parent.kill()
    wait_until(lambda: holders(client) == [child])
    assert str(child) in daemon.ctl("list", "--all").stdout
    stats = client.stats()
    assert (stats.disk_bytes if strategy == "disk" else stats.used_bytes) >= MIB
    os.kill(child, signal.SIGKILL)
    daemon.wait_until_empty()


@pytest.mark.parametrize("how", GETS)
def test_it_counts_against_the_quota_and_is_not_evicted(start_daemon, run, how):
    daemon = start_daemon("--max-bytes", str(MIB), "--grace", "0.1")
    with daemon.connect() as client:
        client.put("w", np.ones(MIB, np.uint8), evictable=True)
        parent = run(daemon, f"    {GETS[how]}{FORK}")
        child = int(parent.hear())
        parent.resume()
        assert parent.hear() == "let go"
        for _ in range(2):
            with pytest.raises(shmtensor.OutOfSpaceError):
                client.put("other", np.ones(MIB, np.uint8))
            assert client.info("w").num_leases == 1
            daemon.crash()
        os.kill(child, signal.SIGKILL)
        wait_until(lambda: not client.info("w").holders)
        client.put("other", np.ones(MIB, np.uint8))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("how", slow_except(["create"], [*PUBLISHES]))
def test_the_publishers_own_tensors_count_too(daemon, client, run, how, strategy):
    # Unlike other users, root could open a committed file for writing.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    parent = run(daemon, f"    {PUBLISHES[how]}{FORK}", prefix=as_a_user)
    child = int(parent.hear())
    parent.resume()
    assert parent.hear() == "let go"
    assert [each.label for each in client.info("w").holders] == ["forked child"]
    client.delete("w")
    (entry,) = client.list(all=True)
    assert [each.label for each in entry.holders] == ["forked child"]
    assert client.stats().used_bytes >= MIB
    if how != "adopt":  # the name of torch's own file does not tell its segment
        assert holders(client) == [child]
    os.kill(child, signal.SIGKILL)
    daemon.wait_until_empty()


def test_a_created_tensor_that_was_parked_counts_too(start_daemon, run):
    always = "from shmtensord.state.limits import Limits; Limits.should_park = lambda *_: True"
    daemon = start_daemon(prefix=patched(always))
    parent = run(daemon, f'    with client.create("w", 64, np.uint8) as held: pass{FORK}')
    child = int(parent.hear())
    parent.resume()
    assert parent.hear() == "let go"
    with daemon.connect() as client:
        client.delete("w")
        assert holders(client) == [child]
    os.kill(child, signal.SIGKILL)
    daemon.wait_until_empty()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("how", ["create", "share"])
def test_so_does_one_in_a_file_that_only_the_daemon_may_open(open_folder, start_daemon, run, how):
    flags = ["--users", "62001", "--strategy", "file_system"]
    daemon = start_daemon(*flags, address=open_folder / "run")
    code = f"""
    {PUBLISHES[how]}  # it loads modules that the other user may not read
    del held
    client.delete("w"); client.close()
    os.setgroups([62001]); os.setgid(61001); os.setuid(61001)
    client = shmtensor.connect()
    {PUBLISHES[how]}
    client.delete("w"){FORK}"""
    parent = run(daemon, code)
    child = int(parent.hear())
    parent.resume()
    assert parent.hear() == "let go"
    with daemon.connect() as client:
        wait_until(lambda: holders(client) == [child])
    os.kill(child, signal.SIGKILL)
    daemon.wait_until_empty()
