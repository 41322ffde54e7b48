"""Conversations that go wrong. The daemon must answer on, log no traceback and keep nothing."""

import contextlib
import fcntl
import os
import socket

import msgpack
import psutil

from shmtensor import errors
from shmtensor._os import libc
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._wire import codec
from shmtensor._wire.replies import Deploy, PackedEntry
from tests.daemon.raw_client import SEALS, RawClient
from tests.fuzz import mutate
from tests.fuzz.runner import CPU_SECONDS, check_message
from tests.fuzz.serving import daemon_in
from tests.harness import PATIENCE, wait_until

GPU = "cuda:GPU-" + "0" * 36
GREETING = {
    "protocol": 2,
    "label": "fuzz",
    "hostname": "here",
}
TERMS = {"name": "w", "strategy": "file_descriptor", "writable": False, "fingerprint": "f"}
TERMS |= {"metadata": msgpack.packb({"k": [1, {2: "x"}]}), "if_version": None, "idle_ttl": 1e6}
TERMS |= {"evictable": True, "device": None, "readers": None, "owner": None}


def _manifest():
    manifest = Manifest.of_views(("dict", ["x"], [0]), [Layout.contiguous("int32", [4])])
    manifest.place(0, manifest.add_storage(0, 0, 16), 0)
    return manifest.encode()


DEPLOY = {"time": 1.0, "life": 1, "fingerprints": ["f"], "is_derived": False, "keep": 1}
DEPLOY |= {key: TERMS[key] for key in Deploy.__struct_fields__ if key in TERMS}
FOLLOW = {"name": "w", "follower": "f1", "serial": 1, "version": 1, "newest": 1, "error": "x"}
WEIGHTS = {"serial": 1, "shared_bytes": 1, "private_bytes": 1, "reasons": {"a": 1}, "fallbacks": 0}
CONTAINER = TERMS | {"id": "v2", "name": "c", "writable": True, "evictable": False}
_NO_TENSORS = Manifest.of_views(("dict", [], []), []).encode()
MEMBERS = [["a", 0, [0], [0, 16]], ["b", 0, [0], None]]


def _container(kind):
    return [
        {"op": "begin", **CONTAINER, "kind": kind},
        {"op": "equip", "version_id": "v2", "max_bytes": 1 << 20, "evicts": True},
        {"op": "commit", "version_id": "v2", "manifest": _NO_TENSORS, "stay_leased": True},
        {"op": "grow", "version_id": "v2", "levels": 2, "log_size": 1 << 16},
        {"op": "fit_cache", "version_id": "v2", "max_bytes": 1 << 17, "idle_ttl": 1e6},
        {"op": "clear_cache", "version_id": "v2"},
        {"op": "info", "name": "c"},
    ]


