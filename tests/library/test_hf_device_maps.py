"""A shared model records its `device_map` as a plain load does, since pipelines go by that."""

import contextlib
import os

import pytest

from tests.harness import Program
from tests.library.test_hf import save_tiny
from tests.library.test_hf_patch import TRANSFORMERS_4, save_ddpm

COMPARE = """
import importlib, torch, shmtensor.hf
kind = getattr(importlib.import_module({library!r}), {kind!r})
client = shmtensor.connect({address!r})
for placed in ("cpu", None, torch.device("cpu"), {{"": "cpu"}}, *{more}):
    plain = kind.from_pretrained({folder!r}, device_map=placed)
    shared = shmtensor.hf.from_pretrained(kind, {folder!r}, client=client, device_map=placed)
    maps = [getattr(each, "hf_device_map", None) for each in (plain, shared)]
    assert maps[0] == maps[1], (placed, maps)
say("alike", len(client.list()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("library", ["transformers 5", "transformers 4", "diffusers"])
def test_the_device_map_is_that_of_a_plain_load(daemon, tmp_path, library):
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    if library == "transformers 4":
        if not TRANSFORMERS_4.exists():
            pytest.skip("scripts/setup has not installed transformers 4")
        environment["PYTHONPATH"] = os.environ["PYTHONPATH"] + os.pathsep + str(TRANSFORMERS_4)
    if library == "diffusers":
        save_ddpm(tmp_path)
        model = {"kind": "UNet2DModel", "folder": str(tmp_path / "unet"), "more": []}
    else:
        save_tiny(tmp_path)
        model = {"kind": "GPT2LMHeadModel", "folder": str(tmp_path), "more": ["auto"]}
    code = COMPARE.format(library=library.split()[0], address=str(daemon.address), **model)
    with contextlib.closing(Program(code, environment, launcher=None)) as program:
        assert program.hear() == "alike 1"
