"""The safetensors format: a length, a JSON header, and then the tensors' data with no gaps.

We do not use the safetensors library, because it neither tells where in the file a tensor's bytes
are, nor writes a file as a stream.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from shmtensor._checkpoints.contents import Checkpoint, Opaque, SavedStorage, Stored
from shmtensor._checkpoints.files import Cursor, File, read_range, truncated, unreadable
from shmtensor._tree.manifest import Layout

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # the file counts elements, and torch counts pairs of them
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_NARROW_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def matches(head: bytes) -> bool:
    """Whether a file begins with a plausible 8-byte length, and then with a JSON object."""
    return head[4:8] == bytes(4) and head[8:].lstrip()[:1] in (b"{", b"") and any(head[:4])


def read(file: File) -> Checkpoint:
    """Describe the file. As the format demands, its tensors must cover the data exactly."""
    length = int.from_bytes(read_range(file, 0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise unreadable(file.name, f"its header claims {length:,} bytes, which the format forbids")
    start = 8 + length
    if start > file.size:
        raise truncated(file, start)
    header = json.loads(read_range(file, 8, length), object_pairs_hook=unique_keys)
    metadata = dict(header.pop(METADATA, None) or {})
    for key, fields in header.items():
        _check_fields(file, key, fields)

    tensors = {}
    end = 0
    for key, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, stop = fields["data_offsets"]
        if begin != end:
            raise unreadable(file.name, f"the data of {key!r} begins at {begin:,}, not {end:,}")
        tensors[key] = _tensor(file, key, fields, start + begin, stop - begin)
        end = stop
    if start + end > file.size:
        raise truncated(file, start + end)
    extra = file.size - start - end
    if extra:
        raise unreadable(file.name, f"it has {extra:,} stray bytes after its last tensor")
    return Checkpoint(file.name, "safetensors", tensors, metadata=metadata)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A hook for `json.loads` that refuses a key which is given two different values.

    Without it, `json` would silently keep the last one.
    """
    found: dict[str, Any] = {}
    for key, value in pairs:
        first = found.setdefault(key, value)
        if first is not value and first != value:
            raise ValueError(f"the key {key!r} appears twice")
    return found


def _check_fields(file: File, key: str, fields: Any) -> None:
    """Raise unless a tensor's entry in the header has its three fields, of the right types."""
    match fields:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [begin, end]}:
            if all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
                return
    raise unreadable(file.name, f"its header describes {key!r} as {fields!r:.120}")


def _tensor(file: File, key: str, fields: Any, start: int, nbytes: int) -> Stored | Opaque:
    """Describe the tensor whose data is the `nbytes` from `start` in the file."""
    code = fields["dtype"]
    shape = fields["shape"]
    if code not in DTYPES and code not in _NARROW_BITS:
        cause = f"{key!r} has the unknown dtype {code!r:.40}"
        raise unreadable(file.name, cause, "upgrade shmtensor, or save it in another dtype")
    bits = _NARROW_BITS.get(code) or 8 * Layout(DTYPES[code], (), ()).itemsize
    if math.prod(shape) * bits != nbytes * 8:
        raise unreadable(file.name, f"{key!r} is {code} of shape {shape}, but has {nbytes:,} bytes")
    if code not in DTYPES or (code == "F4" and shape[-1] % 2):
        kind = f"{code} tensor of shape {shape}"
        return Opaque(kind, "no framework can view that, so save it as U8 or a wider dtype")
    if code == "F4":
        shape = [*shape[:-1], shape[-1] // 2]
    storage = SavedStorage(file.name, nbytes, lambda offset: Cursor(file, start + offset))
    return Stored(Layout.contiguous(DTYPES[code], shape), storage)


def header(layouts: Iterable[tuple[str, Layout]], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data of these contiguous tensors."""
    fields: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for key, layout in layouts:
        code = CODES[layout.dtype]
        shape = list(layout.shape)
        if code == "F4":
            shape[-1] *= 2
        fields[key] = {"dtype": code, "shape": shape, "data_offsets": [end, end + layout.extent]}
        end += layout.extent
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
