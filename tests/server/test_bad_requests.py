"""A client written from `docs/protocol.md` alone, which gets everything wrong."""

import fcntl
import os
import socket

import msgpack
import numpy as np
import pytest
import zmq

from tests.harness import PATIENCE, Daemon

SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class RawClient:
    def __init__(self, folder, protocol=1):
        self.folder = os.open(folder, os.O_RDONLY)
        self.side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.side.settimeout(PATIENCE)
        self.side.connect(f"/proc/self/fd/{self.folder}/handles.sock")
        self.side.send(msgpack.packb({"protocol": protocol}))
        self.welcome = msgpack.unpackb(self.side.recv(4096))
        self.context = zmq.Context()
        self.dealer = self.context.socket(zmq.DEALER)
        self.dealer.rcvtimeo = PATIENCE * 1000
        self.dealer.connect(f"ipc:///proc/self/fd/{self.folder}/requests.sock")
        self.fds = []

    def exchange(self, *frames):
        self.dealer.send_multipart(frames)
        return msgpack.unpackb(self.dealer.recv())

    def call(self, op, **fields):
        envelope = {"op": op, "id": os.urandom(12).hex(), "token": self.welcome["token"]}
        reply = self.exchange(msgpack.packb(envelope | fields))
        if reply.get("handles"):
            self.fds += socket.recv_fds(self.side, 4096, 253)[1]
        return reply

    def begin(self, size=16, **terms):
        self.draft = self.call("begin", **{"name": "w"} | terms)["id"]
        self.call("allocate", version_id=self.draft, sizes=[size])
        return self.fds[-1]

    def commit(self, packed=None, **changes):
        manifest = {
            "format": 1,
            "tree": 0,
            "layouts": [["int32", [4], [1], False, False]],
            "storage_segments": [0],
            "storage_offsets": [0],
            "storage_sizes": [16],
            "view_layouts": [0],
            "view_storages": [0],
            "view_offsets": [0],
        }
        packed = packed or msgpack.packb(manifest | changes)
        return self.call("commit", version_id=self.draft, manifest=packed)

    def close(self):
        self.side.close()
        self.context.destroy(0)
        for fd in [*self.fds, self.folder]:
            os.close(fd)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("run") / "daemon")
    yield daemon
    daemon.close()


@pytest.fixture
def raw(daemon, client):
    """After each test, the daemon still serves, and has kept nothing."""
    raw = RawClient(daemon.address)
    yield raw
    raw.close()
    client.put("w", np.arange(2))
    assert client.get("w").tolist() == [0, 1]
    client.delete("w")
    daemon.wait_until_empty()


def refused(reply, cause, error="InvalidRequestError"):
    assert reply.get("error") == error, reply
    assert cause in reply["message"]


def test_a_correct_publish_of_a_size_learnt_late_and_a_repeated_commit(raw, client):
    fd = raw.begin(size=4)
    raw.call("resize", version_id=raw.draft, size=16)
    os.pwrite(fd, np.arange(4, dtype=np.int32).tobytes(), 0)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, SEALS)
    assert raw.commit()["entry"]["version"] == raw.commit()["entry"]["version"]
    assert (client.get("w").tolist(), client.stats().used_bytes) == ([0, 1, 2, 3], 16)


def test_an_unnamed_version_dies_with_its_last_holder(raw, client):
    raw.draft = raw.call("begin", name=None)["id"]
    packed = msgpack.packb(
        {"format": 1, "tree": ["value", 1], "layouts": []}
        | dict.fromkeys(
            [
                "storage_segments",
                "storage_offsets",
                "storage_sizes",
                "view_layouts",
                "view_storages",
                "view_offsets",
            ],
            (),
        )
    )
    raw.call("commit", version_id=raw.draft, manifest=packed, keep=True)
    assert (client.list(), [entry.state for entry in client.list(all=True)]) == ([], ["unnamed"])


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b""], "not valid msgpack"),
        ([b"\xc1garbage"], "not valid msgpack"),
        ([b"\x91" * 5000], "not valid msgpack"),
        ([b"\x81\x90\x00"], "not valid msgpack"),
        ([msgpack.packb([1])], "must be a map"),
        ([msgpack.packb({})], "no 'token'"),
        ([msgpack.packb({"id": 5})], "id must be str"),
        ([b"a", b"b"], "one frame, not 2"),
    ],
)
def test_garbage_frames(raw, frames, cause):
    refused(raw.exchange(*frames), cause)


def test_unknown_operations_tokens_and_fields(raw):
    refused(raw.call("eval"), "unknown operation 'eval'")
    refused(raw.call("stats", token="guess"), "token", "AccessDeniedError")
    refused(raw.call("get", name="w", wait=float("nan")), "wait must be finite")
    refused(raw.call("stats", release=[1]), "list of str")
    refused(raw.call("begin", name="w", metadata=b"\xc1"), "metadata must be")
    refused(raw.call("commit", version_id="none"), "was lost", "DaemonUnavailableError")
    raw.begin()
    refused(raw.call("begin", id=raw.draft, name="w"), "in use")
    refused(raw.call("allocate", version_id=raw.draft, sizes=[0]), "positive")
    refused(
        raw.call("allocate", version_id=raw.draft, sizes=[2**64 - 1]), "needed", "OutOfSpaceError"
    )


