"""What is kept of the names that were deleted."""

import os
import tracemalloc

import pytest

from shmtensor._os.handles import Handle
from shmtensord.recovery.numbers import NumberFile
from shmtensord.recovery.records import OtherFormatError
from shmtensord.state.model import Key
from shmtensord.state.numbers import LastNumbers


def opened(folder):
    file = NumberFile(Handle(os.open(folder, os.O_RDONLY)), numbers := LastNumbers())
    file.load()
    return file, numbers


def test_a_name_keeps_a_few_bytes_however_long_it_is(tmp_path):
    file, numbers = opened(tmp_path)
    tracemalloc.start()
    try:
        for number in range(10_000):
            file.raise_to(Key(0, f"{number:255}"), 1)
        memory, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert memory < 25 * 10_000
    assert (tmp_path / "numbers").stat().st_size == 16 * 10_001
    assert [numbers.last(Key(uid, f"{7:255}")) for uid in (0, 1)] == [1, 0]


def test_past_the_cap_nothing_grows_and_no_number_is_used_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("shmtensord.state.numbers.MAX_NAMES", 50)
    monkeypatch.setattr("shmtensord.state.numbers._BUCKETS", 2)
    (file, numbers), highest = opened(tmp_path), {}
    for step in range(2000):
        key = Key(0, str(step if step < 50 else step * step % 307))
        number = numbers.last(key) + 1
        assert number == 1 if step < 50 else number > highest.get(key, 0)
        file.raise_to(key, number)
        highest[key] = number
        if step % 97 == 0:
            file, numbers = opened(tmp_path)
    assert len(highest) > 150
    assert len(list(numbers.rows())) == 51
    assert (tmp_path / "numbers").stat().st_size == 16 * 51


def test_a_cut_or_damaged_row_costs_no_other(tmp_path):
    file, _ = opened(tmp_path)
    for name in "abcd":
        file.raise_to(Key(0, name), 5)
    data = (tmp_path / "numbers").read_bytes()
    (tmp_path / "numbers").write_bytes(data[:32] + b"\xff" * 16 + data[48:-3])
    opened(tmp_path)[0].raise_to(Key(0, "e"), 1)
    assert [opened(tmp_path)[1].last(Key(0, name)) for name in "abcde"] == [5, 0, 5, 0, 1]


def test_a_later_format_is_not_guessed_at(tmp_path):
    (tmp_path / "numbers").write_bytes(b"\3" + bytes(15))
    with pytest.raises(OtherFormatError, match="format 3, and this daemon reads 2"):
        opened(tmp_path)
