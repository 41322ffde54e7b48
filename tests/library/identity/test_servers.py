"""What was read from a server is not taken for what that server has now."""

import functools
import http.client
import http.server
import socket
import threading
from contextlib import closing

import pytest
import torch

from shmtensor._identity import Reads
from shmtensor.data import CachedDataset


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % self.server.values[int(self.path[1:])])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.values = [0] * 40
        server.requests = 0
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def fetch(port, index):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{index}")
        return int(connection.getresponse().read())


class Remote:
    def __init__(self, port):
        self.port = port

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return fetch(self.port, index)


def test_a_build_is_reused_only_under_a_fingerprint(client, server):
    build = functools.partial(fetch, server.server_port, 0)
    for value in (1, 2):
        server.values[0] = value
        with pytest.warns(RuntimeWarning, match=r"reads from 127\.0\.0\.1.*fingerprint"):
            assert client.get_or_create("derived", build) == value
        assert client.get_or_create("given", build, fingerprint="v1") == 1


@pytest.mark.filterwarnings("ignore:.*serves only this job")
@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_cache_serves_one_job(client, server, workers):
    for value in (1, 2):
        server.values[17] = value
        cached = CachedDataset(Remote(server.server_port), "d", max_bytes="1MiB", client=client)
        loader = torch.utils.data.DataLoader(cached, None, num_workers=workers)
        assert list(loader) == server.values
        before = server.requests
        assert list(loader) == server.values
        assert server.requests - before <= 16  # the hits that it compares


def test_a_dataset_warns_unless_it_has_a_fingerprint(client, server):
    wrap = functools.partial(CachedDataset, Remote(server.server_port), "d", max_bytes="1MiB")
    with pytest.warns(RuntimeWarning, match=r"only this job.*reads from 127\.0\.0\.1"):
        assert wrap(client=client)[0] == 0
    for _ in range(2):
        cached = wrap(client=client, fingerprint="v1")
        assert cached[0] == 0
    assert cached.cache.stats().misses == 1


URLS = ["postgresql+psycopg://me:secret@db/shop", "s3://bucket/prices.parquet", "gs://bucket"]
URLS += ["s3://", "S3://bucket", "jdbc:postgresql://db/shop"]


@pytest.mark.parametrize("url", URLS)
def test_a_servers_address_counts_though_python_opens_no_socket(client, url):
    def build():
        return len(url)

    for version in (1, 2):
        with pytest.warns(RuntimeWarning, match=r"starts with \w+://.*fingerprint") as caught:
            client.get_or_create("derived", build)
        assert "secret" not in str(caught[0].message)
        assert client.info("derived").version == version
        client.get_or_create("given", build, fingerprint=url)
        assert client.info("given").version == 1


def test_a_dataset_that_holds_a_servers_address_serves_one_job(client, server):
    source = Remote(server.server_port)
    source.table = URLS[0]
    wrap = functools.partial(CachedDataset, source, "d", max_bytes="1MiB", client=client)
    with pytest.warns(RuntimeWarning, match=r"only this job.*starts with postgresql://"):
        assert wrap()[0] == 0
    for _ in range(2):
        cached = wrap(fingerprint=URLS[0])
        assert cached[0] == 0
    assert cached.cache.stats().misses == 1


def test_a_library_that_asks_servers_from_native_code_counts(client):
    def build():
        from psycopg2 import connect

        return callable(connect)

    with pytest.warns(RuntimeWarning, match=r"psycopg2 \(it reads from a server\)"):
        assert client.get_or_create("derived", build)


def test_a_thread_counts_only_if_the_code_started_it(server):
    go = threading.Event()
    earlier = threading.Thread(target=lambda: go.wait() and fetch(server.server_port, 0))
    earlier.start()
    with Reads() as reads:
        go.set()
        earlier.join()
        assert reads.server is None
        own = threading.Thread(target=fetch, args=[server.server_port, 0])
        own.start()
        own.join()
    assert reads.server == "127.0.0.1"


@pytest.mark.parametrize(
    ("module", "counts"), [("huggingface_hub.file_download", False), ("requests.api", True)]
)
def test_the_hubs_check_for_newer_files_does_not_count(server, module, counts):
    code = compile("socket.create_connection(address).close()", "/site-packages/any.py", "exec")
    with Reads() as reads:
        exec(code, {"__name__": module, "socket": socket, "address": server.server_address})
    assert bool(reads.server) == counts
