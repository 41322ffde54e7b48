"""Orders for repeated gets, which ask no daemon and must still never be stale."""

import os

import pytest

from shmtensor import NotFoundError
from tests.chaos import contents
from tests.chaos.orders import Sighting


def get_again(actor, order, outcome):
    """Others replace the name meanwhile, and the ledger knows how far it had come."""
    for _ in range(4):
        tree = actor.client.get(order.name)
        outcome.sightings.append(Sighting(parts=contents.verify(tree)))
    actor.hold(tree)


def get_between_changes(actor, order, outcome):
    """On a name that only this process writes, so that it knows what each get must give."""
    client = actor.client
    name = f"repeated/{os.getpid()}"
    outcome.built = True
    for stamp in (0, order.stamp):
        client.put(name, contents.tree("abc", stamp, actor.random), strategy=order.strategy)
        for _ in range(3):
            tree = client.get(name)
            assert set(contents.verify(tree).values()) == {stamp}, "a repeated get is stale"
            tree["a"].zero_()  # which the next get may not see
    actor.hold(client.get(name))
    client.delete(name)
    with pytest.raises(NotFoundError):
        client.get(name)
