"""What a model's own code has computed from a weight is computed again, or refused by name."""

import copy
import functools
import importlib.util
import inspect
import zipfile
import zipimport

import pytest
import torch
from torch import nn

from shmtensor import InvalidRequestError
from tests.library.models.test_derived import X, publish, served


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 3)])
        self.gain = nn.Parameter(torch.randn(3))
        self.cache = None

    def forward(self, x):
        return self.layers[0](x) * self.scale()


class Lazy(Base):
    def scale(self):
        if self.cache is None:
            norms = self.layers[0].weight.detach().norm(dim=1)
            self.cache = 1 / norms
        return self.cache


class ReturningEarly(Base):
    def scale(self):
        if self.cache is not None:
            return self.cache
        self.cache = self.largest()
        return self.cache

    def largest(self):
        return self.gain.max().item()


class Absent(Base):
    def scale(self):
        if not hasattr(self, "found"):
            self.found = self.gain.detach().exp()
        return self.found


class ByDevice(Base):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def scale(self, device="cpu"):
        if device not in self.cache:
            self.cache[device] = self.gain[[2, 0, 1]]
        return self.cache[device]


class InABuffer(Lazy):
    def __init__(self):
        super().__init__()
        del self.cache
        self.register_buffer("cache", None, persistent=False)


class Clamped(Base):
    def scale(self):
        if self.cache is not None:
            pass
        else:
            self.cache = self.gain.detach().abs()
            self.cache.clamp_(min=1e-6)
        return self.cache


class Property(Base):
    @functools.cached_property
    def found(self):
        return self.gain.detach().exp()

    def scale(self):
        return self.found


class Memoized(Base):
    @functools.cache  # noqa: B019
    def scale(self):
        return self.gain.detach().exp()


class Outdented(Base):
    def scale(self):
        self.about = """A string
that goes on at the margin."""
        if self.cache is None:
            self.cache = self.gain.detach().exp()
        return self.cache


class Private(Base):
    def __init__(self):
        super().__init__()
        self.__cache = None

    def __compute(self):
        return self.gain.detach().exp()

    def scale(self):
        if self.__cache is None:
            self.__cache = self.__compute()
        return self.__cache


class MemoizedProperty(Base):
    @property
    @functools.cache  # noqa: B019
    def found(self):
        return self.gain.detach().exp()

    def scale(self):
        return self.found


class MemoizedInside(Base):
    @torch.no_grad()
    @functools.cache  # noqa: B019
    def scale(self):
        return self.gain.exp()


def bare_decorator(function):
    return lambda *arguments: function(*arguments)


class DecoratorClass:
    def __init__(self, function):
        self.function = function

    def __get__(self, instance, owner):
        return functools.partial(self.function, instance)


class Decorated(Base):
    @DecoratorClass
    @bare_decorator
    @bare_decorator
    def scale(self):
        if self.cache is None:
            self.cache = self.gain.detach().exp()
        return self.cache


IN_ATTRIBUTES = [Lazy, ReturningEarly, Absent, ByDevice, InABuffer, Clamped, Outdented, Private]
UNDER_DECORATORS = [Property, Memoized, MemoizedProperty, MemoizedInside, Decorated]


@pytest.mark.parametrize("make", IN_ATTRIBUTES + UNDER_DECORATORS)
def test_a_cache_that_a_forward_fills_follows_the_weights(client, make):
    def publish_cold():
        source = make()
        client.put_module("m", source)
        return source(X).tolist()

    model = make()
    model(X)
    first = publish_cold()
    assert client.bind("m", model)(X).tolist() == first
    follower = client.follow_module("m", make())
    assert served(follower) == (1, first)
    second = publish_cold()
    with follower.current() as (model, _):
        assert model(X).tolist() == second
        third = publish_cold()
        version, answer = served(follower)  # by a twin, unless `functools` holds the model
        assert (answer, model(X).tolist()) == ({2: second, 3: third}[version], second)
    assert served(follower) == (3, third)
    for method in (Memoized.scale, MemoizedProperty.found.fget, MemoizedInside.scale.__wrapped__):
        method.cache_clear()


