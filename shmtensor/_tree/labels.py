"""Labels, which say what class a plain value of a tree stands for. `node_types` has the classes.

A manifest's tree holds only plain values, and its labels lie beside it, in a note. So a plain tree
pays nothing for them, and a reader that knows of no labels gets dicts, tuples and strings.
"""

import base64
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from shmtensor._os.late_imports import np
from shmtensor._tree import dtypes, node_types
from shmtensor._tree.manifest import MAX_DEPTH
from shmtensor.errors import InvalidRequestError, ShmTensorError

Path = tuple[str | int, ...]

_NOTE = "types"
_TUPLE, _SCALAR, _LABELLED = 1, 2, 3  # msgpack extensions


class Label(NamedTuple):
    type: str  # the name of a row in the table
    details: bytes = msgpack.packb(None)


@dataclass(frozen=True, slots=True)
class Labelled:
    """A value that has been split. A tree to publish may hold one in place of the value itself."""

    plain: Any
    label: Label


def split(value: object) -> Labelled | None:
    """None if the table has no row for the value."""
    if type(value) is Labelled:
        return value
    if (row := node_types.type_of(value)) is None:
        return None
    plain, details = row.split(value)
    return Labelled(plain, Label(row.name, pack(details)))


def join(plain: Any, label: Label, *, with_torch: bool = True) -> Any:
    row = row_of(label)
    # A client that knows of no labels keeps them all in an update, even if it replaces the value.
    if type(plain) is not row.plain or (row.needs_torch and not with_torch):
        return plain
    with malformed(f"its {label.type}"):
        return row.join(plain, unpack(label.details))


def row_of(label: Label) -> node_types.NodeType:
    if label.type not in node_types.TABLE:
        raise InvalidRequestError(
            f"it is a {label.type!r:.80}, which this shmtensor does not know; upgrade it"
        )
    return node_types.TABLE[label.type]


@contextlib.contextmanager
def malformed(what: str) -> Iterator[None]:
    """The daemon does not check labels, and a class's own code may raise anything on bad data."""
    try:
        yield
    except ShmTensorError:
        raise
    except Exception as error:
        raise InvalidRequestError(
            f"{what} cannot be rebuilt ({error!r:.200}); publish the entry again, with the "
            "versions of the libraries that this process has"
        ) from None


# Data with no tensors in it, such as a label's details


def pack(data: object, depth: int = MAX_DEPTH) -> bytes:
    def extension(value: Any) -> msgpack.ExtType:
        if type(value) is tuple:
            return msgpack.ExtType(_TUPLE, pack(list(value), depth - 1))
        if isinstance(value, np.generic):
            scalar = [dtypes.name_of_numpy(value.dtype), value.tobytes()]
            return msgpack.ExtType(_SCALAR, pack(scalar))
        if (row := node_types.type_of(value)) is None:
            raise InvalidRequestError(
                f"its attributes include a {type(value).__qualname__}, which cannot be shared"
            )
        return msgpack.ExtType(_LABELLED, pack([row.name, *row.split(value)], depth - 1))

    try:
        _require_depth(depth)
        packed: bytes = msgpack.packb(data, default=extension, strict_types=True)
    except ValueError as error:
        if isinstance(error, ShmTensorError):
            raise
        raise InvalidRequestError(f"its attributes cannot be shared: {error}") from None
    return packed


def unpack(packed: bytes, depth: int = MAX_DEPTH) -> Any:
    _require_depth(depth)
    hook = functools.partial(_extended, depth=depth - 1)
    return msgpack.unpackb(packed, ext_hook=hook, strict_map_key=False)


def _extended(code: int, payload: bytes, depth: int) -> Any:
    items = unpack(payload, depth)
    if code == _TUPLE:
        return tuple(items)
    if code == _SCALAR:
        dtypes.itemsize(items[0])  # refuses what no manifest could name
        return np.frombuffer(items[1], dtypes.as_numpy(items[0]))[0]
    name, plain, details = items
    return row_of(Label(name)).join(plain, details)


def _require_depth(depth: int) -> None:
    # Each level uses so much of the C stack that we would crash before Python's recursion limit.
    if depth < 0:
        raise ValueError(f"they are more than {MAX_DEPTH} levels deep")


def as_text(packed: bytes) -> str:
    """A manifest's notes, and a composite's parameters, hold text and not bytes."""
    return base64.b64encode(packed).decode()


# A tree's labels, by each value's path


def with_labels(notes: Mapping[str, str], labels: Mapping[Path, Label]) -> dict[str, str]:
    result = {key: text for key, text in notes.items() if key != _NOTE}
    if labels:
        result[_NOTE] = as_text(msgpack.packb([(path, *each) for path, each in labels.items()]))
    return result


def in_notes(notes: Mapping[str, str]) -> dict[Path, Label]:
    if _NOTE not in notes:
        return {}
    with malformed("the entry's types"):
        rows = msgpack.unpackb(base64.b64decode(notes[_NOTE]), use_list=False)
        # The format `s` fails for a name that is not text.
        return {tuple(path): Label(f"{name:s}", details) for path, name, details in rows}
