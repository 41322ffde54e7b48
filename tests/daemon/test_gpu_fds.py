"""What the daemon does with `cuda_vmm` segments. It never looks into one, so no GPU is needed."""

import contextlib
import fcntl
import os
import signal
import socket

import pytest

from shmtensor import OutOfSpaceError
from shmtensor._os import locks
from shmtensor._os.handles import Handle
from shmtensor._tree.manifest import Layout, Manifest, Summary
from shmtensord.state.limits import Limits
from shmtensord.state.model import Peer, Segment, Terms
from shmtensord.state.store import Store
from tests.daemon.gpu_stand_in import GPU, ROUNDED, GpuClient, Memory
from tests.harness import is_gone, wait_until


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda daemon: stack.enter_context(contextlib.closing(GpuClient(daemon.address)))


@pytest.fixture
def raw(daemon, connect):
    return connect(daemon)


def refusal(reply):
    return f"{reply['error']}: {reply['message']}"


def test_a_reader_gets_the_publishers_own_opening(daemon, client, raw):
    memory = raw.put_on_gpu(with_host=True)
    reply = raw.ok("get", name="w", wants_permit=True, needs_board=True)
    assert reply["kinds"] == ["cuda_vmm", "file_descriptor"]
    assert (reply["sizes"], reply["handles"], reply.get("permit")) == ([ROUNDED, 16], 2, None)
    on_gpu, on_host = raw.fds[-2:]
    assert memory.is_behind(on_gpu)
    assert os.pread(on_host, 11, 0) == b"on the host"
    assert locks.is_locked(raw.fds[0], 0, 0), "the host's segment has its mark as ever"
    entry = client.info("w")
    assert (entry.strategy, entry.device, entry.writable) == ("cuda_vmm", GPU, False)
    assert client.stats().bytes_by_device == {GPU: ROUNDED, "cpu": 16}
    assert "came as an fd" in refusal(raw.call("export", lease=reply["id"], segment=0))


@pytest.mark.slow
@pytest.mark.both_strategies
def test_versions_and_leases_outlive_crashes_and_restarts(start_daemon, strategy, connect):
    daemon = start_daemon("--strategy", strategy, "--grace", "2")
    raw = connect(daemon)
    retired = raw.put_on_gpu("deleted")
    lease = raw.ok("get", name="deleted")
    os.close(raw.fds.pop())
    raw.ok("delete", name="deleted")
    versions = [raw.put_on_gpu(keep=2, with_host=True) for _ in range(3)]
    raw.begin_on_gpu("unfinished")
    unfinished = raw.provide_new()
    for end_it in (daemon.crash, lambda: daemon.ctl("restart")):
        end_it()
        raw = connect(daemon)
        raw.ok("resume", leases=[[lease["id"], lease["version_id"], False]])
        for number, memory in enumerate(versions, 1):
            assert raw.reads(memory, version=number)
        assert raw.reads(retired, "deleted", version=1)
    wait_until(unfinished.is_freed)
    raw.ok("delete", name="w")
    wait_until(lambda: all(memory.is_freed() for memory in versions))  # so the grace is over
    assert not retired.is_freed()
    raw.ok("stats", release=[lease["id"]])
    wait_until(retired.is_freed)
    daemon.pid = raw.ok("stats")["stats"]["pid"]
    daemon.wait_until_empty()


def begin_mixed_batch(raw):
    """Gives the GPU memory of its members, and the fields of its `commit_many`."""
    raw.begin_on_gpu(None, count=2)
    memories = {"alone": raw.provide_new(0), "mixed": raw.provide_new(1)}
    raw.add_host_segment()
    raw.add_host_segment()
    manifest = Manifest.of_views(0, [Layout.contiguous("int32", [4])])
    manifest.place(0, manifest.add_storage(0, 0, 16), 0)
    members = [["alone", 0, [0]], ["mixed", 0, [1, 2]], ["host", 0, [3]]]
    return memories, {"version_id": raw.draft, "manifests": [manifest.encode()], "members": members}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["runtime", "shm"])
