"""`put_module`, `bind` and `get_or_create_module`."""

import io
import threading

import numpy as np
import pytest
import torch
from torch import nn

import shmtensor
from shmtensor import InvalidRequestError, unshared
from tests.harness import mapped_file, torchscript, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TOKENS = torch.tensor([[1, 2, 3], [4, 5, 6]])


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed = nn.Embedding(8, width)
        self.rnn = nn.GRU(width, width)
        self.norm = nn.BatchNorm1d(3)
        self.drop = nn.Dropout()
        self.head = nn.Linear(width, 8)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(1), persistent=False)

    def forward(self, tokens):
        return self.head(self.drop(self.norm(self.rnn(self.embed(tokens))[0]))) * self.scale


def on_meta():
    with torch.device("meta"):
        return Net()


def emptied():
    with shmtensor.empty_parameters():
        return Net()


def untied():
    net = Net()
    net.head.weight = nn.Parameter(net.head.weight.clone())
    return net


def in_inference_mode():
    with torch.inference_mode():
        return Net()


@pytest.fixture
def source(client):
    net = Net().eval()
    client.put_module("net", net)
    return net


@pytest.mark.parametrize("make", [Net, on_meta, emptied, untied, in_inference_mode])
def test_a_bound_module_is_the_published_one(client, source, make):
    net = make().eval()
    assert client.bind("net", net) is net
    assert torch.equal(net(TOKENS), source(TOKENS))
    assert net.head.weight is net.embed.weight
    assert type(net.head.weight) is nn.Parameter
    assert all("shmtensor" in mapped_file(each) for each in [*net.parameters(), *net.buffers()])
    assert (unshared(net), "scale" in net.state_dict()) == ([], False)
    assert client.info("net").num_leases == 1


def test_parameters_keep_their_identity_and_training_stays_private(client, source):
    net = Net()
    net.rnn.requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), 1)
    with torch.inference_mode():
        client.bind("net", net)
    net(TOKENS).square().sum().backward()
    optimizer.step()
    assert not torch.equal(net.head.bias, source.head.bias)
    assert net.rnn.weight_hh_l0.grad is None
    assert torch.equal(client.bind("net", Net().eval())(TOKENS), source(TOKENS))


def test_a_tie_that_the_entry_lacks_is_undone(client):
    source = untied()
    source.head.weight.data += 1
    client.put_module("net", source)
    net = client.bind("net", Net())
    assert torch.equal(net.head.weight, source.head.weight)
    assert torch.equal(net.embed.weight, source.embed.weight)


def test_dtype_casts_floats_alone_and_keeps_ties(client):
    source = Net()
    client.put_module("net", source, dtype="bf16")
    net = client.bind("net", Net())
    assert source.head.weight.dtype == torch.float32
    assert torch.equal(net.head.weight, source.head.weight.bfloat16())
    assert (net.head.weight is net.embed.weight, net.norm.num_batches_tracked.dtype) == (
        True,
        torch.int64,
    )


def loaded_script(net):
    file = io.BytesIO()
    torchscript().save(torchscript().script(net.eval()), file)
    return torchscript().load(io.BytesIO(file.getvalue()))


def test_a_loaded_script_module(client, source):
    script = client.bind("net", loaded_script(Net()))
    assert torch.equal(script(TOKENS), source(TOKENS))
    assert unshared(script) == []
    client.put_module("again", script)
    assert torch.equal(client.bind("again", Net().eval())(TOKENS), source(TOKENS))
    with pytest.raises(InvalidRequestError, match="frozen"):
        client.put_module("frozen", torchscript().freeze(loaded_script(Net())))


@pytest.mark.slow
def test_wrappers_add_nothing_to_the_names(client, source, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        inner = Net().eval()
        inner.norm = torch.compile(inner.norm, backend="eager")
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner), backend="eager")
        client.put_module("wrapped", wrapped)
        assert list(client.get("wrapped")) == list(client.get("net"))
        client.bind("net", wrapped)
        with torch.no_grad():
            assert torch.equal(wrapped(TOKENS), source(TOKENS))
        assert unshared(wrapped) == []
    finally:
        torch.distributed.destroy_process_group()


