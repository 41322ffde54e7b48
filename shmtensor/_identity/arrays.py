"""Descriptions of arrays, tensors and tables. Their memory is hashed where it lies."""

import ctypes
import hashlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from shmtensor._identity import stamps
from shmtensor._identity.code import attributes
from shmtensor._identity.findings import Description, Findings, fact

_PIECE = 16 << 20  # the most that is copied at once, of an array that is not contiguous
LARGE = 64 << 20  # from this size, a mapped file or a version stands for the bytes in it


def _memory(address: int, nbytes: int) -> Any:
    return (ctypes.c_char * nbytes).from_address(address) if nbytes else b""


def _mapped_file(address: int, nbytes: int) -> bytes | None:
    """The file and the offset that this memory shows, if it is large and a shared mapping."""
    if nbytes < LARGE:
        return None
    with open("/proc/self/maps", "rb") as maps:
        lines = [line.rstrip(b"\n").split(maxsplit=5) for line in maps]
    for span, access, offset, device, _, *rest in lines:
        start, end = (int(each, 16) for each in span.split(b"-"))
        if not (start <= address < end and rest and access.endswith(b"s")):
            continue
        path = rest[0]
        # A write through a mapping of a tmpfs file leaves the file's times as they are.
        if path.startswith(b"/dev/") or stamps.status_of(path) is None:
            return None
        if b"w" in access:
            if device.startswith(b"00:"):  # no disk lies behind it, so it may be a tmpfs too
                return None
            # Elsewhere, only the first write to a page since its last flush moves them.
            with open(path, "rb") as file:
                os.fdatasync(file)
        return fact(stamps.take((stamps.FILE, path)), int(offset, 16) + address - start)
    return None


def _pieces(array: Any) -> Iterator[Any]:
    """Slices of an array or a tensor, in order, each small enough to copy."""
    if array.nbytes <= _PIECE or not array.shape:
        yield array
    elif len(array) == 1:
        yield from _pieces(array[0])
    else:
        rows = max(1, _PIECE * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows])


def describe_array(array: Any, findings: Findings) -> Description:
    np = sys.modules["numpy"]
    plain = np.ndarray.view(array, np.ndarray)
    if not isinstance(array, np.memmap):
        yield "", type(array)
        yield from attributes(getattr(array, "__dict__", {}))
    yield fact(plain.dtype, plain.shape)
    mapped = _mapped_file(plain.ctypes.data, plain.nbytes)
    if mapped:
        yield mapped + fact(plain.strides)
    elif plain.dtype.names:  # the padding between fields may hold anything
        for name in plain.dtype.names:
            yield "", plain[name]
    elif plain.dtype.hasobject or plain.dtype.kind in "UST":
        yield "", plain.ravel().tolist()
    else:
        digest = hashlib.sha256()
        for piece in _pieces(plain):
            dense = np.ascontiguousarray(piece)
            digest.update(_memory(dense.ctypes.data, dense.nbytes))
        yield digest.digest()


def describe_scalar(scalar: Any, findings: Findings) -> Description:
    yield scalar.dtype.str.encode()
    yield scalar.tobytes()
    if isinstance(scalar, str | bytes):
        yield "", scalar.item()  # type: ignore[union-attr]


def describe_tensor(tensor: Any, findings: Findings) -> Description:
    torch = sys.modules["torch"]
    yield "", type(tensor)
    yield from attributes({k: v for k, v in vars(tensor).items() if "shmtensor" not in k})
    if torch.nn.parameter.is_lazy(tensor):
        return
    yield fact(tensor.dtype, tensor.layout, tensor.device.type, tensor.requires_grad)
    if tensor.is_nested:
        yield "", tensor.unbind()
        return
    yield fact(tuple(tensor.shape))
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        yield "", [context, *(getattr(tensor, name) for name in names)]
    elif tensor.is_quantized:
        yield "", (tensor.int_repr(), tensor.dequantize())
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        yield "", (sparse.indices(), sparse.values())
    elif not tensor.is_meta:
        yield digest_of_tensor(tensor)


def digest_of_tensor(tensor: Any) -> bytes:
    """Of the values of a dense one, on any device."""
    digest = hashlib.sha256()
    for piece in _pieces(tensor.detach()):
        dense = piece.cpu().resolve_conj().resolve_neg().contiguous()
        if dense.nbytes and not dense.data_ptr():
            raise TypeError("it has no memory of its own")
        # Not through `numpy()`, after which the tensor could never be resized.
        digest.update(_memory(dense.data_ptr(), dense.nbytes))
    return digest.digest()


def describe_buffer(buffer: Any, findings: Findings) -> Description:
    with memoryview(buffer) as view:
        yield fact(type(buffer).__name__, view.format, view.shape)
        if not view.c_contiguous:
            yield view.tobytes()
            return
        mapped = None
        if view.nbytes >= LARGE and "numpy" in sys.modules:
            address = sys.modules["numpy"].frombuffer(view, "u1").ctypes.data
            mapped = _mapped_file(address, view.nbytes)
        yield mapped or hashlib.sha256(view).digest()


class _HashingFile(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return len(data)


def describe_arrow(data: Any, findings: Findings) -> Description:
    """A table, or one column."""
    arrow = sys.modules["pyarrow"]
    table = data if isinstance(data, arrow.Table) else arrow.table({"": data})
    table = table.replace_schema_metadata()
    file = _HashingFile()
    with arrow.ipc.new_stream(file, table.schema) as stream:
        stream.write_table(table)
    yield file.digest.digest()
    for column in table.columns:
        # A column of text can be huge, so it is only listed if it begins like one of paths.
        start = [each for each in column[:16].to_pylist() if isinstance(each, str)]
        if any(stamps.status_of(os.fsencode(each)) for each in start):
            yield "", column.to_pylist()


def describe_hugging_face_dataset(dataset: Any, findings: Findings) -> Description:
    """By its tables, which are files with a list of changes, or rows in memory, and its format.

    Its `_fingerprint` would be both stale and cold. It misses an edit to an imported function that
    `map` ran, and it is random when a transform cannot be pickled.
    """
    yield "", type(dataset)
    yield "", dataset.features
    state = {k: v for k, v in vars(dataset).items() if k not in ("_fingerprint", "_info")}
    columns = state["_format_columns"]
    state["_format_columns"] = columns and sorted(columns)  # `map` passes them through a set
    yield from attributes(state)


def describe_hugging_face_table(table: Any, findings: Findings) -> Description:
    yield "", table.table
