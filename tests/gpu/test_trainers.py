"""`update` with a module, where the trainer or the entry is on a GPU."""

import pytest
import torch
from torch import nn

from shmtensor import InvalidRequestError

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

PLACES = [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8)))


@pytest.mark.parametrize(("trainer_on", "entry_on"), PLACES)
def test_a_frozen_weight_is_pushed_and_the_rest_is_shared(client, trainer_on, entry_on):
    trainer = layers().requires_grad_(False).to(trainer_on)
    trainer[1].weight[0, 0] = torch.nan
    first = client.put_module("w", trainer, device=entry_on)
    assert client.update("w", trainer).segments == first.segments
    trainer[3].weight[-1, -1] += 1
    assert set(client.update("w", trainer).segments) > set(first.segments)
    expected = {key: tensor.to(entry_on) for key, tensor in trainer.state_dict().items()}
    torch.testing.assert_close(client.get("w"), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("trainer_on", "entry_on"), PLACES)
def test_an_adapter_is_merged_just_once(client, trainer_on, entry_on):
    peft = pytest.importorskip("peft")

    def adapted(base):
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(base.to(trainer_on), config)

    client.put_module("w", layers(), device=entry_on)
    trainer = adapted(layers())
    for _ in range(2):
        client.update("w", trainer)
    with pytest.raises(InvalidRequestError, match="merged twice"):
        client.update("w", adapted(client.bind("w", layers())))
    merged = trainer.merge_and_unload()[0].weight.to(entry_on)
    assert torch.equal(client.get("w")["0.weight"], merged)
