"""Whatever holds something derived from a weight is either refreshed or refused by name."""

import collections
import contextlib
import copy
import gc
import io
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils import mkldnn

import shmtensor
from shmtensor import InvalidRequestError, unshared
from tests.harness import torchscript, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = torch.linspace(-1, 1, 8).reshape(2, 4)
Pair = collections.namedtuple("Pair", "view note")


class Viewer(nn.Module):
    """Computes only with what `keep` made of its weight, and `take` finds there."""

    def __init__(self, keep, take=lambda kept: kept):
        super().__init__()
        self.weight = weight = nn.Parameter(torch.randn(3, 4))
        self.kept, self.take = keep(weight), take

    def forward(self, x):
        return x.to(self.weight.dtype) @ self.take(self.kept)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4))
        self.kept = self.weight.detach().t()

    def forward(self, x):
        return x @ self.kept


class Buffered(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", vars(self).pop("kept"), persistent=False)


class Recurrent(nn.Module):
    def __init__(self, change=lambda rnn, name: rnn):
        super().__init__()
        self.rnn = change(nn.LSTM(4, 3), "weight_hh_l0")

    def forward(self, x):
        return self.rnn(x)[0]


def closure(view):
    return lambda: view


def reloaded(script):
    file = io.BytesIO()
    torchscript().save(script, file)
    return torchscript().load(io.BytesIO(file.getvalue()))


MODELS = {
    "view": Plain,
    "view with gradients": lambda: Viewer(lambda w: w.t()),
    "slice": lambda: Viewer(lambda w: w.detach()[1:].t()[:, ::2]),
    "bytes": lambda: Viewer(
        lambda w: w.detach().view(torch.uint8), lambda k: k.view(torch.float32).t()
    ),
    "nested": lambda: Viewer(
        lambda w: collections.OrderedDict(a=[({"b": w.data.t()},)]), lambda k: k["a"][0][0]["b"]
    ),
    "named tuple": lambda: Viewer(lambda w: Pair(w.data.t(), ""), lambda k: k.view),
    "object": lambda: Viewer(lambda w: types.SimpleNamespace(view=w.t()), lambda k: k.view),
    "closure": lambda: Viewer(lambda w: closure(w.data.t()), lambda k: k()),
    "parameter in a closure": lambda: Viewer(closure, lambda k: k().t()),
    "buffer": Buffered,
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 3)),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "pruned": lambda: prune.random_unstructured(nn.Linear(4, 3), "weight", 0.5),
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "rnn": Recurrent,
    "rnn with weight_norm": lambda: Recurrent(nn.utils.weight_norm),
    "parametrized rnn": lambda: Recurrent(parametrizations.weight_norm),
    "scripted view": lambda: reloaded(torchscript().script(Plain())),
    "scripted rnn": lambda: torchscript().script(Recurrent()),
}


def publish(client, make):
    """Publish a new model, and return its answer."""
    source = make().eval()
    client.put_module("m", source)
    return source(X).detach()


def served(follower):
    with follower.current() as (model, entry):
        return entry.version, model(X).tolist()


def versions(client):
    gc.collect()
    return [entry.version for entry in client.list(all=True)]


@pytest.mark.parametrize("kind", MODELS)
def test_it_answers_as_a_private_model_after_binding_and_after_each_update(client, kind):
    make = MODELS[kind]
    first = publish(client, make)
    assert torch.equal(client.bind("m", make().eval())(X), first)
    follower = client.follow_module("m", make().eval())
    assert served(follower) == (1, first.tolist())
    second = publish(client, make)
    assert served(follower) == (2, second.tolist())
    with ThreadPoolExecutor(1) as pool:
        with follower.current() as (model, _):
            third = publish(client, make)
            follower.refresh()
            later = pool.submit(served, follower)  # by a twin now, or else once this one ends
            assert torch.equal(model(X), second)
        assert later.result() == served(follower) == (3, third.tolist())
    assert unshared(model) == []
    wait_until(lambda: versions(client) == [3])  # a parametrized model refers to itself


@pytest.mark.parametrize("kind", [kind for kind in MODELS if "script" not in kind])
def test_a_skeleton_answers_as_a_private_model(client, kind):
    if kind == "pruned":  # which draws its mask from real weights
        expected, model = publish(client, MODELS[kind]), MODELS[kind]().to("meta")
    else:
        expected = publish(client, MODELS[kind])
        with shmtensor.empty_parameters():
            model = MODELS[kind]()
    assert torch.equal(client.bind("m", model.eval())(X), expected)


