"""Tiny models of transformers' architectures, and a comparison of shared loads with plain ones.

As a program, it compares those that it is given, and prints what came of each as JSON.
"""

import contextlib
import copy
import enum
import inspect
import json
import re
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import shmtensor

SIZES = {
    16: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim "
    "word_embed_proj_dim "
    "projection_dim pooler_hidden_size true_hidden_size intra_bottleneck_size input_embedding_size "
    "output_embedding_size d_embed intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim d_inner "
    "decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size dff ffn_hidden_size "
    "shared_intermediate_size kv_lora_rank q_lora_rank image_size",
    8: "head_dim d_kv d_head v_head_dim patch_size rotary_dim qk_nope_head_dim qk_rope_head_dim",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers num_experts_per_tok",
    4: "num_local_experts num_experts n_routed_experts",
    1: "n_group topk_group first_k_dense_replace",
    64: "vocab_size max_position_embeddings n_positions entity_vocab_size",
}
SIZES = {name: size for size, names in SIZES.items() for name in names.split()}
MAX_PARAMETERS = 500_000
TOKENS = torch.tensor([[5, 9, 3, 7, 4, 2]])
CLASSES = (
    modeling_auto.MODEL_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)


def shrunk(fields):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = shrunk(value)
        elif name in SIZES and (type(value) is int or name == "num_key_value_heads"):
            value = SIZES[name]
        elif name.endswith("token_id") and type(value) is int:
            value = min(value, 2)
        elif name.endswith("layer_types") and isinstance(value, list):
            value = [*value[:1], *value[-1:]]
        small[name] = value
    return small


def save_tiny(architecture, folder):
    """Returns the model's class. Raises if these sizes do not suit the architecture."""
    name = CLASSES[architecture]
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    config = kind.config_class.from_dict(shrunk(kind.config_class().to_dict()))
    layers = getattr(config.get_text_config(), "num_hidden_layers", 2)
    assert type(layers) is not int or layers <= 12
    with torch.device("meta"):
        assert kind(copy.deepcopy(config)).num_parameters() < MAX_PARAMETERS
    kind(config).save_pretrained(folder)
    return kind


def difference(first, second, place, seen):
    """Where two objects differ, found in another way than the library's."""
    if first is second or (id(first), id(second)) in seen:
        return None
    seen[id(first), id(second)] = first, second
    if type(first) is not type(second):
        return place
    if isinstance(first, torch.Tensor):
        forms = [
            (each.dtype, each.shape, each.device, each.requires_grad) for each in (first, second)
        ]
        if forms[0] != forms[1] or not (first.is_meta or are_equal(first, second)):
            return place
        first, second = vars(first), vars(second)
    elif isinstance(first, types.MethodType):
        first, second = ((each.__func__, each.__self__) for each in (first, second))
    elif isinstance(first, types.FunctionType):
        return None if first.__code__ is second.__code__ else place
    elif isinstance(first, type):
        return None if first.__qualname__ == second.__qualname__ else place
    elif isinstance(first, str | int | float | set | enum.Enum | re.Pattern | torch.dtype):
        return None if first == second or repr(first) == repr(second) else place
    elif not isinstance(first, dict | list | tuple):
        first, second = (
            each.__reduce_ex__(4)[1:3] if is_native(each) else state(each)
            for each in (first, second)
        )
    if isinstance(first, dict) and "_hooks" in place.rpartition(".")[2]:
        first, second = list(first.values()), list(second.values())  # their keys count upwards
    if isinstance(first, dict):
        if first.keys() != second.keys():
            return f"{place}.{first.keys() ^ second.keys()}"
        pairs = [(key, first[key], second[key]) for key in first]
    elif len(first) != len(second):
        return place
    else:
        pairs = zip(range(len(first)), first, second, strict=True)
    found = (difference(ours, theirs, f"{place}.{key}", seen) for key, ours, theirs in pairs)
    return next(filter(None, found), None)


def is_native(value):
    return not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def state(value):
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def are_equal(first, second):
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def output_of(model):
    taken = inspect.signature(model.forward).parameters
    inputs = {key: TOKENS for key in ("input_ids", "decoder_input_ids") if key in taken}
    if (
        model.main_input_name == "pixel_values"
        or "pixel_values" in taken.keys() - model.can_generate() * ["pixel_values"]
    ):
        inputs["pixel_values"] = torch.linspace(0, 1, 768).view(1, 3, 16, 16).to(model.dtype)
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs)[0]


def saved_by(model, folder):
    model.save_pretrained(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def seeded(load, seed):
    torch.manual_seed(seed)
    return load(), torch.get_rng_state()


def compare(client, architecture, folder):
    """Returns None if it cannot be built tiny. Else says what was checked, and what differed."""
    options = {"dtype": torch.bfloat16}
    source = folder / "source"
    try:
        kind = save_tiny(architecture, source)
        plain, generator = seeded(lambda: kind.from_pretrained(source, **options), 2)
        files = saved_by(plain, folder / "plain")
        plain = seeded(lambda: kind.from_pretrained(source, **options), 2)[0]  # saving changes it
    except Exception:
        return None

    with shmtensor.hf.patch(client), warnings.catch_warnings():
        warnings.filterwarnings("error", "shmtensor")
        first = seeded(lambda: kind.from_pretrained(source, **options), 1)[0]
        with mock.patch.object(
            kind, "_load_pretrained_model", wraps=kind._load_pretrained_model
        ) as loading:
            shared, after = seeded(lambda: kind.from_pretrained(source, **options), 2)
    result = {"skeleton": not loading.called, "computed": False}
    faults = [difference(plain, shared, "model", {})]
    faults.append(not torch.equal(generator, after) and "the generator")
    faults.append(list(plain.state_dict()) != list(shared.state_dict()) and "the order of weights")
    faults.append(result["skeleton"] and shmtensor.unshared([first, shared]))
    faults.append(files != saved_by(shared, folder / "shared") and "the saved files")
    with contextlib.suppress(Exception):  # it takes other inputs than tokens and pictures
        expected = output_of(plain)
        result["computed"] = torch.is_tensor(expected)
    if result["computed"]:
        faults.append(not are_equal(expected, output_of(shared)) and "the output")
    return result | {"faults": list(filter(None, faults))}


def main():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    client = shmtensor.connect()
    for architecture in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            print(
                json.dumps([architecture, compare(client, architecture, Path(folder))]), flush=True
            )


if __name__ == "__main__":
    main()
