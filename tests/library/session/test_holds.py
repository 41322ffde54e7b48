"""A hold on memory that dies with the daemon. Host memory stands in for a GPU's here."""

import pytest

from shmtensor import DeviceError
from shmtensor._session.holds import Hold
from shmtensor._wire.commands import Get
from tests.harness import wait_until


def watched_hold(client):
    client.put("w", 1)
    hold = Hold(client.connection)
    client.connection.call(Get("w"), hold=hold)
    hold.watch_for_loss(before_transfer=lambda: None)
    return hold


def test_it_hears_of_its_loss(daemon, client):
    hold = watched_hold(client)
    heard = []
    hold.on_loss = (heard.append,)
    hold.check()
    daemon.crash()
    assert wait_until(lambda: heard) == [hold.lost]
    with pytest.raises(DeviceError, match="since the daemon went away"):
        hold.check()


def test_being_watched_does_not_keep_it_alive(client):
    hold = watched_hold(client)
    assert client.info("w").num_leases == 1
    del hold
    assert client.info("w").num_leases == 0
    assert client.connection.ledger.on_gpus == {}
