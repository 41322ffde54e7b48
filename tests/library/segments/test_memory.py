"""How much memory and how many fds things take, and what happens when they run out."""

import contextlib
import os
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from shmtensor import OutOfSpaceError
from shmtensor._os import headroom
from shmtensor._units import format_size, parse_size
from tests.harness import MIB, wait_until, with_small_tmpfs

TRY_TO_FILL = """
    client.put("kept", np.arange(3))
    def create():
        with client.create("big", {size}, np.uint8) as big:
            big[:] = 1
    for publish in (lambda: client.put("big", np.zeros({size}, np.uint8)), create):
        try:
            publish()
        except shmtensor.OutOfSpaceError as error:
            say(error)
    say(client.get("kept", framework="numpy").tolist(), len(client.list(all=True)))
"""


def check_refusals(output, pattern):
    *messages, afterwards = output.splitlines()
    assert len(messages) == 2
    assert all(re.match(f"cannot publish 'big': {pattern}", message) for message in messages), (
        messages
    )
    assert afterwards == "[0, 1, 2] 1"


@pytest.mark.both_strategies
def test_the_quota(start_daemon, run, strategy):
    daemon = start_daemon("--max-bytes", "1MiB", "--strategy", strategy)
    output = run(daemon, TRY_TO_FILL.format(size=2 * MIB)).finish()
    check_refusals(output, "2.0 MiB more is needed, with 24 B of 1.0 MiB in use.*--max-bytes")


def test_a_put_that_does_not_fit_evicts_only_if_that_helps(start_daemon):
    client = start_daemon("--max-bytes", "4MiB").connect()
    for name in ("old", "held", "new"):
        client.put(name, np.zeros(MIB, np.uint8), evictable=True)
    held = client.get("held")
    with pytest.raises(OutOfSpaceError):
        client.put("big", np.zeros(3 * MIB + 1, np.uint8))
    assert len(client.list()) == 3
    client.put("big", np.zeros(2 * MIB, np.uint8))
    assert [entry.name for entry in client.list()] == ["big", "held", "new"]
    assert held.sum() == 0


@pytest.mark.parametrize("looks_first", [True, False], ids=["seen coming", "filled meanwhile"])
def test_a_full_tmpfs(start_daemon, run, looks_first):
    daemon = start_daemon(
        "--strategy",
        "file_system",
        "--shm-dir",
        "/dev/shm",
        prefix=with_small_tmpfs("/dev/shm", "16m"),
    )
    code = TRY_TO_FILL.format(size=32 * MIB)
    if not looks_first:
        code = "    FileWriter._require_room = lambda *_: None" + code
        code = "    from shmtensor._segments.file_system import FileWriter\n" + code
    check_refusals(run(daemon, code).finish(), r".* more is needed.*tmpfs has .* free of 16.0 MiB")


@pytest.mark.slow
def test_file_descriptor_needs_no_room_in_dev_shm(start_daemon, run):
    small = with_small_tmpfs("/dev/shm", "64m")
    code = """
        import torch
        client.put("put", torch.ones(32 << 20))
        from shmtensor._frameworks.torch.private import can_swap_memory
        client.share("share", torch.ones(32 << 20 if can_swap_memory() else 1))
        say(client.get("put")[-1].item(), client.get("share")[-1].item())
    """
    assert run(start_daemon(prefix=small), code, prefix=small).finish() == "1.0 1.0"


def test_more_than_the_machine_has(start_daemon):
    client = start_daemon("--max-bytes", "1000TiB").connect()
    size = psutil.virtual_memory().total
    with pytest.raises(OutOfSpaceError, match="free of"), client.create("big", size, np.uint8):
        pass
    assert client.list(all=True) == []


