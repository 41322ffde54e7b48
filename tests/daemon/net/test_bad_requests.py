"""A client that gets everything wrong."""

import fcntl
import os
import re
import socket
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError
from shmtensor._os import libc
from shmtensor._tree.manifest import Layout
from tests.daemon.raw_client import SEALS, RawClient
from tests.harness import Daemon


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
    fcntl.fcntl(fd, libc.F_ADD_SEALS, SEALS)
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
    raw.call("commit", version_id=raw.draft, manifest=packed, stay_leased=True)
    assert (client.list(), [entry.state for entry in client.list(all=True)]) == ([], ["unnamed"])


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b""], "not valid msgpack"),
        ([b"\xc1garbage"], "not valid msgpack"),
        ([b"\x91" * 5000], "Expected `object`, got `array`"),
        ([b"\x81\xa1k" + b"\x91" * 50_000], "not valid msgpack"),
        ([b"\x81\x90\x00"], "Expected `str`, got `array` - at `key`"),
        ([msgpack.packb([1])], "Expected `object`"),
        ([msgpack.packb({})], "missing required field `token`"),
        ([msgpack.packb({"id": 5})], "got `int` - at `$.id`"),
        ([b"a", b"b"], "one frame, not 2"),
    ],
)
def test_garbage_frames(raw, frames, cause):
    refused(reply := raw.exchange(*frames), cause)
    assert "id" not in reply


def test_unknown_operations_tokens_and_fields(raw):
    refused(raw.call("eval"), "unknown operation 'eval'")
    refused(raw.call("stats", token="guess"), "token", "AccessDeniedError")
    refused(raw.call("get", name="w", wait=float("nan")), "at `$.wait`")
    refused(raw.call("stats", release=[1]), "at `$.release[0]`")
    refused(raw.call("begin", name="w", metadata=b"\xc1"), "metadata must be")
    refused(
        raw.call("commit", version_id="none", manifest=b""), "was lost", "DaemonUnavailableError"
    )
    raw.begin()
    refused(raw.call("begin", id=raw.draft, name="w"), "in use")
    refused(raw.call("allocate", version_id=raw.draft, sizes=[0]), "positive")
    refused(
        raw.call("allocate", version_id=raw.draft, sizes=[2**64 - 1]), "needed", "OutOfSpaceError"
    )


def test_another_protocol_version_is_told_both_numbers(raw, daemon):
    other = RawClient(daemon.address, protocol=99)
    other.close()
    refused(other.welcome, "protocol 99 and the daemon speaks protocol 2")


def test_garbage_on_the_side_socket_ends_only_that_connection(raw):
    raw.begin()
    raw.side.send(b"\xc1")
    refused(msgpack.unpackb(raw.side.recv(4096)), "not valid msgpack")


def test_one_client_cannot_end_anothers_lease_or_draft(raw, daemon, client):
    raw.begin()
    other = RawClient(daemon.address)
    other.call("stats", release=[raw.draft])
    refused(
        other.call("commit", version_id=raw.draft, manifest=b""),
        "was lost",
        "DaemonUnavailableError",
    )
    other.close()
    assert client.stats().pending_bytes == 16