def test_a_twin_has_views_of_its_own(client):
    first = publish(client, Plain)
    follower = client.follow_module("m", Plain())
    with follower.current() as (model, _):
        second = publish(client, Plain)
        assert served(follower) == (2, second.tolist())
        assert torch.equal(model(X), first)


def test_a_view_takes_the_entrys_dtype_and_passes_gradients_on(client):
    source = MODELS["view with gradients"]()
    client.put_module("m", source, dtype="float64")
    model = client.bind("m", MODELS["view with gradients"]())
    for each in (source, model):
        each(X).sum().backward()
    assert model.kept.dtype == torch.float64
    assert torch.allclose(model.weight.grad.float(), source.weight.grad)


def test_a_buffer_that_is_a_view_cannot_fall_behind_its_weight(client):
    client.put_module("m", Buffered(), dtype="float64")
    follower = client.follow_module("m", model := Buffered())
    weight = torch.rand(3, 4, dtype=torch.float64)
    client.update("m", {"weight": weight})
    with pytest.raises(InvalidRequestError, match=r"kept is a view.*publish the two together"):
        follower.refresh()
    client.update("m", {"weight": weight, "kept": weight.t()})
    follower.refresh()
    assert torch.equal(model.kept, weight.t())


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "pruned"])
def test_a_hooks_weight_is_right_before_any_forward(client, kind):
    source = MODELS[kind]().eval()
    source(X)
    client.put_module("m", source)
    assert torch.equal(client.bind("m", MODELS[kind]()).weight, source.weight)


@pytest.mark.parametrize(
    ("keep", "cause"),
    [
        (lambda w: w.detach().t().contiguous(), "was computed from a weight"),
        (lambda w: [w.detach().bfloat16()], "was computed from a weight"),
        (lambda w: w.detach().to_mkldnn(), "was computed from a weight"),
        (lambda w: w.tanh(), "was computed from a weight"),
        (lambda w: w.detach().numpy().T, "shares memory with a weight"),
    ],
)
def test_what_cannot_follow_its_weight_is_refused_and_nothing_changes(client, keep, cause):
    publish(client, Plain)
    model = Viewer(keep)
    with pytest.raises(InvalidRequestError, match=f"kept {cause}"):
        client.bind("m", model)
    assert (unshared(model), client.stats().num_leases) == (["weight"], 0)


@pytest.mark.parametrize("keep", [lambda w: w.data.t().contiguous(), lambda w: w.data.view(12)])
def test_registering_it_as_a_buffer_is_a_cure(client, keep):
    source, model = Viewer(keep), Viewer(keep)
    source.weight.data = source.weight.data.t().contiguous().t()
    client.put_module("m", source)
    with pytest.raises(InvalidRequestError, match=r"kept .*register it as a buffer"):
        client.bind("m", model)
    for each in (source, model):
        each.register_buffer("kept", vars(each).pop("kept"))
    client.put_module("m", source)
    assert torch.equal(client.bind("m", model).kept, source.kept)


def test_other_tensors_and_copies_that_stay_right_are_left_alone(client):
    def build():
        return Viewer(lambda w: [w.data.clone(), torch.ones(3, 4), w.sum()], lambda k: k[0].t())

    model = client.get_or_create_module("m", build)
    assert torch.equal(model.kept[0], model.weight)


def test_a_copy_that_a_request_caches_keeps_the_follower_on_its_version(client):
    first = publish(client, Plain)
    follower = client.follow_module("m", Plain())
    with follower.current() as (model, _):
        second = publish(client, Plain)
        follower.refresh()
        model.cache = model.weight.detach().half()
    assert "cache was computed from a weight" in str(follower.error)
    assert served(follower) == (1, first.tolist())
    del model.cache
    follower.refresh()
    assert served(follower) == (2, second.tolist())


@pytest.mark.parametrize(
    ("cache", "kind"),
    [
        (lambda: torch.autocast("cpu", torch.bfloat16), lambda: nn.Linear(4, 3)),
        (parametrize.cached, MODELS["parametrized"]),
    ],
    ids=["autocast", "parametrize.cached"],
)
def test_a_cache_that_spans_the_serving_loop_is_emptied(client, cache, kind):
    model = kind()
    with torch.no_grad(), cache(), ThreadPoolExecutor(1) as pool:
        model(X)
        expected = publish(client, kind)
        assert torch.equal(client.bind("m", model)(X), expected)
        follower = client.follow_module("m", model)
        for version in (2, 3):
            served(follower)
            expected = publish(client, kind)
            pool.submit(follower.refresh).result()  # as the follower's own thread does
            assert served(follower) == (version, expected.tolist())


