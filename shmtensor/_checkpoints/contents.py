"""What a checkpoint holds, whatever its format: a tree that says where each tensor's bytes are.

Loading fills a segment from this description, and inspection prints it.
"""

import io
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmtensor._tree.labels import Label
from shmtensor._tree.manifest import Layout, check_layout
from shmtensor._tree.nodes import Path
from shmtensor.errors import InvalidRequestError

Stream = io.RawIOBase | io.BufferedIOBase


@dataclass(frozen=True, slots=True, eq=False)
class SavedStorage:
    """The bytes that one or more tensors view, and how to read them.

    `open(offset)` gives a stream that begins that many bytes in. It is None if there is no data to
    read, as for a meta tensor.
    """

    file: str
    nbytes: int
    open: Callable[[int], Stream] | None = None
    big_endian: bool = False
    device: str = "cpu"
    seekable: bool = True


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor that views a storage, starting `offset` bytes into it.

    Two of these that compare equal are tied: they are one tensor under two names.
    """

    layout: Layout
    storage: SavedStorage
    offset: int = 0

    def __post_init__(self) -> None:
        require_possible(self.layout)


def require_possible(layout: Layout) -> None:
    """Raise ValueError if no tensor could have this layout."""
    try:
        check_layout(layout)
    except InvalidRequestError as error:
        # That error would blame the caller, but the layout came from a file. `files.blaming` turns
        # a ValueError into an error that names the file.
        raise ValueError(f"a tensor's layout is impossible: {error}") from None


class RankPiece(NamedTuple):
    """The part of a tensor that one rank saved. `corner` is where it begins in the whole."""

    corner: tuple[int, ...]
    tensor: Stored


@dataclass(frozen=True, slots=True, eq=False)
class Tiled:
    """A tensor that several contiguous pieces cover exactly."""

    layout: Layout
    pieces: list[RankPiece]


class Opaque(dict[Any, Any]):
    """An object that cannot be published, as a dict of whatever can be seen inside it.

    `inspect` shows these parts. Loading refuses the object, with an error that says what it is
    (`kind`) and what the user can do about it (`cure`).
    """

    def __init__(self, kind: str, cure: str = "", parts: Any = ()) -> None:
        super().__init__(parts)
        self.kind = kind
        self.cure = cure


class Marked:
    """A plain value that stands for one of a richer type, as a str may for a `torch.dtype`.

    It behaves as the plain value does. Only publishing looks at its `label`, which tells readers
    what type to rebuild.
    """

    label: Label


class MarkedText(Marked, str):
    pass


class MarkedTuple(Marked, tuple[Any, ...]):
    pass


class MarkedDict(Marked, dict[Any, Any]):
    pass


_MARKED: dict[type, Any] = {str: MarkedText, tuple: MarkedTuple, dict: MarkedDict}
_KEPT_DICTS = (OrderedDict, Counter, MarkedDict)


def marked(value: Any, label: Label) -> Any:
    """The value with a label on it. Only a str, a tuple or a dict can carry one."""
    if type(value) not in _MARKED:
        return value
    result = _MARKED[type(value)](value)
    result.label = label
    return result


class Member(NamedTuple):
    """A file of a checkpoint, or of its zip archive."""

    name: str
    nbytes: int
    stored_bytes: int


@dataclass
class Script:
    """The parts of a TorchScript archive other than its module."""

    constants: dict[str, Any]
    code: dict[str, str]
    extra_files: dict[str, str]


@dataclass
class Checkpoint:
    """The description of a whole source.

    The leaves of `tree` are `Stored`, `Tiled` and plain values, or real tensors if torch had to
    load the file. `files` are the files that were read, and `archive` is the contents of a zip
    file. `warnings` are for the user, about a choice that may not be what they meant.
    """

    source: str
    format: str
    tree: Any
    files: list[Member] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    archive: list[Member] = field(default_factory=list)
    script: Script | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReadRequest:
    """How to read a source. Without `loading`, no tensor data is touched."""

    loading: bool = False
    variant: str | None = None
    revision: str | None = None
    num_ranks: int | None = None
    component: object = None  # the one component of a diffusers pipeline to read, if not all


def children(node: Any) -> Any:
    """The (key, child) pairs of a container, or None for a leaf."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else None


def rebuilt(node: Any, pairs: Iterable[tuple[Any, Any]]) -> Any:
    """A container of the same kind as `node`, and with its attributes, but with these children."""
    if isinstance(node, dict):
        result = type(node)(dict(pairs)) if isinstance(node, _KEPT_DICTS) else dict(pairs)
    else:
        make = getattr(node, "_make", type(node))  # a named tuple is made from a list by `_make`
        result = make([child for _, child in pairs])
    if type(result) is type(node) and hasattr(node, "__dict__"):
        vars(result).update(vars(node))
    return result


def is_state_dict(node: Any) -> bool:
    """Whether it is an ordinary dict, and not an `Opaque` or another type that extends dict."""
    return type(node) in (dict, OrderedDict)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf of a tree, with the keys that lead to it."""
    pairs = children(node)
    if pairs is None:
        yield path, node
    else:
        for key, child in pairs:
            yield from leaves(child, (*path, key))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
