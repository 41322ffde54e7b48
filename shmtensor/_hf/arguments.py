"""What each argument of `from_pretrained` means for sharing."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from shmtensor._frameworks.torch import casting
from shmtensor._hf.interception import Load
from shmtensor.errors import InvalidRequestError

# Where the files come from. These do not change what is in them.
HUB = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "token"}
# These do not change the weights, or else they do so only through the class and the config.
LOADING = {
    *("low_cpu_mem_usage", "weights_only", "disable_mmap", "tqdm_class", "mirror", "_fast_init"),
    *("_from_auto", "_from_pipeline", "_commit_hash", "trust_remote_code", "code_revision"),
    *("config", "generation_config", "adapter_kwargs", "adapter_name", "resume_download"),
    *("max_memory", "offload_folder", "offload_buffers", "offload_state_dict"),
}
# These change the weights, and mean nothing to a model's or a config's constructor.
WEIGHTS = {
    *("dtype", "torch_dtype", "ignore_mismatched_sizes", "key_mapping", "subfolder", "variant"),
    *("use_safetensors", "use_kernels", "quantization_config", "gguf_file"),
}
# The arguments that rule out sharing, by the reason.
_REFUSED = {
    "it spreads the weights over several places": "device_map tp_plan tp_size device_mesh "
    "distributed_config parallel_config",
    "bitsandbytes may repack its weights into private memory; a TorchAoConfig can be shared": (
        "load_in_4bit load_in_8bit"
    ),
    "it changes the model after it is built": "fusion_config kernel_config kernels_mode "
    "allow_all_kernels",
    "only the first caller loads": "state_dict output_loading_info",
    "it reads a format of another framework": "from_tf from_flax dduf_entries use_flashpack",
}
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def refusal(key: str, reason: str) -> InvalidRequestError:
    """The error for an argument with which a model cannot be shared."""
    return InvalidRequestError(
        f"a model loaded with {key}= cannot be shared, since {reason}; omit it, or keep the model "
        "private with the class's own from_pretrained()"
    )


def checked(load: Load) -> tuple[Load, object]:
    """The load in one spelling, and the device that it asks for. Raises if it cannot be shared.

    The result loads into host memory, and omits the arguments that are at their default.
    """
    kwargs = {key: value for key, value in load.kwargs.items() if value is not None}
    # For an argument that goes on to the config or the model, None may not be the default.
    kwargs |= dict.fromkeys(load.kwargs.keys() - kwargs.keys() - _KNOWN)
    device = _one_device(kwargs)
    if device is not None:
        del kwargs["device_map"]
    for reason, keys in _REFUSED.items():
        for key in keys.split():
            if kwargs.pop(key, False) is not False:
                raise refusal(key, reason)
    for key in {"dtype", "torch_dtype"} & kwargs.keys():
        if kwargs[key] != "auto":
            kwargs[key] = casting.floating_dtype(kwargs[key])
    return load._replace(kwargs=kwargs), device


_KNOWN = HUB | LOADING | WEIGHTS | {key for keys in _REFUSED.values() for key in keys.split()}


def _one_device(kwargs: Mapping[str, Any]) -> object:
    """The device that a `device_map` puts the whole model on, if it does."""
    placed = kwargs.get("device_map")
    if placed in _AUTOMATIC and "max_memory" not in kwargs:
        return {0: "cpu", 1: "cuda:0"}.get(torch.cuda.device_count())
    if isinstance(placed, dict) and len(set(map(str, placed.values()))) == 1:
        placed = next(iter(placed.values()))
    return placed if re.fullmatch(r"cpu|cuda(:\d+)?|\d+", str(placed)) else None


def device_map_of(load: Load) -> dict[str, Any] | None:
    """The `device_map` of a load that can be shared, as accelerate records it on the model."""
    placed = load.kwargs.get("device_map")
    if placed is None or isinstance(placed, dict):
        return placed and dict(placed)
    if placed in _AUTOMATIC:
        return {"": 0 if torch.cuda.device_count() else "cpu"}
    return {"": torch.device(placed) if isinstance(placed, str) else placed}


def dtype_of(load: Load) -> Any:
    """The dtype that the caller asked for, under either of its names."""
    return load.kwargs.get("dtype", load.kwargs.get("torch_dtype"))


def hub_of(load: Load) -> dict[str, Any]:
    """The arguments that every call to the hub must get."""
    return {key: value for key, value in load.kwargs.items() if key in HUB or key == "subfolder"}


def for_constructors(load: Load) -> dict[str, Any]:
    """The arguments that go on to the config or to the model."""
    return {key: value for key, value in load.kwargs.items() if key not in _KNOWN}


def choice_of_weights(load: Load) -> dict[str, Any]:
    """The other arguments that change the weights, apart from the dtype, in one spelling."""
    choice = {key: load.kwargs.get(key) or None for key in WEIGHTS - {"dtype", "torch_dtype"}}
    # For the rest, False is not the same as the default.
    choice["use_safetensors"] = load.kwargs.get("use_safetensors") is not False
    choice["use_kernels"] = load.kwargs.get("use_kernels")  # whose default depends on the release
    if load.library == "diffusers":  # which without this initializes the weights before it loads
        choice["low_cpu_mem_usage"] = load.kwargs.get("low_cpu_mem_usage") is not False
    return choice
