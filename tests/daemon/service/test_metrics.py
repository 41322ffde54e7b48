"""Prometheus metrics, scraped over loopback."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shmtensor import NotFoundError, Queue, connect
from shmtensor.data import SharedCache
from tests.daemon.raw_client import RawClient
from tests.harness import MIB, PATIENCE, ROOT, stop, wait_until


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def daemon(start_daemon, port):
    return start_daemon("--metrics", str(port), "--max-bytes", "64MiB")


def scrape(port):
    """Values by a sample's name and then its labels' values, in order of label."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {
        " ".join([sample.name, *map(sample.labels.get, sorted(sample.labels))]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def listening(daemon):
    return [tuple(each.laddr) for each in psutil.Process(daemon.pid).net_connections("tcp")]


def test_metrics_are_off_by_default_and_on_loopback_when_on(start_daemon, daemon, port):
    assert listening(start_daemon()) == []
    assert listening(daemon) == [("127.0.0.1", port)]


def test_gauges_follow_the_store_and_come_back_after_a_crash(daemon, client, run, port):
    client.put("secret", np.ones(MIB, np.uint8))
    run(daemon, "w = client.get('secret', framework='numpy'); say('held'); pause()").hear()
    with client.lease("secret", framework="numpy"):
        client.put("secret", np.ones(2 * MIB, np.uint8))
        wanted = {
            "shmtensor_used_bytes cpu": 3 * MIB,
            "shmtensor_max_bytes": 64 * MIB,
            "shmtensor_retired_bytes": MIB,
            "shmtensor_saved_bytes": MIB,
            "shmtensor_pending_bytes": 0,
            "shmtensor_entries": 1,
            "shmtensor_leases": 2,
            "shmtensor_connections": 2,
            "shmtensor_versions retired": 1,
        }
        wait_until(lambda: wanted.items() <= scrape(port).items())
    assert not any("secret" in sample for sample in scrape(port))
    daemon.crash()
    wait_until(lambda: scrape(port)["shmtensor_entries"] == 1)


def test_the_gauge_and_top_agree_on_what_is_saved(daemon, client, run, port):
    client.put("tree", np.ones(MIB, np.uint8))
    cache = SharedCache("cache", max_bytes="16MiB", client=client)
    cache[0] = np.ones(2 * MIB, np.uint8)
    queue = Queue("queue", client=client)
    queue.put(np.ones(4 * MIB, np.uint8))
    holder = """
        from shmtensor import Queue
        from shmtensor.data import SharedCache
        tree = client.get("tree", framework="numpy")
        cache = SharedCache("cache", max_bytes="16MiB", client=client)
        queue = Queue("queue", client=client)
        item = queue.get()
        say("held")
        pause()
    """
    run(daemon, holder).hear()
    # This process holds the tree through two connections, and still counts once.
    with (
        connect(daemon.address, label="second") as second,
        second.lease("tree", framework="numpy"),
        client.lease("tree", framework="numpy"),
    ):
        seen = json.loads(daemon.ctl("top", "--json").stdout)
        entries = {entry["name"]: entry for entry in seen["entries"]}
        assert [len(entries[name]["holders"]) for name in ("tree", "cache", "queue")] == [3, 2, 2]
        assert entries["tree"]["saved_bytes"] == MIB
        assert entries["cache"]["saved_bytes"] == entries["cache"]["nbytes"] >= 2 * MIB
        assert entries["queue"]["saved_bytes"] == 0
        wait_until(lambda: scrape(port)["shmtensor_saved_bytes"] == seen["saved_bytes"])


def test_requests_are_counted_and_every_metric_is_documented(client, port):
    with pytest.raises(NotFoundError):
        client.info("missing")
    with contextlib.closing(RawClient(client.address)) as raw:
        assert raw.call("frobnicate")["error"] == "InvalidRequestError"
    wanted = {
        "shmtensor_request_seconds_count info": 1,
        "shmtensor_errors_total NotFoundError info": 1,
        "shmtensor_errors_total InvalidRequestError unknown": 1,
    }
    wait_until(lambda: wanted.items() <= scrape(port).items())
    page = (ROOT / "docs/monitoring.md").read_text()
    for name in {sample.split()[0] for sample in scrape(port) if sample.startswith("shmtensor")}:
        assert name.endswith(("_bucket", "_sum", "_count", "_created")) or f"`{name}`" in page


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = ["--address", tmp_path / "run", "--shm-dir", tmp_path, "--metrics", endpoint]
        command = [sys.executable, "-m", "shmtensord", *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"cannot serve metrics on {endpoint}" in result.stderr


def test_followers_that_lag_or_are_stuck_are_counted(daemon, client, run, port):
    client.put("w", {"a": 1})
    slow = run(daemon, "follower = client.follow('w', framework='numpy'); say('on'); pause()")
    slow.hear()
    stop(slow.pid)
    with client.follow("w", framework="numpy"), client.follow("w", framework="numpy", keys=["a"]):
        client.put("w", {"b": 1})
        wanted = {f"shmtensor_followers {state}": 1 for state in ("current", "lagging", "stuck")}
        wait_until(lambda: wanted.items() <= scrape(port).items())
