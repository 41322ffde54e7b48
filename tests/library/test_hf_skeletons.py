"""A model from `from_pretrained` that was never loaded is the one that a load gives."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf

import shmtensor
from shmtensor import unshared
from shmtensor._hf import progress, settings
from tests.harness import ROOT
from tests.library import architectures
from tests.library.architectures import TOKENS, difference, save_tiny

TRANSFORMERS_4 = Path(sys.prefix, "transformers4")


@pytest.fixture
def loads():
    """Counts the real loads."""
    real = hf.PreTrainedModel._load_pretrained_model
    with mock.patch.object(hf.PreTrainedModel, "_load_pretrained_model", wraps=real) as counted:
        yield counted


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "t5", "vit"])
def test_it_equals_a_plain_load(client, tmp_path, architecture):
    result = architectures.compare(client, architecture, tmp_path)
    assert result == {"skeleton": True, "computed": True, "faults": []}


def sweep(daemon, names, *paths):
    environment = os.environ | {"SHMTENSOR_ADDRESS": str(daemon.address)}
    environment["PYTHONPATH"] = os.pathsep.join([environment["PYTHONPATH"], *map(str, paths)])
    command = [sys.executable, "-m", architectures.__name__, *names]
    output = subprocess.check_output(command, cwd=ROOT, env=environment)
    results = {name: result for name, result in map(json.loads, output.splitlines()) if result}
    assert {name: each["faults"] for name, each in results.items() if each["faults"]} == {}
    return results


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_architecture_that_can_be_built_tiny_equals_a_plain_load(daemon):
    names = sorted(architectures.CLASSES)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda start: sweep(daemon, names[start::2]), (0, 1))
    results = (first | second).values()
    counts = {key: sum(each[key] for each in results) for key in ("skeleton", "computed")}
    print(len(results), "architectures:", counts)
    assert counts["computed"] >= 100
    assert counts["skeleton"] >= 0.9 * len(results)


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="scripts/setup installs transformers 4")
def test_so_it_does_with_transformers_4(daemon):
    names = ["llama", "mixtral", "t5", "vit", "bert", "gpt2", "clip", "bart"]
    results = sweep(daemon, names, TRANSFORMERS_4)
    assert [name for name, each in results.items() if each["skeleton"]] == names


@pytest.mark.slow
def test_so_it_does_with_diffusers(client, tmp_path):
    import diffusers

    kind = diffusers.UNet2DModel
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    kind(8, block_out_channels=[8], norm_num_groups=4, **blocks).save_pretrained(tmp_path)
    plain = kind.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    options = {"client": client, "torch_dtype": torch.bfloat16}
    shmtensor.hf.from_pretrained(kind, tmp_path, **options)
    with mock.patch.object(kind, "_load_pretrained_model", side_effect=AssertionError):
        shared = shmtensor.hf.from_pretrained(kind, tmp_path, **options)
    assert difference(plain, shared, "model", {}) is None


@pytest.mark.slow
@pytest.mark.no_launcher
def test_the_first_call_of_a_new_process_loads_nothing(daemon, client, run, tmp_path):
    save_tiny("mixtral", tmp_path)
    code = f"""
        import torch, transformers as hf
        kind, loads = hf.MixtralForCausalLM, []
        real = kind._load_pretrained_model
        hf.PreTrainedModel._load_pretrained_model = staticmethod(
            lambda *arguments: loads.append(1) or real(*arguments)
        )
        folder = {str(tmp_path)!r}
        shmtensor.hf.from_pretrained(kind, folder, dtype="bfloat16")
        client.get_or_create_module(
            "own",
            lambda: kind.from_pretrained(folder),
            skeleton=lambda: kind(hf.AutoConfig.from_pretrained(folder)),
            fingerprint=1,
        )
        say(len(loads))
    """
    assert [run(daemon, code, {"PYTHONHASHSEED": seed}).finish() for seed in "12"] == ["2", "0"]
    assert len(client.list()) == 2


def test_saving_undoes_the_conversions_of_the_load(client, tmp_path, loads):
    save_tiny("clip", tmp_path / "clip")
    plain = hf.CLIPTextModel.from_pretrained(tmp_path / "clip")
    for _ in range(2):
        shared = shmtensor.hf.from_pretrained(hf.CLIPTextModel, tmp_path / "clip", client=client)
    saved = [architectures.saved_by(each, tmp_path / str(id(each))) for each in (plain, shared)]
    assert (saved[0] == saved[1], loads.call_count) == (True, 2)


@pytest.mark.parametrize("entry", [None, "chosen"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_if_the_proof_fails_every_caller_loads_and_shares(
    client, tmp_path, monkeypatch, loads, entry, dtype
):
    kind = save_tiny("llama", tmp_path)
    usual = kind._finalize_model_loading

    def add_hook(model, *arguments):
        model.lm_head.register_forward_hook(lambda *each: each[2] * 2)
        return usual(model, *arguments)

    monkeypatch.setattr(kind, "_finalize_model_loading", staticmethod(add_hook))
    options = {"client": client, "entry": entry, "dtype": dtype}
    models = [shmtensor.hf.from_pretrained(kind, tmp_path, **options) for _ in range(2)]
    (held,) = client.list(all=True)
    assert (loads.call_count, unshared(models), entry in (None, held.name)) == (2, [], True)
    expected = kind.from_pretrained(tmp_path, dtype=dtype)(TOKENS).logits
    assert torch.equal(models[1](TOKENS).logits, expected)


def test_a_new_head_leaves_the_generator_as_a_load_does(client, tmp_path, loads):
    save_tiny("llama", tmp_path)
    states = []
    for _ in range(2):
        torch.manual_seed(0)
        shmtensor.hf.from_pretrained(hf.LlamaForSequenceClassification, tmp_path, client=client)
        states.append(torch.get_rng_state())
    assert (torch.equal(*states), loads.call_count) == (True, 1)


@pytest.mark.slow
def test_settings_arguments_and_releases_each_make_another_entry(client, tmp_path, monkeypatch):
    kind = save_tiny("t5", tmp_path)

    def load(**options):
        return shmtensor.hf.from_pretrained(kind, tmp_path, client=client, dtype="fp16", **options)

    def widths(model):
        return {each.dtype for each in model.parameters()}

    assert widths(load()) == {torch.float16, torch.float32}
    assert load(use_kernels=False).use_kernels is False
    assert load().use_kernels == kind.from_pretrained(tmp_path).use_kernels
    monkeypatch.setattr(hf.T5PreTrainedModel, "_keep_in_fp32_modules", None)
    assert widths(load()) == {torch.float16}
    assert len(client.list()) == 3
    installed = tmp_path / "site/torchao-99.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: torchao\nVersion: 99\n")
    monkeypatch.syspath_prepend(installed.parent)
    monkeypatch.setattr(settings, "_installed", settings._installed.__wrapped__)
    assert importlib.metadata.version("torchao") == "99"
    load()
    assert len(client.list()) == 4


def test_a_cast_keeps_the_dtypes_of_transformers_own_load(client, tmp_path):
    for architecture in ("llama", "t5"):
        kind = save_tiny(architecture, tmp_path / architecture)
        plain = kind.from_pretrained(tmp_path / architecture, dtype=torch.float16)
        client.put_module(architecture, kind.from_pretrained(tmp_path / architecture), dtype="fp16")
        expected = dict(plain.named_buffers()) | plain.state_dict()
        shared = client.get(architecture)
        assert [key for key in expected if shared[key].dtype != expected[key].dtype] == []


LOADER = """
    import select, transformers as hf
    from shmtensor._hf import progress
    progress.BEAT, progress.IDLE_LIMIT = 0.25, 2
    real = hf.PreTrainedModel._load_pretrained_model

    def slowly(*arguments):
        say("loading")
        while not select.select([0], [], [], {pause})[0]:
            pass
        return real(*arguments)

    hf.PreTrainedModel._load_pretrained_model = staticmethod(slowly)
    shmtensor.hf.from_pretrained(hf.LlamaForCausalLM, {folder!r}, dtype="bfloat16")
