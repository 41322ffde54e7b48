"""What came with format 3 keeps opening. `test_stored_data.py` opens the rest of that folder.

    shm/, numbers     named files, and the version numbers
    data/             the data folder
    state/, parked/   those of the runtime folder

No file can hold an fd, so the records of a stream, a cache and a GPU are here without their memory.
"""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import shmtensor
from shmtensor._identity import are_unchanged, builders, seeds
from shmtensor._models.torch.adapters import Merged
from shmtensor._models.torch.drift_record import DriftRecord
from shmtensor._models.torch.merge_record import MergeRecord
from shmtensor._os.handles import Handle
from shmtensor._tree.manifest import Manifest
from shmtensord.recovery import records
from shmtensord.recovery.fingerprints import FingerprintFile
from shmtensord.recovery.slots import Slots
from shmtensord.state.model import Key
from shmtensord.state.origins import Lineage
from tests.daemon.gpu_stand_in import GPU
from tests.released.test_stored_data import OWNER, TENSORS, TYPED

STORED = Path(__file__).with_name("format-3")
ON_DISK = {"strategy": "disk", "readers": "everyone", "owner": OWNER}
BASE = torch.arange(16.0).reshape(4, 4)
ADDED = torch.ones(4, 4)  # by the adapter


def build():
    return [os.environ.get("STORED_SETTING"), os.path.exists("absent.txt"), random.random()]


