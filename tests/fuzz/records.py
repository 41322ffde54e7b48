"""Damage one stored record, or the number log. Recovery must lose that entry and no other."""

import contextlib
import logging
import math
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import msgpack

from shmtensor import ShmTensorError
from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._tree import manifest
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._wire import codec
from shmtensor._wire.replies import PackedEntry
from shmtensord.backends.open_files import inode
from shmtensord.backends.registry import Backends
from shmtensord.recovery import records
from shmtensord.recovery.fd_store import FdStore
from shmtensord.recovery.journal import Journal
from shmtensord.recovery.slots import Slots
from shmtensord.service.manager import Manager
from shmtensord.state import reports
from shmtensord.state.limits import Limits
from shmtensord.state.model import Key, Peer, Record, Segment, Terms
from shmtensord.state.store import Store
from tests.daemon.gpu_stand_in import GPU
from tests.fuzz import mutate
from tests.fuzz.runner import check_message

WORDS = [*mutate.TEXTS, "file_system", "file_descriptor", "cuda_ipc", "cpu", "cuda:0", "a" * 24]
WORDS += ["id of sound", "cuda_vmm", GPU]
NUMBERS = [[7, "gone", 3], [7, "victim", 5], [7, "sound", 5], [7, "also gone", 9]]


class _Log(logging.Handler):
    def emit(self, record):
        check_message(record.getMessage())


def watch_log():
    logging.getLogger("shmtensord").addHandler(_Log())


@contextlib.contextmanager
def target(folder):
    watch_log()
    with tempfile.TemporaryDirectory(prefix="fuzz-", dir="/dev/shm") as shm:
        yield lambda random: attempt(random, Path(shm) / "run")


