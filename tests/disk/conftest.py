import pytest


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def daemon(start_daemon, data):
    return start_daemon("--data-dir", str(data), "--grace", "0s")