def with_extra(net):
    net.extra = nn.Linear(1, 1)


def with_less(net):
    del net.scale


def with_meta_attribute(net):
    net.rnn.masks = [torch.ones(1, device="meta")]


def with_integers(net):
    net.scale = torch.ones(1, dtype=torch.int32)


def with_lazy(net):
    net.head = nn.LazyLinear(8)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (with_extra, "the entry lacks extra.weight, extra.bias"),
        (with_less, "the module lacks scale"),
        (
            lambda net: setattr(net, "norm", nn.BatchNorm1d(5)),
            r"norm.weight \(\(5,\) in the module, \(3,\)",
        ),
        (with_meta_attribute, "rnn.masks would stay on the meta device"),
        (with_integers, r"scale \(int32 in the module"),
        (with_lazy, r"head.weight \(a UninitializedParameter"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(client, source, spoil, cause):
    net = Net()
    spoil(net)
    before = unshared(net), net.embed.weight.data_ptr()
    with pytest.raises(InvalidRequestError, match=f"cannot bind 'net': .*{cause}"):
        client.bind("net", net)
    assert (unshared(net), net.embed.weight.data_ptr()) == before
    assert client.stats().num_leases == 0


def test_what_is_not_a_model_is_refused(client):
    with pytest.raises(InvalidRequestError, match=r"scale'\]: it is a meta tensor"):
        client.put_module("net", on_meta())
    with pytest.raises(InvalidRequestError, match="expected a torch module"):
        client.put_module("net", Net().state_dict())
    client.put("nested", {"state_dict": Net().state_dict()})
    with pytest.raises(InvalidRequestError, match="not a flat dict"):
        client.bind("nested", Net())


@pytest.mark.parametrize("scripted", [False, True])
def test_repacked_weights_are_refused_unless_kept_private(client, scripted):
    def quantized():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 2))
        net = torch.ao.quantization.quantize_dynamic(net, {nn.Linear})
        return loaded_script(net) if scripted else net

    with pytest.raises(InvalidRequestError, match=r"1\._packed_params.*keep_private=True"):
        client.put_module("net", quantized())
    client.put_module("net", quantized(), keep_private=True)
    with pytest.raises(InvalidRequestError, match="keep_private=True"):
        client.bind("net", quantized())
    net = client.bind("net", quantized(), keep_private=True)
    assert torch.equal(net(TOKENS), quantized()(TOKENS))
    assert unshared(net) == ["1._packed_params._packed_params"]


def test_weights_that_are_derived_before_each_forward(client):
    def build():
        return nn.utils.weight_norm(nn.Linear(2, 2))

    source = client.get_or_create_module("net", build)
    net = client.get_or_create_module("net", None, skeleton=build)
    assert torch.equal(net(torch.ones(2)), source(torch.ones(2)))


def test_empty_parameters_leaves_buffers_real_and_other_threads_alone():
    elsewhere = []
    with shmtensor.empty_parameters():
        net, weight = Net(), nn.Parameter(torch.ones(1), requires_grad=False)
        net.a = net.b = weight
        thread = threading.Thread(target=lambda: elsewhere.append(Net()))
        thread.start()
        thread.join()
    assert all(parameter.is_meta for parameter in net.parameters())
    assert (net.a is net.b, net.a.requires_grad, net.scale.is_meta) == (True, False, False)
    assert not any(each.head.bias.is_meta for each in (elsewhere[0], Net()))


def test_unshared_names_private_copies(client, source):
    net = client.bind("net", Net())
    net.head.bias.data = net.head.bias.clone()
    client.share("shared", shared := torch.ones(2))
    array = client.get("net", framework="numpy")["head.bias"]
    tree = {"net": net, "list": [shared, array[::-1], np.ones(1), torch.empty(0), "text"]}
    assert unshared(tree) == ["net.head.bias", "list.2"]


