"""The examples, run as a user runs them."""

import ast
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from shmtensor._units import MIB, parse_size
from tests.harness import ROOT, wait_until

EXAMPLES = ROOT / "clients/examples"


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_names(example):
    imported = []
    for node in ast.walk(ast.parse(example.read_text())):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    assert ("shmtensor" in imported) == (example.name != "torch_load_server.py")  # it is for `run`
    assert [name for name in imported if "._" in name] == []


@pytest.mark.slow
@pytest.mark.timeout(900)  # the first run downloads the model
def test_inference_workers_share_one_copy_of_a_real_model():
    command = [sys.executable, EXAMPLES / "inference_workers.py", "--workers", "2"]
    output = subprocess.check_output(command, text=True)
    assert "Every worker answered: 'The best way to learn a language is " in output
    assert re.search(r"distilgpt2\S* +1 +156.2 MiB +\d+ +2 ", output)
    rows = re.findall(r"^(\w[\w ]+?) +[\d.]+ .iB +([\d.]+ .iB)", output, re.MULTILINE)
    added = {way: parse_size(size) for way, size in rows}
    assert list(added) == ["private loads", "fork after load", "shmtensor"]
    assert added["shmtensor"] < 40 * MIB < 156 * MIB < added["private loads"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_web_servers_workers_share_one_model(daemon, client, run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [
        sys.executable,
        str(EXAMPLES / "web_server.py"),
        "--workers",
        "2",
        f"--port={port}",
    ]
    server = run(daemon, f"os.execv(sys.executable, {arguments!r})")
    opener, answers = urllib.request.build_opener(urllib.request.ProxyHandler({})), {}

    def ask():
        assert server.process.poll() is None
        url = f"http://127.0.0.1:{port}/complete?prompt=Hello&tokens=2"
        with contextlib.suppress(urllib.error.URLError), opener.open(url) as response:
            answer = json.load(response)
            answers[answer.pop("worker")] = answer
        return len(answers) == 2

    wait_until(lambda: [len(entry.holders) for entry in client.list()] == [2], timeout=800)
    with ThreadPoolExecutor(4) as pool:
        wait_until(lambda: any([each.result() for each in [pool.submit(ask) for _ in range(4)]]))  # noqa: C419
    first, second = answers.values()
    assert first == second
    assert (first["text"].startswith("Hello"), first["private_tensors"]) == (True, [])
    (entry,) = client.list(all=True)
    assert (entry.version, {holder.pid for holder in entry.holders}) == (1, set(answers))
    server.process.terminate()
    server.process.stdout.read()  # until its children have tidied up and exited too
    wait_until(lambda: client.stats().num_leases == 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_torch_load_servers_workers_share_one_model(daemon, client, tmp_path, monkeypatch):
    from benchmarks import fleet

    monkeypatch.setenv("MODEL", str(tmp_path / "model.pt"))
    subprocess.run([sys.executable, fleet.EXAMPLE, os.environ["MODEL"], "--layers=2"], check=True)
    prefix = [sys.executable, "-m", "shmtensor_ctl", f"--address={daemon.address}", "run", "--"]
    with fleet.server([], [], 1) as expected, fleet.server(prefix, [], 2) as scores:
        assert scores == expected
        (entry,) = client.list(all=True)
        assert (entry.nbytes // MIB, len(entry.holders)) == (9, 2)
    daemon.wait_until_empty()


@pytest.mark.slow
def test_servers_move_to_each_update_with_no_failed_or_mixed_request(daemon):
    command = [sys.executable, EXAMPLES / "live_updates.py", "--steps=30"]
    environment = os.environ | {"SHMTENSOR_ADDRESS": str(daemon.address)}
    output = subprocess.check_output(command, text=True, env=environment)
    workers = re.findall(r"(\d+) requests on (\d+) versions, up to 33; 0 failed, 0 mixed", output)
    assert len(workers) == 4
    assert "version 32 is bad" in output
    assert "every worker serves version 33, a rollback to 31" in output
    assert all(int(requests) >= int(versions) > 2 for requests, versions in workers)
    daemon.wait_until_empty()


@pytest.mark.slow
def test_training_learns_and_a_second_job_builds_nothing(daemon):
    def train(method):
        command = [
            sys.executable,
            EXAMPLES / "training.py",
            "--rows=5000",
            "--start-method",
            method,
        ]
        environment = os.environ | {"SHMTENSOR_ADDRESS": str(daemon.address)}
        return subprocess.check_output(command, text=True, env=environment).splitlines()

    first, second = train("fork"), train("spawn")
    assert first[:2] == ["building the records", "building the features"]
    assert [line.split()[4] for line in first[2:] + second] == ["5000", *"00000"]
    assert [line.split()[-1] for line in first[2:]] == [line.split()[-1] for line in second]
    assert float(second[-1].split()[-1]) > 0.9


@pytest.mark.slow
def test_actors_learn_from_the_weights_that_they_follow(daemon):
    command = [sys.executable, EXAMPLES / "actors_and_learner.py", "--steps=100"]
    environment = os.environ | {"SHMTENSOR_ADDRESS": str(daemon.address)}
    first, *_, last = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert float(first.split()[-1]) < 0.5
    assert float(last.split()[-1]) > 0.6
    assert int(last.split()[3]) > 80
    daemon.wait_until_empty()
