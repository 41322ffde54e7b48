"""A model or a tensor that a user has saved with `torch.save` outlasts the release."""

import copy
import importlib.machinery
import os
import pickletools
import re
import subprocess
import sys
import tempfile
import zipfile

import pytest
import torch
from torch import nn

import shmtensor
from shmtensor._models.torch import losses
from shmtensor._session.holds import Hold
from shmtensor.data import DataLoader, SharedCache, SharedList
from tests.harness import PATIENCE, ROOT, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

X = torch.linspace(-1, 1, 64).reshape(2, 32)
TOKENS = torch.arange(8)[None]


def our_names_in(path):
    """Each name in a saved file that has `shmtensor` in it: of a class, a function or a key."""
    with zipfile.ZipFile(path) as archive:
        (member,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        arguments = [argument for _, argument, _ in pickletools.genops(archive.read(member))]
    texts = {each.replace(" ", ".") for each in arguments if isinstance(each, str)}
    return {text for text in texts if re.match(r"_?shmtensor", text)}


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


# Each case is a tensor and its values, or a model, its input and its output.
CHECK_CASES = """
import sys, torch

def check(path):
    cases = torch.load(path, weights_only=False)
    for name, (saved, *inputs, expected) in cases.items():
        if inputs:
            found = saved(*inputs)[0]
        elif saved.layout != torch.strided:
            found = saved.to_dense()
        else:
            found = saved.dequantize() if hasattr(saved, "qdata") or saved.is_quantized else saved
        assert torch.equal(found, expected), name
        print(name)
    return cases
"""


def assert_free_of_us(cases, tmp_path):
    torch.save(cases, tmp_path / "cases.pt")
    assert our_names_in(tmp_path / "cases.pt") == set()
    code = CHECK_CASES + "sys.modules['shmtensor'] = None\ncheck(sys.argv[1])"
    assert python(code, tmp_path / "cases.pt").splitlines() == list(cases)


def net():
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).eval()


def tensor_cases(client):
    quantized = torch.quantize_per_tensor(X, 0.5, 0, torch.qint8)
    tree = {"plain": X, "coo": X.to_sparse(), "csr": X.to_sparse_csr(), "quantized": quantized}
    client.put("tree", tree)
    cases = {name: (tensor, X) for name, tensor in client.get("tree").items()}
    cases["quantized"] = (cases["quantized"][0], quantized.dequantize())
    cases["read only"] = (client.get("tree", mode="read_only")["plain"], X)
    cases["leased"] = (client.lease("tree").tensors["plain"], X)

    own = X.clone()
    client.share("shared", own)
    cases["given to share"] = (own, X)
    cases["got from share"] = (client.get("shared"), X)

    queue = shmtensor.Queue(client=client)
    cache = SharedCache("cache", max_bytes=1 << 24, client=client)
    for size, tensor in {"small": X, "large": X.repeat(1024, 1)}.items():
        queue.put(tensor)
        cases[f"queued, {size}"] = (queue.get(), tensor)
        cache[size] = tensor
        cases[f"cached, {size}"] = (cache[size], tensor)
    cases["record"] = (SharedList([X], client=client)[0], X)

    samples = X.repeat(512, 1)
    (batch,) = DataLoader([samples] * 2, batch_size=2, num_workers=1, client=client)
    cases["batch"] = (batch, torch.stack([samples] * 2))
    return cases


def model_cases(client):
    source = net()
    client.put_module("net", source)
    with shmtensor.empty_parameters():
        skeleton = net()
    shared = copy.deepcopy(source)
    client.share("shared net", shared)
    models = {
        "bound": client.bind("net", net()),
        "bound skeleton": client.bind("net", skeleton),
        "shared": shared,
    }
    for caller in ("first", "second"):
        models[f"{caller} caller"] = client.get_or_create_module(
            "built", lambda: copy.deepcopy(source), skeleton=net
        )
    return {name: (model, X, source(X)[0]) for name, model in models.items()}


