"""A real model: converted to bf16 once, then run by each worker on the weights that it got."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

MODEL_ID = "distilbert/distilgpt2"
PROMPT = [464, 1266, 835, 284, 2193, 257, 3303, 318]


def prepare(folder: Path) -> None:
    """Download and convert. This needs the network, so it comes before the namespace."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_ID, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    # A tied weight appears once, since safetensors refuses two names for one tensor.
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    torch.save(predict(model), folder / "logits.pt")


def load_weights(folder: Path) -> dict[str, torch.Tensor]:
    """On the heap, where a conversion leaves them."""
    mapped = safetensors.torch.load_file(folder / "weights.safetensors")
    return {name: tensor.clone() for name, tensor in mapped.items()}


def predict(model: Any) -> torch.Tensor:
    with torch.inference_mode():
        logits: torch.Tensor = model(torch.tensor([PROMPT]), logits_to_keep=1).logits
    return logits


class Skeleton:
    """The model without its weights. Every contestant binds them in the same way."""

    def __init__(self, folder: Path) -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            self._model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self._empty = dict(self._model.named_parameters())
        first_names = {id(parameter): name for name, parameter in self._empty.items()}
        self._stored_as = {
            name: first_names[id(parameter)]
            for name, parameter in self._model.named_parameters(remove_duplicate=False)
        }
        self._expected = torch.load(folder / "logits.pt")

    def run(self, weights: dict[str, torch.Tensor]) -> None:
        self._bind(weights)
        logits = predict(self._model)
        # The last bits depend on the weights' alignment and on the number of threads.
        if not torch.allclose(logits, self._expected, rtol=0.02):
            raise ValueError("wrong logits")

    def unbind(self) -> None:
        self._bind(dict(self._empty))

    def _bind(self, weights: dict[str, torch.Tensor]) -> None:
        for name, stored_as in self._stored_as.items():
            owner, _, attribute = name.rpartition(".")
            parameter = torch.nn.Parameter(weights[stored_as], requires_grad=False)
            setattr(self._model.get_submodule(owner), attribute, parameter)
