"""transformers' `from_pretrained`, with one copy of the weights for the whole machine."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar, overload

import torch

from shmtensor._entries.draft import Draft
from shmtensor._entries.publish import get_or_build
from shmtensor._entries.terms import device_name, terms_of
from shmtensor._frameworks.torch import casting, modules
from shmtensor._frameworks.trees import Viewing
from shmtensor._models import weights as models
from shmtensor._tree.devices import is_gpu
from shmtensor._tree.nodes import Flat
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError

try:
    import transformers
    from transformers.utils.hub import cached_file
except ImportError as error:
    raise ImportError("shmtensor.hf needs transformers: install the 'hf' extra") from error

__all__ = ["from_pretrained"]

M = TypeVar("M", bound=torch.nn.Module)

IDLE_TTL = 3600.0

# Where the files come from. These do not change what is in them.
_HUB = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "token"}
_LOADING = {
    "low_cpu_mem_usage",
    "use_safetensors",
    "weights_only",
    "disable_mmap",
    "tqdm_class",
    "mirror",
    "_fast_init",
}
# These change how a model runs and not its weights, so each caller may have its own.
_PER_CALLER = {
    "attn_implementation",
    "experts_implementation",
    "generation_config",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "use_cache",
}
# These change the weights, and mean nothing to a model's or a config's constructor.
_LOADER_ONLY = {
    "code_revision",
    "config",
    "dtype",
    "ignore_mismatched_sizes",
    "key_mapping",
    "subfolder",
    "trust_remote_code",
    "use_kernels",
    "variant",
}
_REFUSED = {
    "it spreads the weights over several places": "device_map max_memory offload_folder "
    "offload_buffers offload_state_dict tp_plan tp_size device_mesh distributed_config",
    "quantized layers keep state of their own": "quantization_config load_in_4bit load_in_8bit "
    "gguf_file",
    "it changes the model after it is built": "adapter_kwargs adapter_name fusion_config "
    "kernel_config kernels_mode allow_all_kernels",
    "only the first caller loads": "state_dict output_loading_info",
    "transformers no longer reads such files": "from_tf from_flax",
}


@overload
def from_pretrained(
    model_class: type[M],
    model_id_or_path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    **kwargs: Any,
) -> M: ...
@overload  # an Auto class, which picks the model's class from its config
def from_pretrained(
    model_class: type[object],
    model_id_or_path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    **kwargs: Any,
) -> Any: ...
def from_pretrained(
    model_class: Any,
    model_id_or_path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    **kwargs: Any,
) -> Any:
    """As `model_class.from_pretrained`. The first caller loads, and every caller shares.

    `kwargs` are those of transformers, and `device`. `client` is by default `shmtensor.connect()`.
    The entry is a cache: it is evictable, and goes after an hour with no holder.
    """
    source, arguments = os.fspath(model_id_or_path), _checked(kwargs)
    hub = {key: arguments.pop(key) for key in _HUB & set(arguments)}
    loading = {key: arguments.pop(key) for key in _LOADING & set(arguments)}
    own = {key: arguments.pop(key) for key in _PER_CALLER & set(arguments)}
    device = arguments.pop("device", None)
    subfolder = arguments.get("subfolder", "")
    if os.path.isdir(source):
        origin, revision = os.path.realpath(source), _state_of(Path(source, subfolder))
    else:
        # Pinned, so that the weights are those of the commit that the fingerprint names.
        origin, revision = source, _commit_of(source, subfolder, hub)
        hub["revision"] = revision
    gpu = {"device": place} if is_gpu(place := device_name(device)) else {}
    name = _name(origin, model_class, arguments | gpu)

    def load(draft: Draft) -> None:
        with modules.empty_parameters(False):
            loaded = model_class.from_pretrained(source, **hub, **loading, **arguments)
        draft.write(_describe(loaded), keep=True)

    fingerprint = revision if loading.get("use_safetensors") is not False else f"{revision} .bin"
    terms = terms_of(name, {"source": origin}, device=device, evictable=True, idle_ttl=IDLE_TTL)
    leased = get_or_build((client or connect()).connection, terms, load, fingerprint)
    notes = models.notes_of(leased)
    model = models.from_skeleton(
        lambda: _skeleton(model_class, source, notes, hub, arguments, own), notes
    )
    models.bind(name, model, leased, Viewing(), keep_private=False)
    if "use_kernels" in notes:
        model.set_use_kernels(True)
    return model


def _checked(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments in one spelling, without those that ask for the default."""
    arguments = dict(kwargs)
    placed = arguments.get("device_map")
    placed = placed[""] if isinstance(placed, dict) and list(placed) == [""] else placed
    if re.fullmatch(r"cpu|cuda(:\d+)?|\d+", str(placed)):
        del arguments["device_map"]
        arguments.setdefault("device", placed)
    for reason, keys in _REFUSED.items():
        for key in keys.split():
            if arguments.pop(key, None) not in (None, False):
                raise InvalidRequestError(
                    f"a model loaded with {key}= cannot be shared this way, since {reason}; omit "
                    "it, or load the model yourself and use Client.get_or_create_module()"
                )
    older_spelling = arguments.pop("torch_dtype", None)
    if (dtype := arguments.pop("dtype", None) or older_spelling) not in (None, "auto"):
        arguments["dtype"] = casting.floating_dtype(dtype)
    if not isinstance(arguments.get("config"), transformers.PreTrainedConfig | None):
        raise InvalidRequestError("pass config= as an object, from AutoConfig.from_pretrained()")
    for key in _LOADER_ONLY | _PER_CALLER:
        if arguments.get(key) is None or arguments[key] == "":
            arguments.pop(key, None)
    if not arguments.get("ignore_mismatched_sizes"):
        arguments.pop("ignore_mismatched_sizes", None)
    return arguments