def attempt(random, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for path in (folder, folder / "state", folder / "shm"):
        path.mkdir(0o700)
    (folder / "x.segment").write_bytes(bytes(8))  # which "../x" would reach
    passed = [("epoch", memfd(b"now"))]
    in_fd_store = random.random() < 0.6
    in_slot = in_fd_store and random.random() < 0.6
    on_gpu = in_fd_store and random.random() < 0.3
    fd_store = passed if in_fd_store else None
    victim = _save(folder, "victim", "1" * 24, fd_store, in_slot=in_slot, on_gpu=on_gpu)
    _save(folder, "sound", "0" * 24, None)
    if random.random() < 0.8:
        damage = _damaged_slot if in_slot else _damaged
        victim.write_bytes(damage(random, victim.read_bytes()))
        log, kept = b"".join(map(msgpack.packb, [1, *NUMBERS])), NUMBERS
    else:
        log, kept = _damaged_log(random)
    (folder / "state/numbers").write_bytes(log)

    store = Store(Limits(1 << 20))
    runtime = _open(folder)
    with contextlib.closing(
        Backends(folder / "shm", folder / "data", runtime, None, None)
    ) as backends:
        journal, refusal = (
            Journal(runtime, store, backends, FdStore(Manager(is_systemd=False), passed)),
            None,
        )
        try:
            journal.recover(10.0)
        except ShmTensorError as error:
            refusal = str(error)
        if refusal:
            assert "cannot read the version numbers: it has format" in refusal
            assert log[0] != 1
            return False
        assert all(store.next_number(Key(uid, name)) > number for uid, name, number in kept), log
        recovered = len(store.versions) == 2
        _serve(store, backends, journal)
    assert (folder / "x.segment").stat().st_mode & 0o200, "a file outside the folder was touched"
    left = victim.read_bytes() if victim.exists() else b""
    if in_slot:
        left = left[3:][: int.from_bytes(left[1:3], "little")] if left[:1] not in b"-\0" else b""
    assert not left or msgpack.unpackb(left)["format"] not in (1, records.FORMAT)
    return recovered


def _open(folder):
    return Handle(os.open(folder, os.O_RDONLY))


def memfd(data):
    handle = Handle(libc.memfd_create("fuzz"))
    os.write(handle.fd, data)
    return handle


def _save(folder, name, segment_id, fd_store, *, in_slot=False, on_gpu=False):
    """A version as the daemon keeps it. Returns its record's path."""
    strategy = "file_descriptor" if fd_store else "file_system"
    contents = Manifest.of_views(0, [Layout.contiguous("int32", [2])])
    contents.place(0, contents.add_storage(0, 0, 8), 0)
    terms = Terms(name, strategy, metadata=b"\x81\xa1k\x01", idle_ttl=60.0, owner=7, readers=7)
    creator, segments = Peer("p", 7, 1, "c", None, "h", (7,)), (Segment(segment_id, 8, strategy),)
    if on_gpu:
        segments = (Segment(segment_id, 8, "cuda_vmm", GPU),)
    record = Record(f"id of {name}", terms, creator, 1.0, 5, segments, contents.encode(), 8, 1)
    if on_gpu:
        fd_store.append(("gAAAA", Handle(os.open(os.devnull, os.O_RDWR))))
        home = folder / "state"
        saved = records.Saved(record, "current", "now", ((0, int.from_bytes(b"gAAAA")),))
    elif fd_store:
        fd_store.append(("s0", handle := memfd(bytes(8))))
        home, saved = folder / "state", records.Saved(record, "current", "now", (inode(handle.fd),))
    else:
        home, saved = folder / "shm", records.Saved(record, "current")
        (home / f"{segment_id}.segment").write_bytes(bytes(8))
    before = set(home.iterdir())
    if in_slot:
        assert Slots(_open(home)).write(saved)
    else:
        records.write(_open(home), saved)
    return (set(home.iterdir()) - before).pop()


def _damaged_slot(random, slot):
    if random.random() < 0.2:  # its state, its length, or the end of the file
        head = random.choice([slot[:1], b"k", b"?"]) + mutate.data(random, slot[1:3])
        return (head + slot[3:])[: random.choice([1, 2, 40, 4096])]
    record = _damaged(random, slot[3:])[:4093]
    return slot[:1] + len(record).to_bytes(2, "little") + record


def _damaged(random, stored):
    outer = msgpack.unpackb(stored)
    # Only the structure, as the numbers of an inode would shift a change of bytes from run to run.
    fields = msgpack.unpackb(outer["body"])
    if fields["inodes"]:
        body = msgpack.packb(mutate.value(random, fields, WORDS))
    elif random.random() < 0.2:
        return mutate.packed(random, outer)
    else:
        body = mutate.packed(random, fields, WORDS)
    return msgpack.packb(outer | {"body": body, "crc32": zlib.crc32(body)})


def _damaged_log(random):
    """With the lines that must survive."""
    lines, at = list(map(msgpack.packb, NUMBERS)), random.randrange(len(NUMBERS))
    if random.random() < 0.2:
        return mutate.data(random, b"".join([b"\x01", *lines])), []
    lines[at] = mutate.packed(random, NUMBERS[at])
    # Lines have no checksum, so one that is cut inside a value can pass, with the next as its end.
    return b"".join([b"\x01", *lines]), NUMBERS[:at] + NUMBERS[at + 2 :]


def _serve(store, backends, journal):
    """What the daemon goes on to do with each version, to its end."""

    opened = []

    def fd(segment):
        opened.append(backends.of(segment).handle(segment))
        return opened[-1].fd

    sound = store.find(Key(7, "sound")).record
    assert (sound.id, os.pread(fd(sound.segments[0]), 9, 0)) == ("id of sound", bytes(8))
    codec.encode(reports.stats(store, 1, 0, True))
    for version in store.versions.values():
        record = version.record
        codec.decode(codec.encode(reports.entry(store, version)), PackedEntry).unpacked()
        for each in record.segments:
            if each.device == "cpu":
                assert os.fstat(fd(each)).st_size >= each.size
            else:
                assert each.strategy == "cuda_vmm"
                assert os.path.samestat(os.fstat(fd(each)), os.stat(os.devnull))
        manifest.validate(record.manifest, [segment.size for segment in record.segments])
    for key in store.current:
        msgpack.packb((*key, store.next_number(key)))
    store.grace.end_if_due(math.inf, 10.0)
    store.expire(20.0)
    for key in list(store.current):
        store.delete(key)
    journal.remove(store.changes.dropped)
    for version in store.changes.demoted:
        journal.demote(version)
    for segment in store.changes.freed:
        journal.fd_store.discard(segment)
        backends.of(segment).free(segment)
    assert (store.versions, store.accounts.total.amounts, backends.num_fds) == ({}, {}, 0)
