"""Damage one of the files of format 3. Recovery may lose what that file holds, and nothing else.

That covers the data folder's records, batches, numbers and list of losses, and the runtime folder's
numbers, fingerprints and slots.
"""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import msgpack

from shmtensor import ShmTensorError
from shmtensor._os.handles import Handle
from shmtensor._wire import codec
from shmtensor._wire.replies import PackedEntry
from shmtensord.backends.registry import Backends
from shmtensord.recovery.fd_store import FdStore
from shmtensord.recovery.fingerprints import FingerprintFile
from shmtensord.recovery.journal import Journal
from shmtensord.service.manager import Manager
from shmtensord.state import reports
from shmtensord.state.limits import Limits
from shmtensord.state.origins import Lineage
from shmtensord.state.store import Store
from tests.fuzz import mutate, records
from tests.harness import ROOT

STORED = ROOT / "tests/released/format-3"
WORDS = [*records.WORDS, "disk", "built", "deployed", "cache", "queue", "stream", "kept", "retired"]
LOSSES = {"gone": "'gone' version 1 is lost", "also gone": "'also gone' version 2 is lost"}
SHARED = ["data/numbers", "data/lost.json", "state/numbers", "state/fingerprints", "state/slots"]


@contextlib.contextmanager
def target(folder):
    records.watch_log()
    with tempfile.TemporaryDirectory(prefix="fuzz-", dir="/dev/shm") as shm:
        run = Path(shm) / "run"
        _lay_out(run)
        whole = _recover(run)
        yield lambda random: attempt(random, run, whole)


def attempt(random, folder, whole):
    _lay_out(folder)
    suffixes = (".record", ".kept", ".batch")
    own = sorted(path for path in (folder / "data").iterdir() if path.suffix in suffixes)
    victim = random.choice(own) if random.random() < 0.5 else folder / random.choice(SHARED)
    before = victim.read_bytes()
    victim.write_bytes(_damaged(random, victim, before))
    try:
        names = _recover(folder)
    except ShmTensorError as error:
        refusal = str(error)
    else:
        lost = whole - names
        assert all(victim in own and name.encode() in before for name in lost), lost
        return not lost
    assert victim.name == "numbers"
    assert "cannot read the version numbers: it has format" in refusal
    return False


def _lay_out(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    for name in ("data", "state"):
        shutil.copytree(STORED / name, folder / name).chmod(0o700)
    shutil.copy(STORED / "numbers", folder / "state")
    (folder / "data/lost.json").write_text(json.dumps(LOSSES))


def _damaged(random, path, data):
    if path.name == "lost.json":
        return mutate.json_text(random, LOSSES)
    if path.name == "fingerprints":
        return mutate.json_text(random, [0, "name", "v1"]) + data
    if not path.suffix or random.random() < 0.2:
        return mutate.data(random, data)
    start = data.index(b"\n") + 1 if path.suffix == ".batch" else 0
    outer = msgpack.unpackb(data[start:])
    body = mutate.packed(random, msgpack.unpackb(outer["body"]), WORDS)
    return data[:start] + msgpack.packb(outer | {"body": body, "crc32": zlib.crc32(body)})


def _recover(folder):
    """Start as the daemon does, report on everything, and return the names."""
    store = Store(Limits(1 << 20))
    runtime = Handle(os.open(folder, os.O_RDONLY))
    with contextlib.ExitStack() as stack:
        backends = Backends(folder / "shm", folder / "data", runtime, None, None)
        stack.callback(backends.close)
        fd_store = FdStore(Manager(is_systemd=False), [("epoch", records.memfd(b"now"))])
        journal = Journal(runtime, store, backends, fd_store)
        stack.callback(journal.shelf.close)
        journal.recover(10.0)
        lineage = Lineage()
        FingerprintFile(journal.state_folder, lineage)
        assert any(key.name == "disk/built" for key, _ in lineage)
        codec.decode(codec.encode(list(journal.shelf.faults.values())), list[str])
        for version in store.versions.values():
            codec.decode(codec.encode(reports.entry(store, version)), PackedEntry).unpacked()
        for key, version in store.current.items():
            assert version.record.number < store.next_number(key) < 1 << 64
        journal.shelf.flush(store.versions)
        journal.shelf.last_job.result()
    return {key.name for key in store.current}