def _state_of(folder: Path) -> str:
    """Changes whenever a file that a model loads from does."""
    folders, states = {folder}, []
    for listing in [*folder.glob("config.json"), *folder.glob("*.index*.json")]:
        # If the file is broken, transformers will say so when it loads it.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            fields = json.loads(listing.read_bytes())
            named = [
                *fields.get("weight_map", {}).values(),
                fields.get("transformers_weights") or "-",
            ]
            folders |= {(folder / name).parent for name in set(named)}
    for file in sorted(file for each in folders for file in each.glob("*")):
        if file.suffix in (".json", ".safetensors", ".bin", ".py") and file.is_file():
            found = file.stat()
            states.append(
                (file.name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
            )
    return _digest(states)


def _commit_of(model_id: str, subfolder: str, hub: dict[str, Any]) -> str:
    config = cached_file(model_id, "config.json", subfolder=subfolder, **hub)
    parts = Path(config or "").parts
    if "snapshots" not in parts:
        raise InvalidRequestError(
            f"{model_id!r} is neither a folder nor a model with a config.json"
        )
    return parts[-2 - len(Path(subfolder).parts)]


def _name(origin: str, model_class: type, arguments: dict[str, Any]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, transformers.PreTrainedConfig):
            return value.to_json_string(use_diff=False)
        if isinstance(value, torch.dtype):
            return str(value)
        raise InvalidRequestError(f"cannot tell whether two callers mean the same by {value!r:.80}")

    class_name = f"{model_class.__module__}.{model_class.__qualname__}"
    described = json.dumps({"trust_remote_code": False} | arguments, sort_keys=True, default=plain)
    digest = _digest((origin, class_name, described, transformers.__version__))
    dtype = f":{str(arguments['dtype']).removeprefix('torch.')}" if "dtype" in arguments else ""
    readable = f"{origin.lstrip('/')[-120:]}:{model_class.__name__[:80]}{dtype}"
    return f"hf/{''.join(filter(str.isprintable, readable))}:{digest[:8]}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _describe(model: Any) -> Flat:
    """A loaded model's tensors, with what it takes to build the model around them."""
    if (
        getattr(model, "hf_quantizer", None)
        or getattr(model, "peft_config", None)
        or "generate" in vars(model)
    ):
        raise InvalidRequestError(
            f"{model.name_or_path} is quantized, is an adapter or has its own generate(), and "
            "cannot be rebuilt from its config; "
            "load it yourself and use Client.get_or_create_module()"
        )
    flat = models.flatten(model, dtype=None, keep_private=False)
    flat.notes["config"] = json.dumps(model.config.to_dict())
    if model.can_generate():
        flat.notes["generation_config"] = json.dumps(model.generation_config.to_dict())
    if getattr(model, "use_kernels", False):
        flat.notes["use_kernels"] = ""
    return flat


def _skeleton(
    model_class: Any,
    source: str,
    notes: dict[str, str],
    hub: dict[str, Any],
    arguments: dict[str, Any],
    own: dict[str, Any],
) -> Any:
    stored = json.loads(notes["config"])
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    remote = {
        key: arguments[key] for key in ("trust_remote_code", "code_revision") if key in arguments
    }
    if "config" in arguments:
        config_class = type(arguments["config"])
        own = {"attn_implementation": arguments["config"]._attn_implementation} | own
    elif not is_auto:
        config_class = model_class.config_class
    elif stored["model_type"] in transformers.CONFIG_MAPPING and not remote.get(
        "trust_remote_code"
    ):
        config_class = transformers.CONFIG_MAPPING[stored["model_type"]]
    else:
        subfolder = arguments.get("subfolder", "")
        config_class = type(
            transformers.AutoConfig.from_pretrained(source, subfolder=subfolder, **hub, **remote)
        )

    generation = own.pop("generation_config", None)
    kernels = {key: own.pop(key) for key in list(own) if key.endswith("_implementation")}
    overrides = {key: value for key, value in arguments.items() if key not in _LOADER_ONLY} | own
    config, for_model = config_class.from_dict(stored, return_unused_kwargs=True, **overrides)
    config.name_or_path = source
    build = model_class.from_config if is_auto else model_class._from_config
    model = build(config, dtype=config.dtype, **kernels, **for_model, **(remote if is_auto else {}))
    if model.can_generate():
        fields = generation.to_dict() if generation else json.loads(notes["generation_config"])
        model.generation_config = model.generation_config.from_dict(fields)
        if not generation and not is_auto:  # an Auto class keeps these for the config
            model.generation_config.update(**own)
    return model
