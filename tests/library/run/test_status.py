"""`shmtensor-ctl run` says what it did."""

import json
import socket
import urllib.request

import pytest

from tests.harness import wait_until
from tests.library.run.conftest import NET_BYTES, weights_of

pytestmark = pytest.mark.timeout(600)

TWO_CALLS = """
    import shmtensor
    model = net()
    say("loaded")
    with warnings.catch_warnings(record=True, action="always") as heard, torch.no_grad():
        for _ in range(2):
            try:
                model(X)
                say(len(private(model)))
            except shmtensor.ShmTensorError as error:
                say(f"{type(error).__name__}: {error}")
    say([str(each.message) for each in heard])
    pause()
"""


def figures(daemon, program):
    process = weights_of(daemon).get(program.pid, {})
    return [process.get(key) for key in ("shared_bytes", "private_bytes", "reasons")]


@pytest.mark.slow
def test_top_and_leases_show_each_process_through_a_crash(daemon, unedited):
    server = unedited("model = net().requires_grad_(False); model(X); say(0); pause()")
    trainer = unedited("model = net(); model(X); say(0); pause()")
    assert server.hear() == trainer.hear() == 0
    training = [0, NET_BYTES, {"it computes with gradients": NET_BYTES}]
    for _ in range(2):
        wait_until(lambda: figures(daemon, server) == [NET_BYTES, 0, {}])
        wait_until(lambda: figures(daemon, trainer) == training)
        rows = json.loads(daemon.ctl("leases", "--json").stdout)
        found = {row["pid"]: (row["num_leases"], row["private_bytes"]) for row in rows}
        assert found == {server.pid: (1, 0), trainer.pid: (0, NET_BYTES)}
        for command in ("top", "leases"):
            assert "2.0 MiB: it computes with gradients" in daemon.ctl(command).stdout
        daemon.crash()
    trainer.finish()
    wait_until(lambda: list(weights_of(daemon)) == [server.pid])


@pytest.mark.slow
def test_a_fall_back_is_a_warning_or_an_error_and_is_counted(start_daemon, unedited):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    full = start_daemon("--max-bytes", "4KiB", "--metrics", str(port))
    lenient = unedited(TWO_CALLS, address=full.address)
    strict = unedited(TWO_CALLS, ["--require"], address=full.address)
    assert [lenient.hear() for _ in range(3)] == ["loaded", 4, 4]
    (warning,) = lenient.hear()
    assert "its own copy of Sequential" in warning
    assert "--max-bytes" in warning
    assert strict.hear() == "loaded"
    for _ in range(2):
        assert strict.hear().startswith("OutOfSpaceError: cannot share Sequential, and --require")
    shared, private, (why,) = figures(full, lenient)
    assert (shared, private, "--max-bytes" in why) == (0, NET_BYTES, True)
    strict.finish()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def metrics():
        with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
            return response.read().decode().splitlines()

    wait_until(lambda: "shmtensor_fallbacks_total 2.0" in metrics())


@pytest.mark.slow
def test_wait_is_for_a_daemon_that_starts_late(start_daemon, unedited, tmp_path_factory):
    address = tmp_path_factory.mktemp("late") / "daemon"
    patient = unedited(TWO_CALLS, ["--wait", "500"], address=address)
    hasty = unedited(TWO_CALLS, ["--wait", "0.1"], address=address)
    assert patient.hear() == "loaded"
    assert [hasty.hear() for _ in range(3)] == ["loaded", 4, 4]
    (warning,) = hasty.hear()
    assert "no daemon is running" in warning
    late = start_daemon(address=address)
    assert [patient.hear() for _ in range(3)] == [0, 0, []]
    wait_until(lambda: weights_of(late).get(hasty.pid, {}).get("fallbacks") == 1)


@pytest.mark.parametrize("seconds", ["-1", "nan", "soon"])
def test_wait_takes_only_seconds(daemon, seconds):
    refused = daemon.ctl("run", f"--wait={seconds}", "true", check=False)
    assert (refused.returncode, "--wait" in refused.stderr) == (2, True)
