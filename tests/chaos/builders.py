"""Orders for a worker that starts up: it builds or interns its model, while others deploy."""

import functools
import os

import torch

from tests.chaos import contents, operations
from tests.chaos.orders import Sighting

deploy = operations.put


def build(actor, order, outcome):
    """Each builder has an identity of its own, as after an edit, and none may undo a deploy."""
    outcome.built = True
    builder = functools.partial(contents.model, order.stamp)
    tree = actor.client.get_or_create(order.name, builder, **operations.options_of(order))
    outcome.sightings.append(Sighting(parts=actor.hold(tree)))


def deploy_in_mid_build(actor, order, outcome):
    """On a name that only this process writes, so that the deploy surely comes during a build."""
    client = actor.client
    name = f"overtaken/{os.getpid()}"
    options = {"fingerprint": str(order.stamp), "strategy": order.strategy}
    outcome.built = True

    def overtaken():
        client.put(name, contents.model(order.stamp), strategy=order.strategy)
        return contents.model(0)

    for builder in (overtaken, functools.partial(contents.model, 0)):
        stamps = actor.hold(client.get_or_create(name, builder, **options))
        assert set(stamps.values()) == {order.stamp}, "a build has undone a deploy"


def _weights(variant):
    """Variants differ only where `intern` takes no sample, so all compete for one name."""
    large = torch.arange(60_000, dtype=torch.float32)
    large[1000] = -variant
    return {"large": large, "small": torch.arange(3000, dtype=torch.float32)}


def model_to_intern(variant):
    return torch.nn.ParameterDict(_weights(variant)).requires_grad_(False)


def _require_values(model, expected):
    for key, tensor in expected.items():
        assert torch.equal(model[key], tensor), f"wrong bytes in the interned {key!r}"


def intern(actor, order, outcome):
    variant = actor.random.randrange(3)
    model = model_to_intern(variant)
    expected = _weights(variant)
    outcome.built = True
    try:
        report = actor.client.intern(model)
    finally:  # an error may cost only the sharing
        _require_values(model, expected)
    assert report.reasons.keys() <= {"other threads did not pause"}, report
    for each in (model, expected):
        each["large"][2000] = -order.stamp  # which no other holder may see
    earlier = actor.models.setdefault("interned", [])
    earlier[:] = [*earlier[-1:], (model, expected)]
    for each in earlier:
        _require_values(*each)
