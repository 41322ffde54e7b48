"""Programs that share their models with no edit: `shmtensor-ctl run`, and `hf.patch()`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers as hf

import shmtensor
from shmtensor import unshared
from tests.library.test_hf import TOKENS, on_the_heap, save_tiny

pytestmark = pytest.mark.timeout(900)  # the first run downloads the models

UNEDITED = Path(__file__).with_name("unedited.py")
TRANSFORMERS_4 = Path(sys.prefix, "transformers4")


def under_run(daemon):
    return [sys.executable, "-m", "shmtensor_ctl", "--address", str(daemon.address), "run"]


def save_ddpm(folder):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("release", [5, 4])
def test_unedited_programs_share_their_models_and_compute_the_same(
    daemon, client, tmp_path, release
):
    jobs, environment = ["pipeline", "training"], dict(os.environ)
    save_tiny(tmp_path / "gpt2")
    if release == 5:
        jobs += ["sentences", "images", "adapter"]
        save_ddpm(tmp_path / "ddpm")
        settings = peft.LoraConfig(
            init_lora_weights=False, task_type="CAUSAL_LM", fan_in_fan_out=True
        )
        base = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "gpt2")
        peft.get_peft_model(base, settings).save_pretrained(tmp_path / "lora")
    elif TRANSFORMERS_4.exists():
        environment["PYTHONPATH"] += os.pathsep + str(TRANSFORMERS_4)
    else:
        pytest.skip("scripts/setup has not installed transformers 4")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    with contextlib.ExitStack() as stack:
        plain, *shared = [
            stack.enter_context(
                subprocess.Popen(
                    [*prefix, sys.executable, UNEDITED, *jobs], env=environment, **options
                )
            )
            for prefix in ([], under_run(daemon), [*under_run(daemon), "--"])
        ]
        expected = json.loads(plain.stdout.readline())
        assert [json.loads(each.stdout.readline()) for each in shared] == [expected] * 2
        holders = [{holder.pid for holder in entry.holders} for entry in client.list(all=True)]
        assert holders
        assert holders == [{each.pid for each in shared}] * len(holders)
        for process in json.loads(daemon.ctl("top", "--json").stdout)["processes"]:
            assert process["fallbacks"] == 0
            assert process["private_bytes"] < 0.05 * process["shared_bytes"]


@pytest.mark.slow
def test_run_becomes_the_command_and_keeps_the_users_sitecustomize(daemon, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = "import sys, sitecustomize as s; assert 'shmtensor' not in sys.modules; sys.exit(s.MINE)"
    nested = [*under_run(daemon), *under_run(daemon), sys.executable, "-c", code, "--help"]
    assert subprocess.run(nested).returncode == 7
    assert daemon.ctl("run", "sh", "-c", "kill -PIPE $$", check=False).returncode == -signal.SIGPIPE
    missing = daemon.ctl("run", "no-such-program", check=False)
    assert (missing.returncode, "cannot run 'no-such-program'" in missing.stderr) == (127, True)


@pytest.mark.parametrize("fault", ["no daemon is running", "--max-bytes", "output_loading_info="])
def test_a_load_that_cannot_be_shared_is_private_with_one_warning(
    start_daemon, tmp_path, monkeypatch, fault
):
    saved, folder = save_tiny(tmp_path / "model"), tmp_path / "model"
    daemon = start_daemon("--max-bytes", "4KiB")
    monkeypatch.setenv("SHMTENSOR_ADDRESS", str(daemon.address))
    if fault == "no daemon is running":
        daemon.stop()
    reports = fault == "output_loading_info="
    with shmtensor.hf.patch(), warnings.catch_warnings(record=True, action="always") as heard:
        for _ in range(2):
            model = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=reports)
            model = on_the_heap(model[0] if reports else model)
            assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)
        with pytest.raises(TypeError, match="dtpye"):
            hf.AutoModelForCausalLM.from_pretrained(folder, dtpye="bfloat16")
    (ours,) = [str(each.message) for each in heard if "shmtensor" in str(each.message)]
    assert fault in ours


def test_a_patch_ends_with_its_block_and_a_trainer_changes_only_its_own_copy(client, tmp_path):
    saved = save_tiny(tmp_path)
    with shmtensor.hf.patch(client):
        trained = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
        trained.lm_head.weight.data += 1
        other = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert (unshared(other), torch.equal(other.lm_head.weight, saved.lm_head.weight)) == ([], True)
    assert unshared(hf.GPT2LMHeadModel.from_pretrained(tmp_path))


@pytest.mark.slow
def test_from_pretrained_takes_the_other_libraries_classes(client, tmp_path):
    from sentence_transformers import SentenceTransformer

    save_ddpm(tmp_path)
    options = {"client": client, "keep": 1}
    draw = shmtensor.hf.from_pretrained(diffusers.DDPMPipeline, tmp_path, entry="ddpm", **options)
    unet = shmtensor.hf.from_pretrained(diffusers.UNet2DModel, tmp_path / "unet", **options)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = shmtensor.hf.from_pretrained(SentenceTransformer, name, device="cpu", **options)
    assert unshared({"draw": draw.unet, "unet": unet, "encoder": encoder}) == []
    assert client.info("ddpm/unet").keep == 1


def test_a_chmod_makes_no_copy_and_a_disguised_overwrite_is_noticed(client, tmp_path):
    def load():
        return shmtensor.hf.from_pretrained(hf.GPT2LMHeadModel, tmp_path, client=client)

    save_tiny(tmp_path)
    load()
    (file := tmp_path / "model.safetensors").chmod(0o600)
    load()
    assert [entry.version for entry in client.list()] == [1]
    before, saved = file.stat(), save_tiny(tmp_path / "next")
    file.write_bytes((tmp_path / "next/model.safetensors").read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert torch.equal(load().lm_head.weight, saved.lm_head.weight)


def test_a_program_that_patches_a_model_neither_loses_its_patch_nor_passes_it_on(
    client, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 99}
    hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    rotary = hf.models.llama.modeling_llama.LlamaRotaryEmbedding
    usual = rotary.compute_default_rope_parameters
    with shmtensor.hf.patch(client):
        plain = hf.LlamaModel.from_pretrained(tmp_path)
        stretched = staticmethod(lambda *args, **kwargs: (usual(*args, **kwargs)[0] / 4, 1.0))
        monkeypatch.setattr(rotary, "compute_default_rope_parameters", stretched)
        patched = hf.LlamaModel.from_pretrained(tmp_path)
    assert torch.equal(patched.rotary_emb.inv_freq * 4, plain.rotary_emb.inv_freq)
    assert unshared(plain) == unshared(patched) == []
    plain.apply(plain._init_weights)
    assert torch.equal(plain.embed_tokens.weight, patched.embed_tokens.weight)
