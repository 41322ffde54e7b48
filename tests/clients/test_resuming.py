"""The guide's recipe for resuming, run as it is printed."""

import re

import torch

from tests.harness import ROOT, wait_until

BLOCKS = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/guide.md").read_text())


def test_a_resumed_run_does_not_pin_its_checkpoint(client):
    (recipe,) = [block for block in BLOCKS if "set_rng_state" in block]
    saving, resuming = recipe.split("\n\nsaved = ")
    names = {"client": client, "torch": torch}
    exec(saving, names)
    names["model"](torch.ones(4)).sum().backward()
    names["optimizer"].step()  # only now does it have tensors of its own
    state = {key: part.state_dict() for key, part in names["parts"].items()}
    client.put("run", state | {"rng": torch.get_rng_state(), "step": 1})
    averages = [each["exp_avg"].clone() for each in names["optimizer"].state.values()]
    names["optimizer"].state.clear()

    exec(f"saved = {resuming}", names)
    client.delete("run")
    wait_until(lambda: client.stats().used_bytes == 0)
    resumed = [each["exp_avg"] for each in names["optimizer"].state.values()]
    torch.testing.assert_close(resumed, averages, rtol=0, atol=0)
    assert len(resumed) == 2
