"""Find a tree's scaled FP8 codes and their scales, which a cast must leave as they are.

Such a weight is its codes times its scale. Cast alone, the codes would pass for a weight that is
thousands of times too large, and the scale would be rounded. No file format marks the pair, so it
is found by name: a scale lies in the same layer as its codes.

    layer.weight          layer.weight_scale_inv, .weight_scale, .scale_weight, .scale, ...
    layer.weight          layer.weight_quantizer._amax
    layer.weight._data    layer.weight._scale
    weights.layer.weight  scales.layer.weight

FP8 tensors with no scale are ordinary weights.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from shmtensor._tree.nodes import Path

_Name = tuple[str, ...]  # a path in lower case, with its keys split at their dots

_SCALE = re.compile(r"(?<![a-z])([qwx]?scales?|scaleinv|scaling|amax|absmax|sf)(?![a-z])")
_LEARNED = re.compile(r"(logit|layer)_scale|scale_shift")  # ordinary weights, despite their names
# A quantized model has these outside its quantized layers too, as for the cache of its attention.
_ELSEWHERE = re.compile(
    r"([qkv]|kv|kv_cache|prob|input|output|act|activation|weight)_(\w+_)?scal(e|ing)\w*"
    r"|_amax|scaled_fp8"
)
_EXPONENTS = "float8_e8m0fnu"  # a dtype that only scales have


def scaled_paths(dtypes: Mapping[Path, str]) -> set[Path]:
    """The paths of the codes and the scales, given each leaf's dtype, or '' for a plain value."""
    if not any(map(_is_fp8, dtypes.values())):
        return set()
    names = {path: _name(path) for path in dtypes}
    scales = {path for path, name in names.items() if _is_scale(name[-1])}
    layers: dict[_Name, list[Path]] = defaultdict(list)
    for path, name in names.items():
        layers[_layer(name)].append(path)

    found = {path for path, dtype in dtypes.items() if dtype == _EXPONENTS}
    for paths in layers.values():
        own = scales.intersection(paths)
        others = [path for path in paths if path not in own and names[path][-1] != "bias"]
        codes = [path for path in others if _is_fp8(dtypes[path])]
        # Four-bit codes are packed into bytes, and then it is their scales that are FP8.
        is_packed = any(dtypes[path].startswith(("uint8", "float4")) for path in others)
        if own and (codes or (is_packed and any(_is_fp8(dtypes[path]) for path in own))):
            found.update(own, codes, (path for path in others if "zero_point" in names[path][-1]))
    found |= _in_parallel(names, dtypes)
    # ComfyUI marks a scaled file with a tensor of this name, whose dtype is that of the codes.
    if found or any(name[-1] == "scaled_fp8" for name in names.values()):
        found.update(path for path, name in names.items() if _ELSEWHERE.fullmatch(name[-1]))
    return found


def _is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


def _name(path: Path) -> _Name:
    """Nested keys and dotted keys give the same name. So do `weightScale` and `weight_scale`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", ".".join(map(str, path)))
    return tuple(re.split(r"[./]", text.lower()))


def _is_scale(word: str) -> bool:
    return bool(_SCALE.search(word)) and not _LEARNED.search(word)


def _layer(name: _Name) -> _Name:
    """The layer that a tensor belongs to. The parts of a weight or a quantizer are its layer's."""
    layer = name[:-1]
    while layer and re.fullmatch(r"weight|\w*quant\w*|fp8_meta|scaling_fwd", layer[-1]):
        layer = layer[:-1]
    return layer


def _in_parallel(names: Mapping[Path, _Name], dtypes: Mapping[Path, str]) -> set[Path]:
    """The pairs in which the scale is in a dict of scales, under its weight's or layer's key."""
    scales: dict[tuple[_Name, _Name], Path] = {}  # by what comes before and after that dict's key
    for path, name in names.items():
        for depth, word in enumerate(name[:-1]):
            if _is_scale(word) and word != "scale":  # which is a usual name for a layer
                scales[name[:depth], name[depth + 1 :]] = path
    found: set[Path] = set()
    for path, name in names.items():
        if scales and _is_fp8(dtypes[path]):
            for depth in range(len(name)):
                for key in (name[depth:], name[depth + 1 :], name[depth:-1], name[depth + 1 : -1]):
                    scale = scales.get((name[:depth], key), path)
                    if scale != path:
                        found.update((path, scale))
    return found
