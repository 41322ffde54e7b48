"""What a shared load needs to know of transformers, from version 4.5x on."""

import contextlib
import copy
import os
from typing import Any

import torch
import transformers
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import find_adapter_config_file, is_peft_available
from transformers.utils.hub import cached_file

from shmtensor._hf import arguments
from shmtensor._hf.interception import Load
from shmtensor.errors import InvalidRequestError

BASE_CLASS = transformers.PreTrainedModel
_IS_OLD = transformers.__version__.startswith("4.")
RECORDS_DEVICE_MAP = _IS_OLD  # later versions do so only for a model on several devices

# These change how a model runs and not its weights, so each caller may have its own.
_OWN_FIELDS = {
    *("attn_implementation", "experts_implementation", "output_attentions"),
    *("output_hidden_states", "return_dict", "use_cache", "_name_or_path"),
}
# The attributes of a model, or of its config, in which such choices end up.
PER_CALLER = {
    *(_OWN_FIELDS | {"name_or_path", "generation_config", "_output_attentions"}),
    *("_attn_implementation_internal", "_experts_implementation_internal"),
}
_DTYPE_KEYS = ("dtype", "torch_dtype")


def fetch(load: Load) -> str | None:
    """One of the model's files, in the hub's cache."""
    name = load.kwargs.get("gguf_file", "config.json")
    return cached_file(load.source, name, **arguments.hub_of(load))


def needs_own_load(load: Load) -> bool:
    """Whether there is an adapter, which changes the model once it is built."""
    if is_deepspeed_zero3_enabled() or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        raise InvalidRequestError(
            "DeepSpeed or FSDP is about to shard the model; use the class's own from_pretrained()"
        )
    given = load.kwargs.get("adapter_kwargs", {})
    if "_adapter_model_path" in given:
        return True
    return is_peft_available() and bool(
        find_adapter_config_file(load.source, **arguments.hub_of(load) | given)
    )


