"""Stored records whose checksums are right and whose contents are not, and the number log."""

import os
import zlib

import msgpack
import numpy as np

from shmtensor._os.handles import Handle
from shmtensord.recovery.numbers import NumberFile
from shmtensord.state.model import Key
from shmtensord.state.numbers import LastNumbers

DAMAGE = {
    "text for a number": lambda record: record.update(number="1"),
    "no next number": lambda record: record.update(number=2**64 - 1),
    "another id": lambda record: record.update(id="other"),
    "bad manifest": lambda record: record.update(manifest=b"\x80"),
    "bad metadata": lambda record: record["terms"].update(metadata=b"\xc1"),
    "text for a time": lambda record: record["terms"].update(idle_ttl="soon"),
    "another strategy": lambda record: record["terms"].update(strategy="file_descriptor"),
    "a path": lambda record: record["segments"][0].update(id="../outside"),
}


def test_a_record_that_makes_no_sense_costs_only_its_entry(start_daemon):
    daemon = start_daemon("--strategy", "file_system")
    with daemon.connect() as client:
        for name in ("fine", *DAMAGE):
            client.put(name, np.arange(4))
    daemon.stop()
    for path in daemon.shm_dir.rglob("*.record"):
        record = msgpack.unpackb(msgpack.unpackb(path.read_bytes())["body"])
        DAMAGE.get(record["terms"]["name"], dict)(record)
        body = msgpack.packb(record)
        path.write_bytes(msgpack.packb({"format": 1, "crc32": zlib.crc32(body), "body": body}))
    (outside := daemon.shm_dir / "outside.segment").write_bytes(bytes(32))
    daemon.start()
    with daemon.connect() as client:
        assert [entry.name for entry in client.list(all=True)] == ["fine"]
        assert client.get("fine").tolist() == [0, 1, 2, 3]
    assert daemon.log().count("is damaged, and its entry is lost") == len(DAMAGE)
    assert len(daemon.files()) == 3
    assert outside.stat().st_mode & 0o200


def test_a_damaged_line_of_the_number_log_costs_no_other(tmp_path):
    lines = [1, [0, "a", 5], [0, "b", float("inf")], [0, "c"], [0, "d", 2**64 - 1], [0, "a", 1]]
    data = b"".join(map(msgpack.packb, lines)) + b"\xc1" + msgpack.packb([0, "é" * 255, 7])
    (tmp_path / "numbers").write_bytes(data)
    NumberFile(Handle(os.open(tmp_path, os.O_RDONLY)), numbers := LastNumbers()).load()
    assert [numbers.last(Key(0, name)) for name in (*"abcd", "é" * 255)] == [5, 0, 0, 0, 7]
