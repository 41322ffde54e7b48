import os

from shmtensor._os.handles import Handle
from shmtensord.recovery.claims import Claims


def test_the_latest_claims_outlive_a_restart_in_a_file_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr("shmtensord.recovery.claims._KEPT", 4)
    folder = Handle(os.open(tmp_path, os.O_RDONLY))
    for number in range(30):
        Claims(folder).add("version", str(number))
        claims = Claims(folder)
        assert all(claims.has("version", str(n)) for n in range(max(number - 3, 0), number + 1))
        assert not claims.has("another version", str(number))
        assert (tmp_path / "claims").stat().st_size <= 8 * 12
