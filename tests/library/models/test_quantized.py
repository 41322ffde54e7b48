"""Quantized weights stay in one copy, and compute exactly what a private model does."""

import copy
import json
import pkgutil
import re
import types

import pytest
import torch
import transformers as hf
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

import shmtensor
from shmtensor import CheckpointError, InvalidRequestError, unshared
from shmtensor._tree import allowed
from tests.harness import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

X = torch.linspace(-1, 1, 256).reshape(2, 128).bfloat16()
TOKENS = torch.arange(8)[None]
SCHEMES = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8 dynamic": ao.Int8DynamicActivationInt8WeightConfig,
    "float8": ao.Float8WeightOnlyConfig,
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4 dynamic": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "int4 packed": lambda: PrototypeInt4WeightOnlyConfig(32),
}


@pytest.fixture(autouse=True)
def no_gradients_and_nothing_allowed(monkeypatch):
    monkeypatch.setattr(allowed, "_by_name", {})
    with torch.no_grad():
        yield


def plain():
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64)).bfloat16().eval()


def quantized(scheme="int8"):
    ao.quantize_(model := plain(), SCHEMES[scheme]())
    return model


def skeleton():
    with shmtensor.empty_parameters():
        return plain()


def assert_shared_and_equal(model, private, inputs=X):
    assert torch.equal(model(inputs)[0], private(inputs)[0])
    assert unshared(model) == []


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_binds_onto_a_skeleton_a_plain_model_and_a_quantized_one(client, scheme):
    client.put_module("m", source := quantized(scheme))
    assert len(unshared(source)) == 4
    for model in (skeleton(), plain(), quantized(scheme)):
        assert_shared_and_equal(client.bind("m", model), source)
    client.get_or_create_module("once", lambda: copy.deepcopy(source), skeleton=plain)
    assert_shared_and_equal(client.get_or_create_module("once", None, skeleton=plain), source)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_follower_serves_a_twin_while_a_request_runs(client, scheme):
    client.put_module("m", first := quantized(scheme))
    follower = client.follow_module("m", quantized(scheme))
    with follower.current() as (old, _):
        client.update("m", (second := quantized(scheme)).state_dict())
        with follower.current() as (new, entry):
            assert entry.version == 2
            assert_shared_and_equal(new, second)
        assert_shared_and_equal(old, first)
    assert_shared_and_equal(old, second)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_goes_through_files(client, tmp_path, scheme):
    torch.save((source := quantized(scheme)).state_dict(), tmp_path / "saved.pt")
    client.put_checkpoint("m", tmp_path / "saved.pt")
    with pytest.raises(CheckpointError, match=r"'0\.weight' is a \w+Tensor.*format=\"torch\""):
        client.export("m", format="safetensors")
    client.export("m", tmp_path / "exported.pt", format="torch")
    restored = plain()
    restored.load_state_dict(torch.load(tmp_path / "exported.pt", weights_only=True), assign=True)
    assert torch.equal(restored(X), source(X))
    client.put_checkpoint("again", tmp_path / "exported.pt")
    assert_shared_and_equal(client.bind("again", skeleton()), source)


@pytest.mark.slow
def test_the_cli_inspects_with_no_import_and_its_cure_for_the_rest_works(daemon, client, tmp_path):
    client.put_module("m", source := quantized())
    path = tmp_path / "m.pt"
    for command in (["export", "m", path, "--format", "torch"], ["load", "again", path]):
        refusal = daemon.ctl(*command, check=False).stderr
        daemon.ctl(*command, "--import", re.search(r"import '(torchao\S*)'.*--import", refusal)[1])
    assert_shared_and_equal(client.bind("again", skeleton()), source)
    for target in ("m", path):
        report = daemon.ctl("inspect", target, "--json").stdout
        assert "Int8Tensor" in report
        assert "int8" in [row["dtype"] for row in json.loads(report)["memory"]]


def test_unshared_sees_a_write_to_an_inner_tensor(client):
    client.put_module("m", quantized())
    model = client.bind("m", skeleton())
    model[0].weight.qdata[64] += 1
    assert unshared(model) == ["0.weight"]


def test_a_cast_is_refused_and_omitting_it_works(client):
    with pytest.raises(InvalidRequestError, match=r"0\.weight.*omit dtype="):
        client.put_module("m", quantized(), dtype="float32")
    assert client.put_module("m", quantized()).version == 1


@pytest.mark.slow
def test_bytes_packed_for_one_cpu_are_refused_on_another(daemon, client, run):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU has only one way to pack")
    client.put_module("packed", quantized("int4 packed"))
    client.put_module("cure", quantized("int4"))
    code = """
        import torchao.prototype.quantization.int4.inference_workflow
        say(type(client.get("cure")["0.weight"]).__name__)
        try:
            client.get("packed")
        except shmtensor.InvalidRequestError as error:
            say(error)
    """
    cure, refusal = run(daemon, code, {"ATEN_CPU_CAPABILITY": "default"}).finish().splitlines()
    assert cure == "IntxUnpackedToInt8Tensor"
    assert re.search(r"0\.weight.*packed for one kind of CPU.*IntxWeightOnlyConfig", refusal)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qint8", "qint4"])