def test_another_protocol_version_is_told_both_numbers(raw, daemon):
    other = RawClient(daemon.address, protocol=99)
    other.close()
    refused(other.welcome, "protocol 99 and the daemon speaks protocol 1")


def test_garbage_on_the_side_socket_ends_only_that_connection(raw):
    raw.begin()
    raw.side.send(b"\xc1")
    refused(msgpack.unpackb(raw.side.recv(4096)), "not valid msgpack")


def test_one_client_cannot_end_anothers_lease_or_draft(raw, daemon, client):
    raw.begin()
    other = RawClient(daemon.address)
    other.call("stats", release=[raw.draft])
    refused(other.call("commit", version_id=raw.draft), "was lost", "DaemonUnavailableError")
    other.close()
    assert client.stats().pending_bytes == 16


def test_an_unsealed_memfd(raw):
    fcntl.fcntl(raw.begin(), fcntl.F_ADD_SEALS, SEALS & ~fcntl.F_SEAL_WRITE)
    refused(raw.commit(), "not sealed against writing")


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_short_segment(raw, strategy):
    fd = raw.begin(strategy=strategy)
    os.ftruncate(fd, 8)
    if strategy == "file_descriptor":
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, SEALS)
    refused(raw.commit(), "holds 8 bytes, and 16 were reserved")


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_readers_handle_cannot_write(raw, client, strategy):
    client.put("w", np.ones(4), strategy=strategy)
    raw.call("get", name="w")
    for change in (lambda fd: os.pwrite(fd, b"x", 0), lambda fd: os.ftruncate(fd, 0)):
        with pytest.raises(OSError, match=r"not permitted|Bad file|Invalid argument"):
            change(raw.fds[0])
    draft = raw.call("begin", name="stolen", writable=True)["id"]
    socket.send_fds(raw.side, [msgpack.packb({"id": "mine"})], raw.fds)
    refused(raw.call("adopt", id="mine", version_id=draft, count=1), "own writable memory")


def nested(depth):
    return ["list", [nested(depth - 1)]] if depth else 0


def layout(dtype="int32", shape=(4,), strides=(1,)):
    return {"layouts": [[dtype, shape, strides, False, False]]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"packed": b"\xc1"}, "malformed"),
        ({"packed": bytes(33 << 20)}, "over the limit of 32.0 MiB"),
        ({"format": 2}, "has format 2, and this shmtensor reads format 1"),
        ({"extra": 1}, "malformed"),
        ({"view_offsets": [4]}, "out of bounds"),
        ({"view_offsets": [-4]}, "view_offsets must be from 0"),
        ({"view_offsets": []}, "malformed"),
        ({"view_offsets": [0.0]}, "integers"),
        ({"view_storages": [-1]}, "out of bounds"),
        ({"view_storages": [1]}, "view_storages must be"),
        ({"storage_sizes": [17]}, "ends at byte 17 of a segment of 16"),
        ({"storage_segments": [1]}, "storage_segments must be"),
        (layout(strides=[2]), "out of bounds"),
        (layout(strides=[-1]), "strides must be"),
        (layout(strides=[]), "one stride per dimension"),
        (layout(shape=[2**62, 2**62], strides=[0, 0]), "overflows"),
        (layout(dtype="O"), "unknown dtype 'O'"),
        (layout(shape=[1]) | {"view_offsets": [1]}, "not aligned"),
        ({"tree": 1}, "unknown view"),
        ({"tree": ["pickle", b""]}, "malformed node"),
        ({"tree": ["scalar", "int64", b"x"]}, "malformed node"),
        ({"tree": ["dict", ["a", "a"], [0, 0]]}, "distinct key"),
        ({"tree": nested(65)}, "more than 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest(raw, client, changes, cause):
    fcntl.fcntl(raw.begin(), fcntl.F_ADD_SEALS, SEALS)
    refused(raw.commit(**changes), cause)
    assert client.list() == []


def test_a_greeting_nested_too_deep_to_print(raw):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
        side.connect(f"/proc/self/fd/{raw.folder}/handles.sock")
        side.send(b"\x81\xa8protocol" + b"\x91" * 1010 + b"\x01")
        refused(msgpack.unpackb(side.recv(4096)), "protocol must be int")


def test_only_a_revision_reuses_segments(client, raw):
    first = client.put("w", np.ones(1))
    base = client.connection.call("get", {"name": "w"}).reply
    client.connection.releases.add(base["id"])

    def commit(draft, segments):
        fields = {"base": base["version_id"], "manifest": base["manifest"], "segments": segments}
        return raw.call("commit", version_id=draft, **fields)

    for terms in (
        {"name": "other"},
        {"name": "w", "readers": "everyone"},
        {"name": "w", "writable": True},
    ):
        draft = raw.call("begin", **terms)["id"]
        refused(commit(draft, [0]), "only a revision")
    draft = raw.call("revise", name="w")["id"]
    refused(commit(draft, [1]), "has 1 segments")
    refused(commit(draft, []), "storage_segments")
    assert commit(draft, [0])["entry"]["segments"] == first.segments
    client.delete("w")
