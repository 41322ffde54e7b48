"""Labels, which say what class a plain value of a tree stands for. `node_types` has the classes.

A manifest's tree holds only plain values, and its labels lie beside it, in a note. So a plain tree
pays nothing for them.

A label's details are msgpack with extensions, and so are the records of `_items`. `Dialect` is what
the two have in common.
"""

import base64
import contextlib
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


class Label(NamedTuple):
    """What must be known, beside a plain value, to make the original object of it again."""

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
    row = node_types.type_of(value)
    if row is None:
        return None
    plain, details = row.split(value)
    return Labelled(plain, Label(row.name, pack(details)))


def join(plain: Any, label: Label, *, with_torch: bool = True) -> Any:
    """The reverse of `split`. The value stays plain if its label does not apply."""
    row = row_of(label)
    # A stored entry may have a label that outlived its value, when an update replaced that.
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


# msgpack with extensions


class Dialect:
    """A stored format that adds types to msgpack. Each extension's payload is msgpack again.

    Every dialect has tuples and NumPy scalars, under numbers of its own. Those numbers are in
    stored data, and so can never change. A subclass gives them, and reads its other extensions.
    """

    tuple_code: int
    scalar_code: int
    view_codes: tuple[int, ...] = ()  # extensions whose payload goes to `view`, still packed
    text_errors: str | None = None  # as `errors` in `bytes.decode`

    def extension(self, code: int, payload: object) -> msgpack.ExtType:
        """`payload` may hold only what msgpack knows, and other extensions."""
        packed = msgpack.Packer(unicode_errors=self.text_errors).pack(payload)
        return tuple.__new__(msgpack.ExtType, (code, packed))  # its own checks are slow

    def scalar(self, value: Any) -> msgpack.ExtType:
        """The extension for a NumPy scalar."""
        array = np.asarray(value)
        payload = (dtypes.name_of_numpy(array.dtype), array.tobytes())
        return self.extension(self.scalar_code, payload)

    def unpack(self, packed: bytes | memoryview, depth: int, context: Any = None) -> Any:
        """Extensions may nest `depth` deep. `context` is passed on to `view` and `rebuild`."""
        if depth < 0:
            raise ValueError(_TOO_DEEP)

        def extended(code: int, payload: bytes) -> Any:
            if code in self.view_codes:
                return self.view(code, payload, context)
            value = self.unpack(payload, depth - 1, context)
            if code == self.tuple_code:
                return tuple(value)
            if code == self.scalar_code:
                dtypes.itemsize(value[0])  # refuses what no manifest could name
                return np.frombuffer(value[1], dtypes.as_numpy(value[0]))[0]
            return self.rebuild(code, value, context)

        return msgpack.unpackb(
            packed, ext_hook=extended, strict_map_key=False, unicode_errors=self.text_errors
        )

    def view(self, code: int, payload: bytes, context: Any) -> Any:
        """The tensor that one of the `view_codes` stands for."""
        raise NotImplementedError

    def rebuild(self, code: int, value: Any, context: Any) -> Any:
        """The object that any other extension stands for, from its unpacked payload."""
        raise NotImplementedError


# Each level uses so much of the C stack that we would crash before Python's recursion limit.
_TOO_DEEP = f"the data is more than {MAX_DEPTH} levels deep"


class _Details(Dialect):
    """Data with no tensors in it, such as a label's details."""

    tuple_code = 1
    scalar_code = 2
    labelled_code = 3

    def rebuild(self, code: int, value: Any, context: None) -> Any:
        name, plain, details = value
        return row_of(Label(name)).join(plain, details)


_DETAILS = _Details()


def pack(data: object, depth: int = MAX_DEPTH) -> bytes:
    """Plain values, tuples, NumPy scalars and the classes of `node_types`, but no tensors."""

    def extension(value: Any) -> msgpack.ExtType:
        if type(value) is tuple:
            return msgpack.ExtType(_DETAILS.tuple_code, pack(list(value), depth - 1))
        if isinstance(value, np.generic):
            return _DETAILS.scalar(value)
        row = node_types.type_of(value)
        if row is None:
            raise InvalidRequestError(
                f"its attributes include a {type(value).__qualname__}, which cannot be shared"
            )
        payload = pack([row.name, *row.split(value)], depth - 1)
        return msgpack.ExtType(_DETAILS.labelled_code, payload)

    try:
        if depth < 0:
            raise ValueError(_TOO_DEEP)
        packed: bytes = msgpack.packb(data, default=extension, strict_types=True)
    except ValueError as error:
        if isinstance(error, ShmTensorError):
            raise
        raise InvalidRequestError(f"its attributes cannot be shared: {error}") from None
    return packed


def unpack(packed: bytes) -> Any:
    """The reverse of `pack`. Damaged bytes may raise anything, so call it within `malformed`."""
    return _DETAILS.unpack(packed, MAX_DEPTH)


def as_text(packed: bytes) -> str:
    """A manifest's notes, and a composite's parameters, hold text and not bytes."""
    return base64.b64encode(packed).decode()


# A tree's labels, by each value's path


def with_labels(notes: Mapping[str, str], labels: Mapping[Path, Label]) -> dict[str, str]:
    """A copy of a manifest's notes, with these labels in place of any that they had."""
    result = {key: text for key, text in notes.items() if key != _NOTE}
    if labels:
        result[_NOTE] = as_text(msgpack.packb([(path, *each) for path, each in labels.items()]))
    return result


def in_notes(notes: Mapping[str, str]) -> dict[Path, Label]:
    """The labels that `with_labels` put in a manifest's notes."""
    if _NOTE not in notes:
        return {}
    with malformed("the entry's types"):
        rows = msgpack.unpackb(base64.b64decode(notes[_NOTE]), use_list=False)
        # The format `s` fails for a name that is not text.
        return {tuple(path): Label(f"{name:s}", details) for path, name, details in rows}