# Ids are the client's choice, so each step can name the earlier ones.
PUBLISH = [
    {"op": "begin", "id": "v1", **TERMS},
    {"op": "allocate", "version_id": "v1", "sizes": [8], "device": "cpu"},
    {"op": "resize", "version_id": "v1", "size": 16},
    {"op": "commit", "version_id": "v1", "manifest": _manifest(), "stay_leased": True},
]
SEQUELS = [
    [
        {"op": "get", "id": "l1", "name": "w", "version": None, "min_version": 1, "describe": True},
        {"op": "transfer", "id": "t1", "version_id": "v1"},
        {"op": "claim", "version_id": "v1", "transfer": "t1", "segment": None, "describe": True},
        {"op": "export", "lease": "l1", "segment": 0},
        {"op": "release", "release": ["l1", "v1"]},
        {"op": "resume", "leases": [["l1", "v1", False]]},
    ],
    [
        {"op": "revise", "id": "v2", "name": "w", "metadata": b"\x80", "if_version": None},
        {"op": "get_or_begin", "id": "v3", **TERMS, "fingerprint": "g", "wait": None},
        {
            "op": "commit",
            "version_id": "v2",
            "manifest": _manifest(),
            "base": "v1",
            "segments": [0],
        },
        {"op": "get_or_begin", **TERMS, "min_version": 1},
    ],
    [
        {"op": "begin", "id": "v2", **TERMS, "name": None, "writable": True},
        {"op": "adopt", "id": "fds", "version_id": "v2", "count": 1},
        {"op": "commit", "version_id": "v2", "manifest": _manifest(), "stay_leased": True},
        {"op": "claim", "version_id": "v2", "segment": 0},
    ],
    [
        {"op": "begin", "id": "v2", **TERMS, "strategy": "cuda_vmm"},
        {"op": "allocate", "version_id": "v2", "sizes": [16], "device": GPU},
        {"op": "make_room", "version_id": "v2", "where": GPU, "size": 16},
        {"op": "provide", "id": "fds", "draft": "v2", "segment": 0, "nbytes": 1 << 21},
        {"op": "commit", "version_id": "v2", "manifest": _manifest(), "stay_leased": True},
        {"op": "claim", "version_id": "v2", "segment": 0, "describe": True},
    ],
    [
        {"op": "info", "name": "w", "version": None, "after": "v2", "wait": 0, "expires": 1e18},
        {"op": "lock", "id": "k1", "name": "w", "wait": 0},
        {"op": "resume", "leases": [["k2", "lock:x", False]]},
        {"op": "list", "pattern": "[v-x]*", "all": True},
        {"op": "stats", "release": ["v1"]},
        {"op": "delete", "name": "w", "if_idle": 0, "owner": None},
        {"op": "shutdown", "restart": "no"},
    ],
    [
        {"op": "follow", **FOLLOW, "binds_module": True, "needs": b"\x90"},
        {"op": "get", "name": "w", "follows": True, "wants_permit": True, "needs_board": True},
        {"op": "followers", "name": "w", "with_needs": True},
        {"op": "stragglers"},
        {"op": "republish", "name": "lost", "deploy": DEPLOY, "newest": 3},
        {"op": "report_weights", **WEIGHTS},
        {"op": "list_weights"},
        {"op": "count_entries"},
    ],
    [
        {"op": "begin", "id": "v2", **TERMS, "name": None},
        {"op": "allocate", "version_id": "v2", "sizes": [16], "device": "cpu"},
        {"op": "commit_many", "version_id": "v2", "manifests": [_manifest()], "members": MEMBERS},
        {"op": "get_many", "names": ["a", "w"], "leases": ["l2", "l3"], "min_version": 1},
        {"op": "open", "version_ids": ["v1"]},
        {"op": "put", "id": "fds", **TERMS, "manifest": _manifest(), "count": 1, "keep": 1},
    ],
    _container("cache"),
]
WORDS = [step["op"] for steps in [PUBLISH, *SEQUELS] for step in steps] + mutate.TEXTS
WORDS += ["v1", "v2", "l1", "t1", "w", "file_system", "everyone", "root", "[z-a]", "*x" * 2000, GPU]
WORDS += ["cuda_vmm", "cuda_ipc", "cache", "queue", "stream", "built"]


@contextlib.contextmanager
def target(folder):
    with daemon_in(folder) as daemon:
        yield lambda random: attempt(random, daemon)


def attempt(random, daemon):
    process, logged = psutil.Process(daemon.pid), len(daemon.log())
    began = sum(process.cpu_times()[:2])
    try:
        with contextlib.closing(RawClient(daemon.address)) as raw:
            accepted = _greet(random, raw) if random.random() < 0.1 else _converse(random, raw)
    finally:
        _clear(daemon)
    assert "Traceback" not in (news := daemon.log()[logged:]), news
    assert sum(process.cpu_times()[:2]) - began < CPU_SECONDS
    return accepted


