"""Small puts, soft limits, and evictable entries, where memory is short."""

import pytest

from shmtensor._os import headroom
from tests.library.segments.test_memory import small_cgroup  # noqa: F401

PUT_UNTIL_REFUSED = """
    small = np.ones(900 << 10, np.uint8)
    try:
        for number in range(300):
            client.put(str(number), small, evictable={evictable})
    except shmtensor.OutOfSpaceError as error:
        say(error)
    entries = client.list()
    say(number + 1, len(entries))
    for entry in entries:
        client.delete(entry.name)
"""


def test_small_puts_stop_short_of_the_cgroups_limit(small_cgroup, daemon, run):  # noqa: F811
    output = run(daemon, PUT_UNTIL_REFUSED.format(evictable=False), prefix=small_cgroup).finish()
    refusal, counts = output.splitlines()
    assert "900.0 KiB more is needed" in refusal
    assert "free of 200.0 MiB" in refusal
    assert 100 < int(counts.split()[1]) < 200


def test_only_its_own_cgroups_entries_give_way_to_a_publisher(small_cgroup, client, daemon, run):  # noqa: F811
    client.put("elsewhere", headroom.MIB * b"x", evictable=True)
    code = PUT_UNTIL_REFUSED.format(evictable=True) + "    say(entries[-1].name)"
    counts, last = run(daemon, code, prefix=small_cgroup).finish().splitlines()
    tried, kept = map(int, counts.split())
    assert (tried, last) == (300, "elsewhere")
    assert 100 < kept < 200


@pytest.mark.parametrize(
    ("high", "most", "tightest"),
    [("600", "1000", "memory.high"), ("600", "max", "memory.high"), ("max", "600", "memory.max")],
)
def test_the_lower_of_a_cgroups_two_limits_counts(tmp_path, high, most, tightest):
    files = {
        "meminfo": "MemTotal: 8 kB\nMemAvailable: 4 kB\n",
        "self/cgroup": "0::/\n",
        "self/mountinfo": f"1 2 0:3 / {tmp_path}/cg rw shared:9 - cgroup2 cgroup2 rw\n",
        "cg/memory.high": high,
        "cg/memory.max": most,
        "cg/memory.current": "500\n",
        "cg/memory.stat": "inactive_file 0\nactive_file 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert headroom.limits(tmp_path)[1] == (f"the cgroup {tmp_path}/cg ({tightest})", 600, 100)