@pytest.fixture
def small_cgroup():
    """A command prefix that runs a program in a child of our cgroup, limited to 200 MiB."""
    for kind, own in headroom._cgroups(Path("/proc")):
        folder = own / f"test-{os.getpid()}"
        with contextlib.suppress(OSError):
            folder.mkdir()
            with (folder / headroom._FILES[kind][0][0]).open("r+") as limit:
                limit.write(str(200 * MIB))
            break
        with contextlib.suppress(OSError):
            folder.rmdir()
        pytest.skip("this user cannot make a memory cgroup")
    else:
        pytest.skip("no memory cgroup is mounted")
    yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(folder)]
    wait_until(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.mark.both_strategies
def test_more_than_the_publishers_cgroup_allows(small_cgroup, daemon, run):
    output = run(daemon, TRY_TO_FILL.format(size=300 * MIB), prefix=small_cgroup).finish()
    check_refusals(output, "300.0 MiB more is needed.*the cgroup .* free of 200.0 MiB")


def test_cgroup2_limits_count_ancestors_and_reclaimable_cache(tmp_path):
    files = {
        "meminfo": "MemTotal: 8 kB\nMemAvailable: 4 kB\n",
        "self/cgroup": "0::/pod/app\n",
        "self/mountinfo": f"1 2 0:3 / {tmp_path}/cg rw shared:9 - cgroup2 cgroup2 rw\n",
        "cg/pod/app/memory.max": "max\n",
        "cg/pod/memory.max": "1000\n",
        "cg/pod/memory.current": "900\n",
        "cg/pod/memory.stat": "shmem 500\ninactive_file 200\nactive_file 50\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [limit[1:] for limit in headroom.limits(tmp_path)] == [(8192, 4096), (1000, 350)]


@pytest.mark.both_strategies
def test_a_large_put_copies_every_byte_and_makes_no_second_copy(daemon, run):
    code = """
        import resource
        rows = np.arange(1 << 24, dtype=np.int64).reshape(1 << 12, -1)
        tree = [np.arange(n, dtype=np.uint8) for n in range(200)] + [rows, np.arange(700_001)]
        client.put("warm", np.ones(1 << 20))
        before = resource.getrusage(0).ru_maxrss
        client.put("w", tree)
        say((resource.getrusage(0).ru_maxrss - before) / 1024)
        say(all(map(np.array_equal, client.get("w", framework="numpy"), tree)))
    """
    growth_in_mib, equal = run(daemon, code).finish().split()
    assert float(growth_in_mib) < 134 * 1.1  # the segment itself is 134 MiB
    assert equal == "True"


@pytest.mark.both_strategies
def test_four_readers_hold_one_copy(daemon, client, run):
    client.put("w", torch.ones(16 * MIB))
    readers = [
        run(daemon, "w = client.get('w', framework='numpy'); say(w.max()); pause()")
        for _ in range(4)
    ]
    assert [reader.hear() for reader in readers] == ["1.0"] * 4
    maps = [
        m for r in readers for m in psutil.Process(r.pid).memory_maps() if "shmtensor-" in m.path
    ]
    assert len(maps) == 4
    assert 0.99 < sum(m.pss for m in maps) / (64 * MIB) <= 1


@pytest.mark.slow
def test_100_000_tensors_attach_with_64_fds(daemon, client, run):
    client.put("w", {f"layer.{n}": np.full(2, n) for n in range(100_000)})
    code = "w = client.get('w'); say(len(w), w['layer.99999'].tolist())"
    limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"]
    assert run(daemon, code, prefix=limited).finish() == "100000 [99999, 99999]"


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GiB", 8 << 30), ("8g", 8 << 30), ("8 GB", 8 * 10**9), ("1.5Mi", 3 << 19), ("12", 12)],
)
def test_sizes_as_people_write_them(text, nbytes):
    assert parse_size(text) == nbytes


def test_sizes_as_people_read_them():
    assert [format_size(n) for n in (0, 1536, 14 << 30)] == ["0 B", "1.5 KiB", "14.0 GiB"]


@pytest.mark.slow
def test_an_entry_on_disk_may_be_larger_than_memory(small_cgroup, daemon, run):
    code = f"""
        with client.create("a", {400 * MIB}, np.uint8, strategy="disk") as array:
            array[:] = 1
        del array
        client.put("b", client.get("a", framework="numpy"), strategy="disk")
        say(np.count_nonzero(client.get("b", framework="numpy")))
        client.delete("a")
        client.delete("b")
    """
    assert run(daemon, code, prefix=small_cgroup).finish() == str(400 * MIB)
