import os

from shmtensor._os.handles import Handle
from shmtensord.recovery.fingerprints import FingerprintFile
from shmtensord.state.model import Key
from shmtensord.state.origins import MAX_LINEAGE_BYTES, Lineage


def opened(folder):
    lineage = Lineage()
    FingerprintFile(Handle(os.open(folder, os.O_RDONLY)), lineage)
    return lineage


def test_a_line_that_was_cut_short_costs_only_itself(tmp_path):
    key = Key(0, "w")
    opened(tmp_path).note(key, "one\nline")
    with (tmp_path / "fingerprints").open("ab") as file:
        file.write(b'\n[0,"w","\xff')
    opened(tmp_path).note(key, "two")
    assert opened(tmp_path).of(key) == ["one\nline", "two"]


def test_the_lineage_and_its_file_are_bounded(tmp_path):
    lineage = opened(tmp_path)
    for number in range(10 * MAX_LINEAGE_BYTES // 4000):
        lineage.note(Key(0, str(number)), "f" * 4000)
    assert (tmp_path / "fingerprints").stat().st_size <= 8 * MAX_LINEAGE_BYTES
    assert list(opened(tmp_path)) == list(lineage)
    assert 0 < len(list(lineage)) <= MAX_LINEAGE_BYTES // 4000