"""


def test_a_caller_gives_up_on_a_builder_that_shows_no_progress(
    daemon, client, run, tmp_path, monkeypatch
):
    kind = save_tiny("llama", tmp_path)
    monkeypatch.setattr(progress, "BEAT", 0.05)
    run(daemon, 'client.get_or_create("m", lambda: (say("building"), pause()))').hear()
    model = shmtensor.hf.from_pretrained(kind, tmp_path, client=client, entry="m", dtype="bf16")
    assert unshared(model) == []


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["suspended", "stuck", "slow"])
def test_a_caller_waits_only_for_a_loader_that_makes_progress(
    daemon, client, run, tmp_path, monkeypatch, loads, trouble
):
    kind = save_tiny("llama", tmp_path)
    monkeypatch.setattr(progress, "BEAT", 0.25)
    loader = run(
        daemon, LOADER.format(pause=0 if trouble == "slow" else None, folder=str(tmp_path))
    )
    loader.hear()
    if trouble == "suspended":
        os.kill(loader.pid, signal.SIGSTOP)
    sightings = []
    is_held = progress._is_held

    def resume_after_many_beats(*arguments):
        found = is_held(*arguments)
        sightings.append(found)
        if trouble == "slow" and found and sum(sightings) == 16:
            loader.resume()
        return found

    monkeypatch.setattr(progress, "_is_held", resume_after_many_beats)
    model = shmtensor.hf.from_pretrained(kind, tmp_path, client=client, dtype="bfloat16")
    assert (loads.call_count, unshared(model)) == (0 if trouble == "slow" else 1, [])