def test_a_backward_pass_cannot_span_two_versions(client):
    publish(client, Plain)
    model = Plain()
    loss = model.weight.square().sum()
    client.bind("m", model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, shmtensor.empty_parameters, torch.inference_mode]
)
def test_an_earlier_optimizer_trains_the_bound_weights(client, context):
    with context():
        model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    client.put_module("m", nn.Linear(4, 3))
    follower = client.follow_module("m", model)
    client.put_module("m", private := nn.Linear(4, 3))
    follower.refresh()
    for each, step in ((model, optimizer), (private, torch.optim.SGD(private.parameters(), 0.1))):
        each(X).square().sum().backward()
        step.step()
    assert torch.equal(model(X), private(X))


def test_an_optimizer_that_would_lose_a_parameter_is_refused(client):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    client.put_module("m", model)
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(InvalidRequestError, match=r"optimizer would no longer train 1\.weight"):
        client.bind("m", model)
    del optimizer
    gc.collect()
    assert len(list(client.bind("m", model).parameters())) == 4


def test_a_traced_view_is_refused_until_it_is_traced_after_binding(client):
    expected = publish(client, Plain)
    with pytest.raises(InvalidRequestError, match="constant of a view of weight"):
        client.bind("m", torchscript().trace(Plain(), X))
    assert torch.equal(torchscript().trace(client.bind("m", Plain()), X)(X), expected)


def test_weights_packed_for_onednn_are_refused(client):
    torchscript()
    publish(client, lambda: nn.Linear(4, 3))
    for call in (client.bind, client.follow_module):
        with pytest.raises(InvalidRequestError, match=r"weight \(packed for oneDNN"):
            call("m", mkldnn.to_mkldnn(nn.Linear(4, 3).eval()))


def frozen(net):
    return torchscript().freeze(torchscript().script(net.eval())).eval()


def quantized(net):
    return torch.ao.quantization.quantize_dynamic(net, {nn.Linear})


@pytest.mark.parametrize(("pack", "name"), [(frozen, "frozen module"), (quantized, "_packed")])
def test_a_follower_passes_over_a_version_whose_private_weights_changed(client, pack, name):
    net = nn.Sequential(nn.Linear(4, 3))
    client.put_module("m", pack(net), keep_private=True)
    for call in (client.bind, client.follow_module):
        with pytest.raises(InvalidRequestError, match=name):
            call("m", pack(net))
    follower = client.follow_module("m", pack(net), keep_private=True)
    client.put_module("m", pack(copy.deepcopy(net)), keep_private=True)
    assert served(follower) == (2, pack(net)(X).tolist())
    client.put_module("m", pack(nn.Sequential(nn.Linear(4, 3))), keep_private=True)
    with pytest.raises(InvalidRequestError, match=f"the publisher has changed .*{name}"):
        follower.refresh()
    assert served(follower) == (2, pack(net)(X).tolist())


@pytest.mark.slow
def test_code_that_inductor_froze_is_compiled_again_and_lets_go_of_the_old_version(
    daemon, run, tmp_path
):
    code = """
        import gc, torch
        from torch._inductor import config

        def make():
            return torch.nn.Linear(16, 16).eval()

        torch.set_grad_enabled(False)
        model, x = torch.compile(make()), torch.ones(2, 16)
        model(x)
        client.put_module("m", private := make())
        follower = client.follow_module("m", model)
        for _ in range(2):
            with follower.current() as (served, entry):
                say(entry.version, torch.allclose(served(x), private(x), atol=1e-5))
            client.put_module("m", private := make())
        follower.refresh()
        gc.collect()
        say([entry.version for entry in client.list(all=True)])

        config.freezing_discard_parameters = True
        model(x)
        try:
            client.bind("m", model)
        except shmtensor.InvalidRequestError as error:
            say("freezing_discard_parameters" in str(error))
    """
    env = {"FREEZING": 1, "COMPILE_THREADS": 1, "VEC_ISA_OK": 1, "CACHE_DIR": tmp_path}
    program = run(daemon, code, {f"TORCHINDUCTOR_{key}": value for key, value in env.items()})
    assert program.finish().splitlines() == ["1 True", "2 True", "[3]", "True"]
