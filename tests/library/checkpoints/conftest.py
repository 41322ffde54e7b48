import pytest

from shmtensor import CheckpointError
from tests.harness import Daemon, wait_until


@pytest.fixture(scope="package")
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("run") / "daemon")
    yield daemon
    daemon.close()


@pytest.fixture
def client(daemon):
    with daemon.connect() as client:
        yield client
        for entry in client.list():
            client.delete(entry.name)


@pytest.fixture
def load(client):
    """Publish a source, and get it back."""

    def load(source, framework="torch", **options):
        client.put_checkpoint("model", source, **options)
        return client.get("model", framework=framework)

    return load


@pytest.fixture
def refusal(client):
    """The message with which a source is refused, once it is clear that nothing is left of it."""

    def refusal(source, **options):
        with pytest.raises(CheckpointError) as caught:
            client.put_checkpoint("refused", source, **options)
        wait_until(lambda: client.list("refused", all=True) == [])
        assert "; " in str(caught.value), "it gives no cure"
        return str(caught.value)

    return refusal
