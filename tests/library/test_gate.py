"""`update`, `clone` and `rollback` publish nothing that a following module could not bind."""

import pytest
import torch

from shmtensor import InvalidRequestError

UNFIT = {
    "a shape": lambda: torch.nn.Linear(2, 3).state_dict(),
    "a dtype": lambda: torch.nn.Linear(2, 2).half().state_dict(),
    "a key too few": lambda: {"weight": torch.ones(2, 2)},
    "a key too many": lambda: {**torch.nn.Linear(2, 2).state_dict(), "more": torch.ones(1)},
    "no dict": lambda: torch.ones(2),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_a_clone_or_rollback_that_would_strand_a_module_is_refused(client, fault):
    client.put("w", UNFIT[fault](), keep=1)
    client.clone("w", "unfit")
    client.put_module("w", torch.nn.Linear(2, 2))
    with client.follow_module("w", torch.nn.Linear(2, 2)):
        for deploy in (lambda: client.clone("unfit", "w"), lambda: client.rollback("w")):
            with pytest.raises(InvalidRequestError, match="the module that follows it in pid"):
                deploy()
        assert [each.version for each in client.list("w", all=True)] == [1, 2]
        assert client.clone("w", "w").version == 3
        client.delete("w")
        with pytest.raises(InvalidRequestError, match="could not bind"):
            client.clone("unfit", "w")
    with client.follow("unfit"):
        client.clone("unfit", "w")


@pytest.mark.slow
def test_the_stock_distilgpt2_file_passes_the_gate(daemon, client):
    import huggingface_hub
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        expected = model(tokens).logits
        model.transformer.ln_f.weight.zero_()
    client.put_module("prod", model)
    with client.follow_module("prod", model) as follower:
        daemon.ctl("load", "staging", huggingface_hub.hf_hub_download(name, "model.safetensors"))
        daemon.ctl("clone", "staging", "prod")
        daemon.ctl("wait", "prod", "--followers")
        with follower.current() as (served, entry), torch.no_grad():
            assert entry.version == 2
            assert torch.equal(served(tokens).logits, expected)