def _greet(random, raw):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
        side.settimeout(PATIENCE)
        side.connect(f"/proc/self/fd/{raw.folder}/handles.sock")
        side.send(mutate.packed(random, GREETING)[:60_000])
        answer = side.recv(1 << 16)
        with contextlib.suppress(ConnectionError):
            packet = mutate.packed(random, {"id": "fds"})[:60_000]
            socket.send_fds(side, [packet], [raw.folder])
    return bool(answer) and _check(msgpack.unpackb(answer))


def _converse(random, raw):
    steps = [*PUBLISH, *random.choice(SEQUELS), *random.choice(SEQUELS)]
    if random.random() < 0.03:  # seldom, since the daemon takes a while to drop one
        steps = [*PUBLISH, *_container(random.choice(["queue", "stream"]))]
    wrong, accepted, on_gpu = random.sample(range(len(steps)), 3), True, False
    for index, step in enumerate(steps):
        message = {"id": f"r{index}", **step, "token": raw.welcome["token"]}
        frame = _changed(random, message) if index in wrong else msgpack.packb(message)
        on_gpu |= GPU.encode() in frame
        if _is_off_limits(frame, on_gpu):
            continue
        _prepare(raw, step["op"])
        raw.dealer.send(frame)
        # A request may rightly wait, or have no reply. The one after it shows that it was read.
        raw.dealer.send(msgpack.packb({"op": "stats", "id": "next", "token": message["token"]}))
        while (reply := msgpack.unpackb(raw.dealer.recv())).get("id") != "next":
            accepted &= _check(reply) or index != min(wrong)
            for _ in range(0, reply.get("handles", 0), 253):
                raw.fds += socket.recv_fds(raw.side, 1 << 16, 253)[1]
        assert "stats" in reply
    return accepted


def _changed(random, message):
    if random.random() < 0.2:
        return mutate.packed(random, message, WORDS)
    key = random.choice(list(message))
    if type(message[key]) is bytes:
        return msgpack.packb(message | {key: mutate.packed(random, _unpack(message[key]))})
    return msgpack.packb(message | {key: mutate.value(random, message[key], WORDS)})


def _unpack(packed):
    return msgpack.unpackb(packed, strict_map_key=False)


def _is_off_limits(frame, on_gpu):
    """A sound `shutdown`, or an `export` that could start a keeper on a real GPU."""
    if b"shutdown" in frame:
        return msgpack.packb({"restart": "no"})[1:] not in frame
    return on_gpu and b"export" in frame


def _prepare(raw, op):
    if op in ("adopt", "put"):
        raw.fds.append(fd := libc.memfd_create("shm-fuzz"))
        os.ftruncate(fd, 16)
        if op == "put":
            fcntl.fcntl(fd, libc.F_ADD_SEALS, SEALS)
        socket.send_fds(raw.side, [msgpack.packb({"id": "fds"})], [fd])
    if op == "provide":
        raw.fds.append(os.open(os.devnull, os.O_RDWR))
        socket.send_fds(raw.side, [msgpack.packb({"id": "fds"})], raw.fds[-1:])
    for fd in raw.fds if op.startswith("commit") else ():
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, libc.F_ADD_SEALS, SEALS)


def _check(reply):
    if "error" in reply:
        assert reply["error"] in errors.BY_NAME, reply
        check_message(reply["message"])
    for entry in filter(None, [reply.get("entry"), *reply.get("entries", ())]):
        codec.decode(msgpack.packb(entry), PackedEntry).unpacked()
    return "error" not in reply


def _clear(daemon):
    with contextlib.closing(RawClient(daemon.address)) as raw:
        wait_until(lambda: raw.call("stats")["stats"]["num_connections"] == 1)
        for entry in raw.call("list", pattern="*")["entries"]:
            raw.call("delete", name=entry["name"], owner=entry["owner"])
        # A queue or a stream goes only at the daemon's next sweep.
        wait_until(lambda: raw.call("list", pattern="*", all=True)["entries"] == [])
        stats = raw.call("stats")["stats"]
        assert (stats["used_bytes"], stats["num_leases"]) == (0, 0)
