"""What a checkpoint holds, whatever its format: a tree that says where each tensor's bytes are.

Loading fills a segment from this description, and inspection prints it.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmtensor._tree.manifest import Layout, check_layout
from shmtensor._tree.nodes import Path
from shmtensor.errors import InvalidRequestError

Stream = io.RawIOBase | io.BufferedIOBase


@dataclass(frozen=True, slots=True, eq=False)
class SavedStorage:
    """A run of bytes. `open(offset)` gives a stream that begins that far into it."""

    file: str
    nbytes: int
    open: Callable[[int], Stream] | None = None
    big_endian: bool = False
    device: str = "cpu"
    seekable: bool = True


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor that views a storage from the byte `offset`. Equal ones are tied."""

    layout: Layout
    storage: SavedStorage
    offset: int = 0

    def __post_init__(self) -> None:
        require_possible(self.layout)


def require_possible(layout: Layout) -> None:
    try:
        check_layout(layout)
    except InvalidRequestError as error:  # the fault is the file's, not the caller's
        raise ValueError(f"a tensor's layout is impossible: {error}") from None


class RankPiece(NamedTuple):
    corner: tuple[int, ...]
    tensor: Stored


@dataclass(frozen=True, slots=True, eq=False)
class Tiled:
    """A tensor that several contiguous pieces cover exactly."""

    layout: Layout
    pieces: list[RankPiece]


class Opaque(dict[Any, Any]):
    """An object that no tree can hold, as a dict of whatever can be seen inside it."""

    def __init__(self, kind: str, cure: str = "", parts: Any = ()) -> None:
        super().__init__(parts)
        self.kind, self.cure = kind, cure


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
    component: object = None  # of a pipeline, if only that one is wanted


def children(node: Any) -> Any:
    """The (key, child) pairs of a container, or None for a leaf."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else None


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (pairs := children(node)) is None:
        yield path, node
    else:
        for key, child in pairs:
            yield from leaves(child, (*path, key))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
