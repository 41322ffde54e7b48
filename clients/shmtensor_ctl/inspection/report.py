"""The facts that `inspect` shows. `--json` prints them as they are."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shmtensor._checkpoints.contents import (
    Checkpoint,
    Opaque,
    SavedStorage,
    Stored,
    Tiled,
    children,
    dotted,
)
from shmtensor._os.terminal import shortened
from shmtensor._tree.nodes import Path

_MAX_VALUE = 200
_MAX_KEY_LEVELS = 16


@dataclass
class Tensor:
    """One tensor. Those with the same number in `storage` view the same memory.

    `tied_to` is the name under which the very same tensor came earlier, if it did.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # bytes into its storage
    nbytes: int
    device: str
    storage: int
    tied_to: str | None


@dataclass
class Node:
    """A tensor, a plain value or a container in the tree.

    When several tensors view the same bytes, only the first counts them in its `nbytes`, so that
    the sizes add up to the memory that is really used.
    """

    name: str
    nbytes: int = 0
    kind: str | None = None
    tensor: Tensor | None = None
    value: str | None = None
    children: list["Node"] = field(default_factory=list)


@dataclass
class Memory:
    """The storages of one dtype on one device."""

    dtype: str
    device: str
    nbytes: int = 0
    num_storages: int = 0


@dataclass
class FileSize:
    """A file, or a member of a zip archive. `stored_bytes` is its size when compressed."""

    name: str
    nbytes: int
    stored_bytes: int


@dataclass
class Report:
    """All that is known of the target. `constants`, `code` and `extra_files` are TorchScript's."""

    source: str
    format: str
    nbytes: int
    num_tensors: int
    warnings: list[str]
    metadata: dict[str, Any]
    memory: list[Memory]
    tensors: list[Tensor]
    tree: Node
    constants: Node | None
    files: list[FileSize]
    archive: list[FileSize]
    code: dict[str, str]
    extra_files: dict[str, str]


def of(checkpoint: Checkpoint) -> Report:
    """Make the report of a checkpoint."""
    tally = _Tally()
    script = checkpoint.script
    tree = tally.node("", checkpoint.tree, ())
    constants = tally.node("CONSTANTS", script.constants, ("CONSTANTS",)) if script else None
    memory = sorted(tally.memory.values(), key=lambda row: -row.nbytes)
    return Report(
        source=checkpoint.source,
        format=checkpoint.format,
        nbytes=sum(row.nbytes for row in memory),
        num_tensors=len(tally.tensors),
        warnings=checkpoint.warnings,
        metadata={str(key): value for key, value in checkpoint.metadata.items()},
        memory=memory,
        tensors=tally.tensors,
        tree=tree,
        constants=constants if constants and constants.children else None,
        files=[FileSize(*member) for member in checkpoint.files],
        archive=[FileSize(*member) for member in checkpoint.archive],
        code=script.code if script else {},
        extra_files=script.extra_files if script else {},
    )


class _Tally:
    """Turns a checkpoint's tree into `Node`s, and lists the tensors and storages that it meets."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.memory: dict[tuple[str, str], Memory] = {}
        self._numbers: dict[SavedStorage, int] = {}
        self._counted: Counter[SavedStorage] = Counter()
        self._first_names: dict[Stored, str] = {}

    def node(self, name: str, value: Any, path: Path) -> Node:
        """The node for a value. A list with no tensor in it is shown as one plain value."""
        if isinstance(value, Tiled):
            value = Stored(value.layout, SavedStorage("", value.layout.extent))
        if isinstance(value, Stored):
            return self._tensor(name, value, dotted(path))
        pairs = children(value)
        if pairs is None:
            return Node(name, value=_shortened(value))
        before = len(self.tensors)
        nodes = [self.node(str(key), child, (*path, key)) for key, child in pairs]
        kind = value.kind if isinstance(value, Opaque) else None
        if not kind and len(self.tensors) == before and not (nodes and isinstance(value, dict)):
            return Node(name, value=_shortened(value))
        return _branch(name, nodes, kind)

    def _tensor(self, name: str, stored: Stored, full_name: str) -> Node:
        """The node for a tensor, which counts only bytes that no earlier tensor has counted."""
        layout = stored.layout
        storage = stored.storage
        if storage not in self._numbers:
            self._numbers[storage] = len(self._numbers)
            key = (layout.dtype, storage.device)
            row = self.memory.setdefault(key, Memory(*key))
            row.nbytes += storage.nbytes
            row.num_storages += 1
        tied_to = self._first_names.get(stored)
        self._first_names.setdefault(stored, full_name)
        own = min(layout.extent, storage.nbytes - self._counted[storage]) if tied_to is None else 0
        self._counted[storage] += own
        tensor = Tensor(
            full_name,
            layout.dtype,
            layout.shape,
            layout.strides,
            stored.offset,
            layout.extent,
            storage.device,
            self._numbers[storage],
            tied_to,
        )
        self.tensors.append(tensor)
        return Node(name, own, tensor=tensor)


def _shortened(value: object) -> str:
    try:
        text = repr(value)
    except ValueError:  # Python prints no int of more than 4300 digits
        return "(a number too long to print)"
    return shortened(text, _MAX_VALUE)


def _branch(name: str, nodes: list[Node], kind: str | None = None, level: int = 0) -> Node:
    """The node for a container. `level` is how many dots of its keys have been split so far."""
    nested = list(_as_modules(nodes, level)) if level < _MAX_KEY_LEVELS else nodes
    if all(node.name.isdecimal() and len(node.name) < 20 for node in nested):
        # Files sort their keys as text, which puts layer 10 before layer 2.
        nested.sort(key=lambda node: int(node.name))
    return Node(name, sum(node.nbytes for node in nodes), kind, children=nested)


def _as_modules(nodes: list[Node], level: int) -> Iterator[Node]:
    """A state dict's dotted keys, as the tree of modules that they come from."""
    groups: dict[tuple[str, str], list[Node]] = {}
    for node in nodes:
        groups.setdefault(node.name.partition(".")[:2], []).append(node)
    for (head, dot), group in groups.items():
        if not dot or len(group) == 1:
            yield from group
            continue
        for node in group:
            node.name = node.name.removeprefix(head + dot)
        branch = _branch(head, group, level=level + 1)
        if len(branch.children) == 1:
            (branch,) = branch.children
            branch.name = f"{head}.{branch.name}"
        yield branch
