"""The cases here are run by test_optional.py. They share a daemon, to save time."""

import gc
import sys

import pytest

from tests.harness import Daemon, wait_until


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("run") / "daemon")
    gc.freeze()  # or each collection would walk the whole framework
    yield daemon
    daemon.close()
    assert "torch" not in sys.modules


@pytest.fixture
def through(client):
    def through(tree, framework, **options):
        client.put("tree", tree)
        return client.get("tree", framework=framework, **options)

    return through


@pytest.fixture
def wait_for_no_lease(client):
    def is_free():
        gc.collect()
        return client.info("tree").num_leases == 0

    return lambda: wait_until(is_free, timeout=10)
