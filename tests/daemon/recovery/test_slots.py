"""The small records of the runtime folder, which share one file."""

import os
import signal

import numpy as np

from tests.harness import stop


def letters(daemon):
    return sorted(slot[:1] for slot in daemon.slots() if slot[:1].isalpha())


def test_records_of_every_size_and_state_outlive_a_crash(daemon, client):
    sizes = range(0, 4400, 200)
    for size in sizes:
        client.put(str(size), np.full(2, size), metadata={"text": "x" * size})
    assert 0 < len(letters(daemon)) < len(sizes)
    for number in range(3):
        client.put("w", np.full(2, number), keep=1)
    client.put("deleted", np.ones(2))
    held = client.get("deleted")
    client.delete("deleted")
    assert letters(daemon)[-2:] == [b"k", b"r"]
    before = [(entry.name, entry.version, entry.state) for entry in client.list(all=True)]
    daemon.crash()
    assert [(entry.name, entry.version, entry.state) for entry in client.list(all=True)] == before
    assert [int(client.get(str(size))[0]) for size in sizes] == list(sizes)
    assert held.tolist() == [1, 1]


def test_the_file_takes_no_more_room_than_the_records_in_it(daemon, client):
    for number in range(50):
        client.put("w", np.full(2, number))
    assert len(daemon.slots()) == 2
    for number in range(20):
        client.put(str(number), np.ones(2))
    for number in range(20):
        client.delete(str(number))
    assert (daemon.address / "state/slots").stat().st_blocks * 512 <= 4 * os.sysconf("SC_PAGESIZE")
    daemon.crash()
    for number in range(20):
        client.put(str(number), np.ones(2))
    assert len(daemon.slots()) == 21
    assert client.get("w").tolist() == [49, 49]


def test_a_damaged_slot_costs_only_its_entry_and_a_newer_one_is_left_alone(daemon, client):
    for name in ("garbled", "fine", "newer", "cut"):
        client.put(name, np.arange(3))
    garbled, fine, newer, cut = daemon.slots()
    assert b"\xa6format\x03" in newer
    newer = newer.replace(b"\xa6format\x03", b"\xa6format\x04", 1)
    damaged = garbled.replace(b"garbled", b"gArbled") + fine + newer + cut[:30]
    (daemon.address / "state/slots").write_bytes(damaged)
    daemon.crash()
    assert [entry.name for entry in client.list(all=True)] == ["fine"]
    assert daemon.log().count("is damaged, and its entry is lost") == 2
    for name in ("garbled", "cut", "another"):
        client.put(name, np.arange(3))
    assert daemon.slots()[2] == newer
    daemon.crash()
    assert len(client.list()) == 4


def test_an_fd_that_the_supervisor_has_yet_to_read_outlives_a_crash(daemon, client):
    stop(daemon.process.pid)
    try:
        client.put("w", np.zeros(2))
        client.put("w", np.ones(2))
        os.kill(daemon.pid, signal.SIGKILL)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert client.get("w").tolist() == [1, 1]