def test_an_unsealed_memfd(raw):
    fcntl.fcntl(raw.begin(), libc.F_ADD_SEALS, SEALS & ~libc.F_SEAL_WRITE)
    refused(raw.commit(), "not sealed against writing")


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_short_segment(raw, strategy):
    fd = raw.begin(strategy=strategy)
    os.ftruncate(fd, 8)
    if strategy == "file_descriptor":
        fcntl.fcntl(fd, libc.F_ADD_SEALS, SEALS)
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
        ({"view_offsets": [-4]}, ">= 0 - at `$.view_offsets"),
        ({"view_offsets": []}, "malformed"),
        ({"view_offsets": [0.0]}, "got `float`"),
        ({"view_storages": [-1]}, "out of bounds"),
        ({"view_storages": [1]}, "view_storages must be"),
        ({"storage_sizes": [17]}, "ends at byte 17 of a segment of 16"),
        ({"storage_segments": [1]}, "storage_segments must be"),
        (layout(strides=[2]), "out of bounds"),
        (layout(strides=[-1]), ">= 0 - at `$.layouts"),
        (layout(strides=[]), "one stride per dimension"),
        (layout(shape=[2**62, 2**62], strides=[0, 0]), "overflows"),
        (layout(dtype="O"), "unknown dtype 'O'"),
        (layout(dtype="<M8[0s]", shape=[1]), "unknown dtype"),
        ({"packed": b"\x81\xa6format" + b"\x91" * 1010 + b"\x01"}, "malformed"),
        ({"tree": ["composite", "quantized", {"scale": nested(9)}, [0]]}, "malformed node"),
        (layout(shape=[1]) | {"view_offsets": [1]}, "not aligned"),
        ({"tree": 1}, "unknown view"),
        ({"tree": ["pickle", b""]}, "malformed node"),
        ({"tree": ["scalar", "int64", b"x"]}, "malformed node"),
        ({"tree": ["scalar", "<U1", b"\xff" * 4]}, "malformed"),
        ({"tree": ["dict", ["a", "a"], [0, 0]]}, "distinct key"),
        ({"tree": nested(65)}, "more than 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest(raw, client, changes, cause):
    fcntl.fcntl(raw.begin(), libc.F_ADD_SEALS, SEALS)
    refused(raw.commit(**changes), cause)
    assert client.list() == []


def test_a_greeting_nested_too_deep_to_print(raw):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
        side.connect(f"/proc/self/fd/{raw.folder}/handles.sock")
        side.send(b"\x81\xa8protocol" + b"\x91" * 1010 + b"\x01")
        refused(msgpack.unpackb(side.recv(4096)), "at `$.protocol`")


def test_only_snapshots_with_the_same_strategy_share_segments(client, raw):
    first = client.put("w", np.ones(1))
    base = raw.call("get", name="w")

    def commit(draft, segments):
        fields = {"base": base["version_id"], "manifest": base["manifest"], "segments": segments}
        return raw.call("commit", version_id=draft, **fields)

    for terms in [{"writable": True}, {"strategy": "file_system"}]:
        draft = raw.call("begin", name="w", **terms)["id"]
        refused(commit(draft, [0]), "only snapshots with the same strategy")
    draft = raw.call("revise", name="w")["id"]
    refused(commit(draft, [1]), "has 1 segments")
    refused(commit(draft, []), "storage_segments")
    assert commit(draft, [0])["entry"]["segments"] == first.segments
    client.delete("w")


def composite(kind, params, *parts):
    """Each part is a dtype and a shape, over the same bytes."""
    return {
        "tree": ["composite", kind, params, list(range(len(parts)))],
        "layouts": [Layout.contiguous(*part) if type(part) is tuple else part for part in parts],
        "view_layouts": list(range(len(parts))),
        "view_storages": [0] * len(parts),
        "view_offsets": [0] * len(parts),
    }


COO, BY_CHANNEL = {"shape": [2], "coalesced": True}, {"dtype": "qint8", "axis": 0}
INDEX, ONE, TWO = ("int64", [1, 1]), ("int64", [1]), ("int64", [2])
NEGATED = Layout("int64", (1,), (1,), neg=True)
PACKED = {"dtype": "quint4x2", "scale": 1.0, "zero_point": 0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (composite("sparse_coo", {}, INDEX, ONE), "KeyError: 'shape'"),
        (composite("sparse_coo", COO, INDEX), "not enough values"),
        (composite("sparse_coo", COO, ("int8", [1, 1]), ONE), "indices are torch.int8"),
        (composite("sparse_coo", COO, INDEX, NEGATED), "lazy conj or neg"),
        (composite("sparse_csr", {"shape": [9, 1]}, TWO, ONE, ONE), "its parts' are"),
        (composite("sparse_bsr", {"shape": [2, 3]}, TWO, ONE, ("int8", [1, 2, 2])), "do not tile"),
        (composite("quantized", {"dtype": "nn"}, ONE), "KeyError: 'nn'"),
        (composite("quantized", BY_CHANNEL, ONE), "its integers are torch.int64"),
        (composite("quantized", BY_CHANNEL, ("int8", [9]), ("float64", [1]), ONE), "9 channels"),
        (composite("quantized", PACKED | {"packed": [0, [99], [1]]}, ("uint8", [16])), "bounds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reader_refuses_parts_that_do_not_fit_together(raw, client, changes, cause):
    fcntl.fcntl(raw.begin(), libc.F_ADD_SEALS, SEALS)
    raw.commit(**changes)
    with pytest.raises(InvalidRequestError, match=f"tensor is malformed.*{cause}"):
        client.get("w")


def test_a_reader_can_have_sparse_indices_checked(raw, client):
    os.pwrite(fd := raw.begin(), np.int64(2).tobytes(), 0)
    fcntl.fcntl(fd, libc.F_ADD_SEALS, SEALS)
    raw.commit(**composite("sparse_coo", COO, INDEX, ONE))
    with torch.sparse.check_sparse_tensor_invariants(), pytest.raises(InvalidRequestError):
        client.get("w")


def test_arrays_get_no_room_for_items_that_they_only_claim(raw, daemon):
    hollow = b"\x81\xa4tree" + b"\xdd\x00\x04\x00\x00" * 1000 + bytes(1 << 18)  # 2 GiB of pointers
    raw.begin()
    fcntl.fcntl(raw.fds[-1], libc.F_ADD_SEALS, SEALS)
    refused(raw.commit(hollow), "malformed")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())
    assert int(peak[1]) < 1 << 20  # KiB