def lost(client, model):
    """Do to a model what binding it on a GPU does, and then the loss of that GPU's memory."""
    hold = Hold(client.connection)
    losses.watch(model, hold)
    for tell in hold.on_loss:
        tell("the memory is gone")
    with pytest.raises(shmtensor.DeviceError, match="the memory is gone"):
        model(X)
    return model


@torch.no_grad()
def test_saved_tensors_and_models_name_nothing_of_ours_and_load_without_us(client, tmp_path):
    cases = tensor_cases(client) | model_cases(client)
    _, _, output = cases["bound"]
    cases["lost"] = (lost(client, client.bind("net", net())), X, output)

    with client.follow_module("net", net()) as follower, follower.current() as (followed, _):
        client.clone("net", "net")

        def version():
            with follower.current() as (_, entry):
                return entry.version

        wait_until(lambda: version() == 2)
        with follower.current() as (twin, _):
            assert twin is not followed
            cases["followed"] = (followed, X, output)
            cases["twin"] = (twin, X, output)
            assert_free_of_us(cases, tmp_path)


@pytest.mark.slow
@torch.no_grad()
def test_saved_models_of_other_libraries_name_nothing_of_ours_and_load_without_us(client, tmp_path):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    from tests.library.test_hf import save_tiny

    source = net()
    quantize_(source, Int8WeightOnlyConfig())
    client.put_module("int8", source)
    cases = {
        "subclass": (client.get("int8")["0.weight"], source[0].weight.dequantize()),
        "quantized": (client.bind("int8", net()), X, source(X)[0]),
    }
    folder = tmp_path / "gpt2"
    output = save_tiny(folder)(TOKENS)[0]
    auto = transformers.AutoModelForCausalLM
    models = {"from_pretrained": shmtensor.hf.from_pretrained(auto, folder, client=client)}
    with shmtensor.hf.patch(client):
        models["patched"] = auto.from_pretrained(folder)
        for name, model in models.items():
            assert shmtensor.unshared(model) == []
            cases[name] = (model, TOKENS, output)
        assert_free_of_us(cases, tmp_path)


def test_a_copy_of_a_lost_model_runs_and_compiles(client):
    source = net()
    model = copy.deepcopy(lost(client, copy.deepcopy(source)))
    for each in (model, copy.deepcopy(model), torch.compile(model, backend="eager")):
        assert torch.equal(each(X), source(X))


def test_a_lost_model_runs_again_once_it_is_bound_on_the_host(client):
    source = net()
    client.put_module("net", source)
    model = client.bind("net", lost(client, net()).to("meta"))
    assert torch.equal(model(X), source(X))


def test_the_module_that_old_files_name_is_no_part_of_the_api():
    assert not hasattr(shmtensor, "models")
    assert [name for name in dir(sys.modules["shmtensor.models"]) if name[0] != "_"] == []
    assert importlib.machinery.PathFinder.find_spec("shmtensor.models", shmtensor.__path__) is None