def test_the_cache_of_a_class_from_a_zip_file_follows_the_weights(client, tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("zipped.py", f"from {__name__} import Base\n{inspect.getsource(Lazy)}")
    spec = zipimport.zipimporter(str(tmp_path / "app.zip")).find_spec("zipped")
    zipped = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(zipped)
    model = zipped.Lazy()
    model(X)
    expected = Lazy()
    client.put_module("m", expected)
    assert torch.equal(client.bind("m", model)(X), expected(X))


def test_a_cache_from_the_loads_warm_up_does_not_reach_deployed_weights(client):
    def load():
        model = Lazy()
        model(X)
        return model

    model = client.get_or_create_module("m", load, skeleton=Lazy, fingerprint=1)
    expected = Lazy()
    client.update("m", expected)
    model = client.get_or_create_module("m", load, skeleton=Lazy, fingerprint=1)
    assert torch.equal(model(X), expected(X))


class Norms(Base):
    def __init__(self):
        super().__init__()
        self.kept = self.layers[0].weight.detach().norm(dim=1)

    def scale(self):
        return self.kept


class Number(Base):
    def __init__(self):
        super().__init__()
        largest = self.gain.abs().max()
        self.kept = float(largest.detach())

    def scale(self):
        return self.kept


@pytest.mark.parametrize("make", [Norms, Number])
def test_a_value_that_the_constructor_computes_is_refused_once_its_weight_changes(client, make):
    model = make()
    client.put_module("m", model)
    follower = client.follow_module("m", model)
    client.update("m", {"layers.0.bias": torch.ones(3)})
    expected = served(follower)
    publish(client, make)
    for call in (follower.refresh, lambda: client.bind("m", make())):
        with pytest.raises(InvalidRequestError, match="kept was computed from a weight"):
            call()
    assert served(follower) == expected
    assert expected[0] == 2


def test_a_load_hook_is_a_cure(client):
    def compute(module, _):
        module.kept = module.layers[0].weight.detach().norm(dim=1)

    expected = publish(client, Norms)
    model = Norms()
    model.register_load_state_dict_post_hook(compute)
    assert torch.equal(client.bind("m", model)(X), expected)


class Stateful(Base):
    def __init__(self):
        super().__init__()
        self.state = None
        self.noise = None
        self.mask = torch.ones_like(self.gain) + self.gain.new_ones(3)
        self.factor = self.gain.shape[0] ** -0.5
        fan_in, _ = nn.init._calculate_fan_in_and_fan_out(self.layers[0].weight)
        self.spread = fan_in**-0.5
        self.widths = torch.tensor([row.shape[0] / 2 for row in self.layers[0].weight])
        self.steps = torch.arange(3).to(self.gain).view_as(self.gain).type_as(self.gain)
        self.first_norm = self.gain.norm().item()  # for a log

    def constants(self):
        return self.mask, self.factor, self.spread, self.widths, self.steps

    def forward(self, x):
        if self.noise is None:
            self.noise = torch.randn(3, device=self.gain.device)
        if self.state is None:
            self.state = self.gain.detach() * 0
        self.last = self.layers[0](x)
        self.state = self.state + self.last.detach()
        return self.state


def test_states_activations_and_constants_stay(client):
    model = Stateful()
    model(X)
    before = dict(vars(model))
    publish(client, Stateful)
    client.bind("m", model)
    assert all(vars(model)[key] is before[key] for key in ("state", "noise", "mask", "last"))


class WithCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 3)
        self.cache = None


class Recurrent(WithCell):
    def forward(self, x):
        if self.cache is None:
            self.cache = self.cell(x).detach()
        else:
            self.cache = self.cell(x).detach() + self.cache
        return self.cache


class StartingEarly(WithCell):
    def forward(self, x):
        if self.cache is None:
            self.cache = self.cell(x).detach()
            return self.cache
        self.cache = self.cell(x).detach() + self.cache
        return self.cache


class Growing(WithCell):
    def forward(self, x):
        keys = self.cell(x).detach()
        if self.cache is not None:
            self.cache = torch.cat([self.cache, keys])
        else:
            self.cache = keys
        return self.cache


class Averaging(WithCell):
    def forward(self, x):
        if self.cache is None:
            self.cache = self.cell(x).detach()
        else:
            self.cache.lerp_(self.cell(x).detach(), 0.1)
        return self.cache


@pytest.mark.parametrize("make", [Recurrent, StartingEarly, Growing, Averaging])
def test_a_state_that_starts_as_none_stays_as_after_load_state_dict(client, make):
    model = make()
    model(X)
    plain = copy.deepcopy(model)
    source = make()
    plain.load_state_dict(source.state_dict())
    client.put_module("m", source)
    assert torch.equal(client.bind("m", model)(X), plain(X))
