"""A deploy script's commands, against followers in other processes."""

import json
import os
import signal

import numpy as np
import pytest
import torch

from tests.harness import stop, wait_until

FOLLOW = "follower = client.follow('w', framework='numpy'); say('following'); pause()"


def served(client):
    return sorted(each.version for each in client.followers("w"))


def doctor(daemon):
    findings = json.loads(daemon.ctl("doctor", "--json").stdout)
    return next(each for each in findings if each["check"] == "followers")


def test_shutdown_counts_the_entries_that_it_ends(daemon, client):
    client.put_many({"a": np.ones(1), "b": np.ones(1)})
    client.put("c", np.ones(1), strategy="file_system")
    said = daemon.ctl("shutdown").stdout
    assert said == "The daemon has stopped. It ended 2 entries, and left 1 for the next one.\n"
    daemon.process.wait()


def test_clone_gate_and_rollback(daemon, client, run):
    client.put("staging", np.ones(1))
    daemon.ctl("clone", "staging", "w", "--keep", 1)
    program = run(daemon, FOLLOW + "; say(follower.current().tensors[0])")
    program.hear()
    client.put("w", np.zeros(1))
    assert daemon.ctl("rollback", "w").stdout == "Version 3 of w is version 1 again.\n"
    daemon.ctl("wait", "w", "--followers")
    info = json.loads(daemon.ctl("info", "w", "--json").stdout)
    assert (info["kept"], [each["version"] for each in info["followers"]]) == ([2], [3])
    assert " kept " in daemon.ctl("list", "--all").stdout
    assert program.finish() == "1.0"
    wait_until(lambda: served(client) == [])


def test_the_gate_names_a_follower_that_cannot_move_until_the_rollback(daemon, client):
    client.put_module("w", torch.nn.Linear(2, 2), keep=1)
    with client.follow_module("w", torch.nn.Linear(2, 2)), client.follow("w"):
        client.put_module("w", torch.nn.Linear(2, 3))
        failed = daemon.ctl("wait", "w", "--followers", check=False)
        assert failed.returncode == 1
        assert f"1 of 2 followers do not serve version 2 of 'w': pid {os.getpid()}" in failed.stderr
        assert "(2, 2) in the module, (3, 2) in the entry" in failed.stderr
        assert "stuck: cannot bind" in daemon.ctl("info", "w").stdout
        finding = doctor(daemon)
        assert finding["status"] == "warning"
        assert "1 of 2 are behind" in finding["detail"]
        assert "is stuck on version 1 of 'w', which is at 2 (cannot bind" in finding["detail"]
        client.rollback("w")
        daemon.ctl("wait", "w", "--followers")
        assert served(client) == [3, 3]
    assert served(client) == []


def test_the_gate_waits_for_a_slow_follower_also_after_a_crash(daemon, client, run):
    client.put("w", np.ones(1))
    program = run(daemon, FOLLOW)
    program.hear()
    daemon.crash()
    assert served(client) == [1]
    stop(program.pid)
    client.put("w", np.ones(1))
    late = daemon.ctl("wait", "w", "--followers", "--timeout", 0.2, check=False)
    assert daemon.ctl("wait", "w", "--min-followers", 0, "--timeout", 0.2, check=False).returncode
    assert (late.returncode, "is on version 1 (the time is up)" in late.stderr) == (1, True)
    assert "lags on version 1 of 'w'" in doctor(daemon)["detail"]
    os.kill(program.pid, signal.SIGCONT)
    daemon.ctl("wait", "w", "--followers")
    assert doctor(daemon)["status"] == "ok"


def test_a_model_with_no_twin_counts_as_moved_only_once_it_is_idle(client):
    client.put_module("w", torch.nn.Linear(2, 2))
    follower = client.follow_module("w", torch.nn.DataParallel(torch.nn.Linear(2, 2)))
    with follower.current():
        client.put_module("w", torch.nn.Linear(2, 2))
        follower.refresh()
        assert served(client) == [1]
    assert served(client) == [2]
    del follower
    wait_until(lambda: served(client) == [])


@pytest.mark.parametrize("arguments", [["wait", "--followers"], ["run"]])
def test_wrong_usage(daemon, arguments):
    assert daemon.ctl(*arguments, check=False).returncode == 2


def test_the_gate_can_insist_on_followers(daemon, client):
    client.put("w", np.ones(1))
    alone = daemon.ctl("wait", "w", "--followers", check=False)
    assert (alone.returncode, "'w' has no follower" in alone.stderr) == (1, True)
    allowed = daemon.ctl("wait", "w", "--followers", "--min-followers", 0)
    assert allowed.stderr == "Followers that serve version 1: 0\n"
    failed = daemon.ctl("wait", "w", "--min-followers", 1, "--timeout", 0.1, check=False)
    assert (failed.returncode, "has 0 followers, and not 1" in failed.stderr) == (1, True)


def test_a_worker_that_starts_after_a_deploy_takes_the_deployed_weights(client):
    def start():
        return client.get_or_create_module("w", lambda: torch.nn.Linear(2, 2), dtype="bfloat16")

    start()
    client.put_module("staging", deployed := torch.nn.Linear(2, 2).bfloat16())
    client.clone("staging", "w")
    assert torch.equal(start().weight, deployed.weight)
    client.put_module("w", torch.nn.Linear(2, 2))
    assert start().weight.dtype == torch.bfloat16


def test_load_and_clone_take_the_disk(daemon, client, tmp_path):
    np.save(tmp_path / "w.npy", np.arange(4))
    daemon.ctl("load", "loaded", tmp_path / "w.npy", "--strategy", "disk")
    client.put("state", np.arange(4))
    daemon.ctl("clone", "state", "saved", "--strategy", "disk")
    for name in ("loaded", "saved"):
        assert client.info(name).strategy == "disk"
        assert client.get(name).tolist() == [0, 1, 2, 3]