SAVE_WITH_A_RELEASE = """
import collections, copy, sys, torch, shmtensor
from torch import nn

commit, address, path = sys.argv[1:]
assert shmtensor.__version__ == "0.1.0"
torch.set_grad_enabled(False)
client = shmtensor.connect(address, timeout=60)
X = torch.linspace(-1, 1, 64).reshape(2, 32)

def net():
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).eval()

quantized = torch.quantize_per_tensor(X, 0.5, 0, torch.qint8)
client.put("tree", {"plain": X, "sparse": X.to_sparse(), "quantized": quantized})
cases = {name: (tensor, X) for name, tensor in client.get("tree").items()}
cases["quantized"] = (cases["quantized"][0], quantized.dequantize())
client.share("shared", X.clone())
cases["shared"] = (client.get("shared"), X)
(batch,) = shmtensor.data.DataLoader([X, X], batch_size=2, num_workers=1, client=client)
cases["batch"] = (batch, torch.stack([X, X]))

source = net()
client.put_module("net", source)
with shmtensor.empty_parameters():
    skeleton = net()
with client.follow_module("net", net()).current() as (followed, _):
    models = {"followed": followed, "skeleton": client.bind("net", skeleton)}

# What the release itself does to a model that it binds on a GPU.
models["on a GPU"] = on_gpu = client.bind("net", net())
if commit == "24b2ffa":
    from shmtensor.frameworks.torch import modules
    from shmtensor.models import _LossCheck

    modules.before_each_forward(on_gpu, _LossCheck())
else:
    from shmtensor._frameworks.torch import losses
    from shmtensor._session.holds import Hold

    hold = Hold(client.connection)
    hold.lost = "the memory is gone"
    losses.watch(on_gpu, hold)

    queue = shmtensor.Queue(client=client)
    queue.put(X)
    cases["queued"] = (queue.get(), X)
    cache = shmtensor.data.SharedCache("cache", max_bytes=1 << 24, client=client)
    cache["x"] = X
    cases["cached"] = (cache["x"], X)
    client.put("pair", collections.namedtuple("Pair", "left right")(X, 1))
    torch.save(client.get("pair"), path + ".pair")

torch.save({"w": X, "entry": client.put("report", X)}, path + ".report")
cases |= {name: (model, X, source(X)[0]) for name, model in models.items()}
torch.save(cases, path)
print(*cases, sep="\\n")
"""


def save_with_a_release(commit, folder):
    """Run the release's own client and daemon, from git's history. Returns the cases' names."""
    packages = ["shmtensor", "daemon/shmtensord"]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *packages], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {commit}; run 'git fetch --unshallow'")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    search = os.pathsep.join([str(folder), str(folder / "daemon")])
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": search}}
    address = folder / "run"
    with tempfile.TemporaryDirectory(prefix="test-", dir="/dev/shm") as shm:
        command = [sys.executable, "-m", "shmtensord", "--address", address, "--shm-dir", shm]
        daemon = subprocess.Popen(command, **options)
        try:
            return python(SAVE_WITH_A_RELEASE, commit, address, folder / "old.pt", **options)
        finally:
            daemon.terminate()
            daemon.wait(PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commit", "module"),
    [("24b2ffa", "shmtensor.models"), ("48bed02", "shmtensor._frameworks.torch.losses")],
)
def test_what_a_release_saved_loads_and_is_free_of_us_once_saved_again(commit, module, tmp_path):
    names = save_with_a_release(commit, tmp_path)
    assert our_names_in(tmp_path / "old.pt") == {f"{module}._LossCheck"}

    # In a program that has not imported shmtensor, and in one that has.
    code = CHECK_CASES + "torch.save(check(sys.argv[1]), sys.argv[2])"
    assert python(code, tmp_path / "old.pt", tmp_path / "new.pt", cwd=ROOT) == names
    assert our_names_in(tmp_path / "new.pt") == set()
    model, inputs, output = torch.load(tmp_path / "old.pt", weights_only=False)["on a GPU"]
    assert torch.equal(model(inputs)[0], output)

    report = torch.load(tmp_path / "old.pt.report", weights_only=False)
    assert "name='report', version=1" in repr(report["entry"])
    torch.save(report, tmp_path / "new.report")
    assert our_names_in(tmp_path / "new.report") == {"shmtensor.Entry", "shmtensor.Holder"}

    if commit == "48bed02":  # it gave a look-alike for a named tuple whose class was not allowed
        pair = torch.load(tmp_path / "old.pt.pair", weights_only=False)
        assert torch.equal(pair.left, X)
        assert pair.right == 1
        torch.save(pair, tmp_path / "new.pair")
        assert our_names_in(tmp_path / "new.pair") == {"shmtensor.named_tuple"}
        assert torch.load(tmp_path / "new.pair", weights_only=False).right == 1