class TransformersBlueprint:
    """The `proved_loads.ModelBlueprint` of a transformers model.

    It repeats the steps of `from_pretrained` that are not about weights, so that a bound skeleton
    has the config, the generation config and the quantizer that this caller's load would give it.
    Whatever else a load leaves on a model, the proof finds and carries.
    """

    def __init__(self, load: Load) -> None:
        self._load = load
        self._hub = arguments.hub_of(load)
        kwargs = load.kwargs
        self._given = arguments.for_constructors(load)
        config = kwargs.get("config", load.source)
        if isinstance(config, str | os.PathLike):
            gguf = {key: kwargs[key] for key in {"gguf_file"} & kwargs.keys()}
            config, rest = load.model_class.config_class.from_pretrained(
                config, return_unused_kwargs=True, **gguf, **self._hub, **self._given
            )
        else:
            config = copy.deepcopy(config)
            rest = self._given
        self._config = config
        self._for_model = {k: rest[k] for k in rest.keys() & self._given}
        for key in {"attn_implementation", "experts_implementation"} & self._given.keys():
            self._for_model.pop(key, None)
            value = self._given.pop(key)
            if value is not None:
                setattr(config, f"_{key}", value)
        self._saved_quantization = getattr(config, "quantization_config", None)
        _check_method(kwargs.get("quantization_config"))
        _check_method(self._saved_quantization)

    def identity(self) -> object:
        dtype = arguments.dtype_of(self._load) or (torch.get_default_dtype() if _IS_OLD else "auto")
        ignored = _OWN_FIELDS if dtype == "auto" else _OWN_FIELDS.union(_DTYPE_KEYS)
        config = _without(self._config.to_dict(), ignored)
        return dtype, config, self._for_model, os.environ.get("USE_HUB_KERNELS")

    def rules(self, skeleton: Any) -> object:
        """A program can register its own ways to rename and fuse a checkpoint's weights."""
        if _IS_OLD:
            return None
        from transformers.conversion_mapping import get_model_conversion_mapping

        return [
            (repr(each), [type(step).__name__ for step in getattr(each, "operations", ())])
            for each in get_model_conversion_mapping(skeleton)
        ]

    def notes(self, model: Any) -> dict[str, str] | None:
        quantizer = getattr(model, "hf_quantizer", None)
        if (quantizer and _method(quantizer.quantization_config) != "torchao") or (
            _IS_OLD and "generate" in vars(model)
        ):
            return None
        dtype = getattr(model.config, _dtype_key(model.config))
        notes = {"dtype": str(dtype or torch.get_default_dtype()).removeprefix("torch.")}
        flags = {"quantized": quantizer, "use_kernels": getattr(model, "use_kernels", False)}
        return notes | {key: "" for key, value in flags.items() if value}

    def skeleton(self, notes: dict[str, str]) -> Any:
        config = copy.deepcopy(self._config)
        config.name_or_path = self._load.source
        for each in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if each is not None:
                setattr(each, _dtype_key(each), getattr(torch, notes["dtype"]))
        model = self._load.model_class._from_config(config, **self._for_model)
        if model.can_generate() and "gguf_file" not in self._load.kwargs:
            self._load_generation_config(model)
        return model

    def finish(self, model: Any, notes: dict[str, str]) -> None:
        for tensor in model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True  # or the model's `_init_weights` would overwrite it
        if "use_kernels" in notes and hasattr(model, "set_use_kernels"):
            model.set_use_kernels(True)
        if "quantized" in notes:
            self._add_quantizer(model)

    def _load_generation_config(self, model: Any) -> None:
        """As `from_pretrained` does, which in newer versions has a method for it."""
        kwargs = self._load.kwargs
        source = self._load.source
        given = kwargs.get("generation_config")
        if hasattr(model, "adjust_generation_fn"):
            hub = dict.fromkeys(arguments.HUB) | {"subfolder": ""} | self._hub
            origin = kwargs.get("_from_auto", False), kwargs.get("_from_pipeline"), source
            trust = kwargs.get("trust_remote_code")
            model.adjust_generation_fn(
                given, *origin, **hub, trust_remote_code=trust, **self._given
            )
        elif given is not None:
            model.generation_config = model.generation_config.from_dict(given.to_dict())
        else:
            with contextlib.suppress(OSError):  # the model has no such file
                model.generation_config = transformers.GenerationConfig.from_pretrained(
                    source, **self._hub, **self._given
                )

    def _add_quantizer(self, model: Any) -> None:
        """Saving, training and `generate` all ask it about the model."""
        from transformers.quantizers import AutoHfQuantizer

        settings: Any = self._load.kwargs.get("quantization_config")
        saved = self._saved_quantization
        if saved is not None:
            settings = AutoHfQuantizer.merge_quantization_configs(saved, settings)
        model.hf_quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=saved is not None)
        model.config.quantization_config = settings = model.hf_quantizer.quantization_config
        model.is_quantized = True
        model.quantization_method = settings.quant_method
        model.hf_quantizer.postprocess_model(model)


blueprint = TransformersBlueprint


def _method(settings: Any) -> str | None:
    """The name of the method in a quantization config, which may be an object or a dict."""
    if isinstance(settings, dict):
        return settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else None)
    return getattr(getattr(settings, "quant_method", None), "value", None)


def _check_method(settings: Any) -> None:
    """Raise for a method of quantization whose weights cannot be shared."""
    method = _method(settings)
    if settings is None or method in ("torchao", "quanto", "gguf"):
        return
    if not getattr(settings, "dequantize", False):
        reason = f"layers of the method {method} keep state outside their tensors"
        if method == "bitsandbytes":
            reason = "bitsandbytes may repack its weights into private memory"
        raise arguments.refusal("quantization_config", f"{reason}; a TorchAoConfig can be shared")


def _dtype_key(config: Any) -> str:
    return "dtype" if hasattr(config, "dtype") else "torch_dtype"  # before 4.56


def _without(fields: Any, ignored: set[str]) -> Any:
    """A config's dict without these keys, at any depth."""
    if not isinstance(fields, dict):
        return fields
    return {str(key): _without(item, ignored) for key, item in fields.items() if key not in ignored}