def store_on_disk(client):
    """What made the files of data/."""
    from peft import LoraConfig, get_peft_model

    client.put("disk/tensors", TENSORS, metadata={"k": [1]}, **ON_DISK)
    for number in range(3):
        client.put("disk/kept", np.full(2, number), keep=1, **ON_DISK)
    client.put_many({f"disk/many/{n}": np.full(3, n) for n in range(3)}, **ON_DISK)
    client.delete("disk/many/1", owner=OWNER)
    client.get_or_create("disk/deployed", lambda: 1, fingerprint="v1", **ON_DISK)
    client.put("disk/deployed", TYPED, **ON_DISK)
    client.get_or_create("disk/built", lambda: 1, fingerprint="v1", **ON_DISK)
    random.seed(1)
    client.get_or_create("disk/derived", build, **ON_DISK)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    model[0].weight.data = BASE.clone()
    client.put_module("disk/merged", model, **ON_DISK)
    trainer = get_peft_model(model, LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    for parameter in trainer.parameters():
        if parameter.requires_grad:
            torch.nn.init.ones_(parameter)
    client.update("disk/merged", trainer, owner=OWNER)


def opened(folder):
    return Handle(os.open(STORED / folder, os.O_RDONLY))


def records_in(folder):
    """By name."""
    with opened(folder) as handle:
        files = [records.read(handle, path.name) for path in (STORED / folder).glob("*.record")]
    return {saved.record.terms.name: saved.record for saved in files}


@pytest.fixture
def in_slots(tmp_path):
    """By name. They are read from a copy, since the file is opened for writing."""
    shutil.copy(STORED / "state/slots", tmp_path)
    slots = Slots(Handle(os.open(tmp_path, os.O_RDONLY)))
    return {saved.record.terms.name: saved for saved in map(slots.read, slots.find_filled())}


def test_the_data_folder_opens_whole_after_a_reboot(start_daemon, tmp_path):
    shutil.copytree(STORED / "data", tmp_path / "data").chmod(0o700)
    daemon = start_daemon("--data-dir", str(tmp_path / "data"))
    with daemon.connect() as client:

        def get(name):
            return client.get(f"disk/{name}", owner=OWNER)

        def get_or_create(name, fingerprint):
            return client.get_or_create(
                f"disk/{name}", lambda: 2, fingerprint=fingerprint, **ON_DISK
            )

        assert client.stats().disk_faults == []
        assert {entry.name.removeprefix("disk/"): entry.origin for entry in client.list()} == {
            **dict.fromkeys(["tensors", "kept", "many/0", "many/2"], "deployed"),
            **dict.fromkeys(["deployed", "merged"], "deployed"),
            **dict.fromkeys(["built", "derived"], "built"),
        }
        assert repr(get("tensors")) == repr(TENSORS)
        assert client.info("disk/tensors", owner=OWNER).metadata == {"k": [1]}
        assert get("kept").tolist() == [2, 2]
        assert client.rollback("disk/kept", owner=OWNER).version == 4
        assert get("kept").tolist() == [1, 1]
        assert [get(f"many/{n}").tolist() for n in (0, 2)] == [[0] * 3, [2] * 3]
        assert client.put("disk/many/1", None, **ON_DISK).version == 2
        assert get("derived") == [None, False, random.Random(1).random()]
        assert torch.equal(get("merged")["0.weight"], BASE + ADDED)
        assert [get_or_create("built", "v1"), get_or_create("built", "v2")] == [1, 2]
        # Only a row in the numbers tells that this name has had the first fingerprint.
        assert repr(get_or_create("deployed", "v1")) == repr(TYPED)
        assert get_or_create("deployed", "v2") == 2


@pytest.mark.slow
def test_a_record_in_a_slot_is_served(daemon, client, in_slots):
    shutil.copytree(STORED / "state", daemon.address / "state", dirs_exist_ok=True)
    shutil.copytree(STORED / "parked", daemon.address / "parked", dirs_exist_ok=True).chmod(0o700)
    fds = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    (epoch,) = [fd for fd in fds if os.readlink(fd).startswith("/memfd:epoch")]
    epoch.write_text(in_slots["parked"].epoch)  # as if the fd store had lasted since then
    daemon.crash()
    assert client.get("parked", owner=OWNER).tolist() == [0, 1, 2]


def test_the_records_of_memory_in_the_fd_store_are_understood(in_slots):
    found = {
        name: (saved.state, saved.record.terms.kind, len(saved.inodes))
        for name, saved in in_slots.items()
    }
    assert found == {
        "parked": ("current", "tree", 0),
        "gpu": ("current", "tree", 2),
        "queue": ("current", "queue", 3),
        "stream": ("current", "stream", 4),
    }
    gpu = in_slots["gpu"].record
    kinds = [(segment.strategy, segment.device) for segment in gpu.segments]
    assert kinds == [("cuda_vmm", GPU), ("file_descriptor", "cpu")]
    cache = records_in("state")["cache"].terms
    assert (cache.kind, cache.idle_ttl, cache.evictable) == ("cache", 1e9, False)


def test_the_fingerprints_are_listed():
    lineage = Lineage()
    with opened("state") as folder:
        FingerprintFile(folder, lineage)
    assert lineage.of(Key(OWNER, "disk/deployed")) == ["v1"]


def test_a_builds_stamps_still_tell_what_it_read_and_drew(tmp_path, monkeypatch):
    files, draws = builders._unpack(records_in("data")["disk/derived"].terms.stamps)
    monkeypatch.chdir(tmp_path)
    assert are_unchanged(files)
    with monkeypatch.context() as patch:
        patch.setenv("STORED_SETTING", "1")
        assert not are_unchanged(files)
    Path("absent.txt").touch()
    assert not are_unchanged(files)

    twin = random.Random(1)
    assert seeds.would_repeat(draws, {"random": seeds.State(json.dumps(twin.getstate()), True)})
    twin.random()
    assert draws["random"][1] == json.dumps(twin.getstate())


def test_the_notes_of_a_merge_still_stop_a_second_one():
    notes = Manifest.decode(records_in("data")["disk/merged"].manifest).notes
    again = Merged(BASE + ADDED, BASE + 2 * ADDED)
    assert DriftRecord(notes).shows_in_base("0.weight", again)
    record = MergeRecord({"merges": notes["merges"]}, [])
    with pytest.raises(shmtensor.InvalidRequestError, match="merged twice"):
        record.add("0.weight", again, again.base, False)
    record.add("0.weight", Merged(BASE, again.result), again.base, False)
