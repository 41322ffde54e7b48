"""What a shared load needs to know of diffusers."""

from typing import Any

import diffusers
import torch
from huggingface_hub import hf_hub_download

from shmtensor._hf import arguments
from shmtensor._hf.interception import Load

BASE_CLASS = diffusers.ModelMixin
PER_CALLER: set[str] = set()
RECORDS_DEVICE_MAP = True


def fetch(load: Load) -> str:
    """One of the model's files, in the hub's cache."""
    hub = {key: value for key, value in arguments.hub_of(load).items() if key != "proxies"}
    return str(hf_hub_download(load.source, load.model_class.config_name, **hub))


def needs_own_load(load: Load) -> bool:
    """Whether the config alone cannot rebuild the model, as when it is quantized."""
    return "quantization_config" in load.kwargs


class DiffusersBlueprint:
    """The `proved_loads.ModelBlueprint` of a diffusers model."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._given = arguments.for_constructors(load)
        self._config = load.model_class.load_config(load.source, **arguments.hub_of(load))
        dtype = arguments.dtype_of(load)
        self._dtype = dtype if isinstance(dtype, torch.dtype) else torch.get_default_dtype()

    def identity(self) -> object:
        return self._dtype, self._config, self._given

    def rules(self, skeleton: Any) -> object:
        return None

    def notes(self, model: Any) -> dict[str, str] | None:
        return None if getattr(model, "hf_quantizer", None) or self._dtype.itemsize == 1 else {}

    def skeleton(self, notes: dict[str, str]) -> Any:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype)
        try:
            model = self._load.model_class.from_config(self._config, **self._given)
        finally:
            torch.set_default_dtype(usual)
        model.register_to_config(_name_or_path=self._load.source)
        return model

    def finish(self, model: Any, notes: dict[str, str]) -> None:
        """A diffusers model needs nothing more."""


blueprint = DiffusersBlueprint