@pytest.mark.parametrize("change", ["DN_CREATE", "DN_RENAME"])
def test_a_crash_leaves_all_or_none_of_a_mixed_batch(start_daemon, connect, where, change):
    daemon = start_daemon("--strategy", "file_system")
    raw = connect(daemon)
    memories, batch = begin_mixed_batch(raw)
    path = daemon.address / "state" if where == "runtime" else next(daemon.shm_dir.iterdir())
    with Handle(os.open(path, os.O_RDONLY)) as folder:  # the kernel kills it at that change
        fcntl.fcntl(folder.fd, fcntl.F_SETOWN, daemon.pid)
        fcntl.fcntl(folder.fd, fcntl.F_SETSIG, signal.SIGKILL)
        try:
            fcntl.fcntl(folder.fd, fcntl.F_NOTIFY, getattr(fcntl, change))
        except OSError:
            pytest.skip("this kernel has no dnotify")
        raw.send("commit_many", **batch)
        wait_until(lambda: is_gone(daemon.pid))
    raw = connect(daemon)
    if change == "DN_RENAME":
        assert raw.names() == ["alone", "host", "mixed"]
        assert all(raw.reads(memory, name) for name, memory in memories.items())
    else:
        assert raw.names() == []
        wait_until(lambda: all(memory.is_freed() for memory in memories.values()))
        assert daemon.files() == []


def test_where_disk_is_the_default_a_publisher_must_ask_for_a_gpu(start_daemon, connect):
    raw = connect(start_daemon("--strategy", "disk"))
    assert "or strategy='cuda_vmm'" in refusal(raw.begin_on_gpu())
    for terms in ({"strategy": "cuda_vmm"}, {"device": GPU}):
        assert raw.reads(raw.put_on_gpu(**terms))