def test_with_a_skeleton_only_the_first_caller_loads(client):
    def build():
        return {"net": Net().eval(), "tokenizer": "not a module"}

    first = client.get_or_create_module("parts", build, skeleton=lambda: {"net": Net()})
    second = client.get_or_create_module("parts", None, skeleton=lambda: {"net": Net()})
    assert second["tokenizer"] == "not a module"
    assert unshared([first, second]) == []
    assert not second["net"].drop.training
    assert torch.equal(first["net"](TOKENS), second["net"](TOKENS))
    third = client.get_or_create_module("parts", build, fingerprint="other")
    assert not torch.equal(first["net"](TOKENS), third["net"](TOKENS))


@pytest.mark.slow
def test_without_a_skeleton_8_workers_never_hold_8_copies(daemon, client, run):
    code = """
        import torch
        from shmtensor._models import weights as models

        def private_mib():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if "RssAnon" in line) // 1024

        def build():
            client.put("loading", None, if_version=0)  # fails if another is loading
            net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16)))
            client.delete("loading")
            return net

        torch.set_num_threads(1)
        torch.empty(16 << 20, dtype=torch.uint8)  # after which glibc would keep freed tensors
        for _ in range(8):
            if os.fork() == 0:
                before = private_mib()
                net = client.get_or_create_module("net", build)
                say(private_mib() - before, net[15].bias.sum().item())
                os.read(0, 1)
                os._exit(0)
        time.sleep(999)
    """
    workers = run(daemon, code)
    growth, sums = zip(*(workers.hear().split() for _ in range(8)), strict=True)
    assert len(set(sums)) == 1
    assert max(map(int, growth)) < 16  # of a model of 64 MiB
    wait_until(lambda: [entry.num_leases for entry in client.list(all=True)] == [8])


def test_building_and_binding_are_real_inside_empty_parameters(client, source):
    with shmtensor.empty_parameters():
        bound, built = client.bind("net", Net().eval()), client.get_or_create_module("own", Net)
    assert torch.equal(bound(TOKENS), source(TOKENS))
    assert unshared([bound, built]) == []


class Aliasing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = weight = nn.Parameter(torch.rand(2), requires_grad=False)
        self.register_buffer("scale", torch.rand(2))
        self.listed, self.paired = [weight, self.weight], (self.scale, "note")


def test_plain_lists_of_tensors_and_of_modules_follow_the_binding(client):
    def build():
        return {"nets": [Aliasing().requires_grad_(), Aliasing()]}

    client.get_or_create_module("nets", build)
    nets = client.get_or_create_module(
        "nets", None, skeleton=lambda: {"nets": [Aliasing(), Aliasing()]}
    )["nets"]
    assert [net.weight.requires_grad for net in nets] == [True, False]
    for net in nets:
        assert net.listed[0] is net.listed[1] is net.weight
        assert net.paired[0] is net.scale
    assert unshared(nets) == []


def test_what_a_skeleton_would_get_wrong_is_refused(client):
    def hiding():
        net = Net()
        net.hidden = [nn.Linear(1, 1)]
        return net

    class Stateful(nn.Linear):
        def get_extra_state(self):
            return 5

    client.get_or_create_module("net", hiding)
    with pytest.raises(InvalidRequestError, match="hidden would stay on the meta device"):
        client.get_or_create_module("net", hiding, skeleton=hiding)
    with pytest.raises(InvalidRequestError, match="would lack _extra_state"):
        client.get_or_create_module("other", lambda: Stateful(1, 1), skeleton=Net)


def test_each_caller_gets_the_dtype_that_it_asks_for(client):
    for dtype in (torch.bfloat16, torch.float32):
        assert client.get_or_create_module("net", Net, dtype=dtype).head.bias.dtype == dtype
    with pytest.raises(InvalidRequestError, match="floating type"):
        client.get_or_create_module("net", Net, dtype="garbage")


def test_unshared_never_passes_what_it_cannot_see():
    assert unshared(nn.Linear(1, 1).parameters()) == ["0", "1"]
    with pytest.raises(InvalidRequestError, match="cannot look inside"):
        unshared(object())