def test_quanto_works_once_each_class_that_an_error_names_is_allowed(client, kind, monkeypatch):
    from optimum import quanto
    from optimum.quanto.library.extensions.cpp import ext

    # Compiling its C++ kernel would take a minute.
    python = types.SimpleNamespace(unpack=lambda t, bits: torch.cat([t & 15, t >> 4]))
    monkeypatch.setattr(ext, "_lib", python)

    def build():
        quanto.quantize(model := plain().float(), weights=getattr(quanto, kind))
        quanto.freeze(model)
        return model

    source, named = build(), []
    while not client.list():
        try:
            client.put_module("m", source)
        except InvalidRequestError as error:
            name = re.search(r"class '(optimum\S+)'.*allow_types", str(error))[1]
            assert name not in named
            named.append(name)
            shmtensor.allow_types(pkgutil.resolve_name(name))
    assert named
    assert_shared_and_equal(client.bind("m", build()), source, X.float())


def test_what_repacks_is_refused_with_that_reason(client):
    from bitsandbytes.nn import Linear4bit

    with pytest.raises(InvalidRequestError, match=r"bitsandbytes.*repack.*torchao"):
        client.put_module("m", Linear4bit(64, 64))
    dynamic = torch.ao.quantization.quantize_dynamic(plain().float())
    with pytest.raises(InvalidRequestError, match=r"must pack for itself.*keep_private=True"):
        client.put_module("m", dynamic)
    assert client.put_module("m", dynamic, keep_private=True).version == 1


@pytest.fixture
def folder(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=2, **sizes))
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def options(scheme):
    return {"dtype": "bfloat16", "quantization_config": hf.TorchAoConfig(SCHEMES[scheme]())}


def load(client, source, **kwargs):
    return shmtensor.hf.from_pretrained(hf.AutoModelForCausalLM, source, client=client, **kwargs)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_the_first_caller_reads_and_quantizes_the_weights(client, folder, monkeypatch, scheme):
    private = hf.AutoModelForCausalLM.from_pretrained(folder, **options(scheme))
    for _ in range(2):
        model = load(client, folder, **options(scheme))
        assert_shared_and_equal(model, private, TOKENS)
        assert (model.is_quantized, model.quantization_method) == (True, "torchao")
        assert model.config.to_dict() == private.config.to_dict()
        monkeypatch.delattr(hf.PreTrainedModel, "_load_pretrained_model", raising=False)
    assert len(client.list()) == 1


def test_a_saved_quantized_model_loads_and_binds(client, folder, tmp_path):
    load(client, folder, **options("int8")).save_pretrained(saved := tmp_path / "saved")
    private = hf.AutoModelForCausalLM.from_pretrained(folder, **options("int8"))
    assert_shared_and_equal(load(client, saved), private, TOKENS)
    client.put_checkpoint("file", saved)
    client.update("file", dict(private.named_buffers()))
    model = client.bind("file", hf.AutoModelForCausalLM.from_pretrained(folder))
    assert_shared_and_equal(model, private, TOKENS)


def test_a_lora_folder(client, folder, tmp_path):
    import peft

    models = []
    for name in ("one", "other"):
        settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        base = hf.AutoModelForCausalLM.from_pretrained(folder)
        peft.get_peft_model(base, settings).save_pretrained(tmp_path / name)
        private = hf.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype="bfloat16")
        for _ in range(2):
            models.append(load(client, tmp_path / name, dtype="bfloat16"))
            assert_shared_and_equal(models[-1], private, TOKENS)
    assert len(client.list(all=True)) == 2


def test_a_gguf_file(client, folder, tmp_path):
    import gguf

    state = hf.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    numbers = {"block_count": 1, "embedding_length": 128, "feed_forward_length": 128}
    numbers |= {"head_count": 2, "head_count_kv": 2, "vocab_size": 64, "context_length": 64}
    for key, number in (numbers | {"layer_norm_rms_eps": 1e-6}).items():
        getattr(writer, f"add_{key}")(number)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for key, tensor in state.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.dim() == 2 else "F32"]
        data = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(names.get_name(key, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    private = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf")
    for _ in range(2):
        assert_shared_and_equal(load(client, tmp_path, gguf_file="m.gguf"), private, TOKENS)
    wait_until(lambda: len(client.list(all=True)) == 1)


def test_bitsandbytes_is_refused_before_anything_loads(client, folder):
    with pytest.raises(InvalidRequestError, match=r"may repack.*TorchAoConfig"):
        load(client, folder, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True))
    assert client.list(all=True) == []


@pytest.mark.timeout(900)  # the first run downloads the model
@pytest.mark.slow
def test_a_further_worker_of_a_real_model_adds_almost_no_weights(daemon, client, run):
    model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    private = hf.AutoModelForCausalLM.from_pretrained(model_id, **options("int8"))
    assert_shared_and_equal(load(client, model_id, **options("int8")), private, TOKENS)
    code = f"""
        import torch, transformers as hf
        from torchao.quantization import Int8WeightOnlyConfig
        from shmtensor._os.libc import return_free_memory

        def answer():
            int8 = hf.TorchAoConfig(Int8WeightOnlyConfig())
            model = shmtensor.hf.from_pretrained(
                hf.AutoModelForCausalLM, {model_id!r}, dtype="bfloat16", quantization_config=int8
            )
            tokens = model.generate(torch.arange(8)[None], max_new_tokens=3).tolist()
            return_free_memory()
            status = open("/proc/self/status").read()
            return model, tokens, int(status.partition("RssAnon:")[2].split()[0]) * 1024

        _, tokens, with_imports = answer()
        model, _, with_another = answer()
        say(tokens, shmtensor.unshared(model))
        say(with_another - with_imports)
    """
    said, added = run(daemon, code).finish().splitlines()
    assert said == f"{private.generate(TOKENS, max_new_tokens=3).tolist()} []"
    (entry,) = client.list(all=True)
    assert int(added) < 0.05 * entry.nbytes