@pytest.mark.slow
def test_a_full_stop_ends_only_what_has_a_part_on_a_gpu(start_daemon, connect):
    daemon = start_daemon("--strategy", "file_system")
    raw = connect(daemon)
    memories, batch = begin_mixed_batch(raw)
    raw.ok("commit_many", **batch)
    daemon.crash()
    raw = connect(daemon)
    assert raw.names() == ["alone", "host", "mixed"]
    assert all(raw.reads(memory, name) for name, memory in memories.items())

    assert "It ended 2 entries, and left 1" in daemon.ctl("shutdown").stdout
    daemon.process.wait()
    assert all(memory.is_freed() for memory in memories.values())
    assert sorted(file.suffix for file in daemon.files()) == [".batch", ".segment"]
    daemon.start()
    assert connect(daemon).names() == ["host"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_a_socket_as_a_segment_is_not_taken_for_the_daemons_own(daemon, raw, connect, kind):
    raw.begin_on_gpu()
    with socket.socket(socket.AF_UNIX, kind) as sent:
        raw.provide([sent.fileno()])
    assert raw.commit().get("entry")
    daemon.crash()
    assert connect(daemon).names() == ["w"]


def test_a_keepers_death_spares_the_other_kind_on_its_gpu():
    store = Store(Limits(1 << 20))
    peer = Peer("p", 0, 1, "", None, "")
    for kind in ("cuda_vmm", "cuda_ipc"):
        draft = store.begin(peer, kind, Terms(kind), 0, segments=(Segment(kind, 8, kind, GPU),))
        store.finish(draft, b"", Summary(8, 1), 0)
        store.commit(draft)
    assert [lease.id for lease in store.lose(GPU, 0)] == ["cuda_ipc"]
    assert list(store.versions) == list(store.leases) == ["cuda_vmm"]


def test_a_full_gpu_gives_up_idle_evictable_entries_if_that_is_enough(raw):
    memories = {name: raw.put_on_gpu(name, evictable=name != "firm") for name in ("held", "firm")}
    memories |= {name: raw.put_on_gpu(name, evictable=True) for name in ("old", "new")}
    raw.ok("get", name="held")
    raw.begin_on_gpu()

    def make_room(size, where=GPU):
        return raw.call("make_room", version_id=raw.draft, where=where, size=size)

    assert not make_room(2 * ROUNDED + 1)["made"]
    assert not make_room(1, GPU[:-1] + "1")["made"]
    assert "room is made on a GPU or in" in refusal(make_room(1, "versions"))
    assert make_room(1)["made"]
    assert raw.names() == ["firm", "held", "new"]
    wait_until(memories["old"].is_freed)


@pytest.mark.slow
def test_a_daemon_that_is_short_of_fds_refuses_or_evicts(start_daemon, connect):
    daemon = start_daemon(prefix=["prlimit", "--nofile=160"])
    raw = connect(daemon)
    spare = raw.put_on_gpu("spare", evictable=True)
    memories = {}
    for name in map(str, range(160)):
        reply = raw.begin_on_gpu(name)
        if reply.get("error"):
            break
        memories[name] = raw.provide_new()
        assert raw.commit().get("entry")
    assert reply["error"] == "OutOfSpaceError"
    wait_until(spare.is_freed)
    daemon.crash()
    raw = connect(daemon)
    assert len(memories) > 20
    assert all(raw.reads(memory, name) for name, memory in memories.items())


def test_a_segment_takes_its_place_in_the_fd_store_before_it_is_filled():
    store = Store(Limits(1 << 20, fd_store_capacity=3))
    draft = store.begin(Peer("p", 0, 1, "", None, ""), "id", Terms("w"), 0)
    store.add_segments(draft, [Segment(name, 8, "cuda_vmm", GPU) for name in "ab"])
    with pytest.raises(OutOfSpaceError, match="fd store is full"):
        store.add_segments(draft, [Segment("c", 8, "cuda_vmm", GPU)])


def test_a_wrong_provide_is_refused_and_loses_nothing(daemon, connect, raw):
    raw.begin_on_gpu()
    raw.add_host_segment()
    stray = Memory()
    assert "provide its fd first" in refusal(raw.commit())
    assert "takes one fd, and 2 were sent" in refusal(raw.provide([stray.fd] * 2))
    assert "no fd came" in refusal(raw.provide([]))
    assert "does not fit in 15" in refusal(raw.provide([stray.fd], nbytes=15))
    assert "nbytes" in refusal(raw.provide([stray.fd], nbytes=1 << 59))
    for segment in (1, 2):
        assert "awaits no memory" in refusal(raw.provide([stray.fd], segment=segment))
    other = connect(daemon)
    other.draft = raw.draft
    assert "unfinished version" in refusal(other.provide([stray.fd]))
    memory = raw.provide_new()
    assert "awaits no memory" in refusal(raw.provide([stray.fd]))
    assert raw.commit().get("entry")
    lease = raw.ok("get", name="w")["id"]
    for draft in (raw.draft, lease):
        assert "unfinished version" in refusal(raw.provide([stray.fd], draft=draft))
    assert raw.reads(memory)
    os.close(stray.fd)
    wait_until(stray.is_freed)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"readers": "everyone"}, "readers= is for put() in host memory"),
        ({"strategy": "disk"}, "cannot be on disk too"),
        ({"writable": True}, "only a snapshot can be on a GPU"),
    ],
)
def test_terms_that_a_gpu_cannot_keep_are_refused(raw, terms, message):
    assert message in refusal(raw.begin_on_gpu(**terms))


def test_a_version_that_reuses_a_segment_has_its_kind(raw):
    memory = raw.put_on_gpu()
    reuse = {"base": raw.draft, "segments": [0]}
    for terms, message in [
        ({"strategy": "cuda_ipc"}, "cannot become cuda_ipc"),
        ({"strategy": "disk"}, "cannot become disk"),
        ({"readers": "everyone"}, "readers="),
    ]:
        raw.draft = raw.ok("begin", name="copy", **terms)["id"]
        assert message in refusal(raw.commit(reuse=reuse))
    raw.draft = raw.ok("begin", name="copy")["id"]
    assert raw.commit(reuse=reuse)["entry"]["strategy"] == "cuda_vmm"
    raw.ok("delete", name="w")
    assert raw.reads(memory, "copy")


def test_a_build_of_the_other_kind_does_not_serve(raw):
    raw.put_on_gpu(origin="built")
    for strategy in (None, "cuda_vmm"):
        assert raw.ok("get_or_begin", name="w", strategy=strategy)["manifest"]
    draft = raw.ok("get_or_begin", name="w", strategy="cuda_ipc")
    assert not draft.get("manifest")
    reply = raw.ok("allocate", version_id=draft["id"], sizes=[1], device=GPU)
    assert reply["kinds"] == ["cuda_ipc"]
    assert raw.ok("allocate", version_id=draft["id"], sizes=[1])["kinds"] == ["file_descriptor"]
