"""Between nested Python containers and a manifest's tree of nodes."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shmtensor._os.late_imports import np
from shmtensor._tree import dtypes, labels
from shmtensor._tree.labels import Label
from shmtensor._tree.labels import Path as Path
from shmtensor._tree.leaves import Composite, Deferred, Describe, Leaf, Source
from shmtensor._tree.manifest import MAX_DEPTH, Layout, Manifest, Node, check_size
from shmtensor.errors import InvalidRequestError, ShmTensorError

_CONTAINERS = (dict, list, tuple)
_LEAVES = (Source, Deferred)
_VALUES = (type(None), bool, int, float, str, bytes)
_TAG_BYTES = 7  # the least that a manifest spends on saying what kind a node is


def format_path(path: Path) -> str:
    """A place in a tree as the user would write it, such as `tree['layers'][0]`."""
    return "tree" + "".join(f"[{step!r}]" for step in path)


@dataclass
class Flat:
    """A tree taken apart. Its nodes index `leaves`, where tied tensors appear once."""

    describe: Describe
    root: Node = None
    leaves: list[Leaf] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    labels: dict[Path, Label] = field(default_factory=dict)
    # Whether each copy should lie as far into a cache line as its source does. The CPU's kernels
    # then round as they did before, to the last bit.
    keeps_alignment: bool = False
    _indexes: dict[Hashable, int] = field(default_factory=dict)
    _least_bytes: int = 0

    def count(self, nbytes: int) -> None:
        """Note a node of at least this size, so that a tree far too large is refused early."""
        self._least_bytes += _TAG_BYTES + nbytes
        check_size(self._least_bytes)

    def add(self, leaf: Leaf, path: Path) -> int:
        """Returns the leaf's index, which is that of an earlier leaf if the two are tied."""
        identity: Hashable = leaf
        if isinstance(leaf, Source):
            # Empty tensors all have the same address, which says nothing about ties.
            place = id(leaf.owner) if 0 in leaf.layout.shape else leaf.address
            identity = (place, leaf.layout, leaf.storage)
        index = self._indexes.setdefault(identity, len(self.leaves))
        if index == len(self.leaves):
            self.leaves.append(leaf)
            self.paths.append(path)
        return index

    def manifest(self, layouts: Sequence[Layout]) -> Manifest:
        """With these layouts for its leaves, which have yet to be given their storages."""
        manifest = Manifest.of_views(self.root, layouts)
        manifest.notes = labels.with_labels(self.notes, self.labels)
        return manifest


def flatten(tree: Any, describe: Describe) -> Flat:
    """Raises, naming the place in the tree, if any part of it cannot be shared."""
    flat = Flat(describe)
    flat.root = node_of(tree, (), flat)
    return flat


def node_of(value: Any, path: Path, flat: Flat) -> Node:
    """The node for the value at `path`, whose tensors are added to `flat`."""
    if type(value) in _CONTAINERS:
        return _container_node(value, path, flat)
    try:
        found = flat.describe(value)
        if isinstance(found, _LEAVES):
            return flat.add(found, path)
        if not isinstance(found, Composite):
            found = None if type(value) in _VALUES else labels.split(value)
            if found is None and not isinstance(value, Mapping | list | tuple):
                flat.count(len(value) if isinstance(value, str | bytes) else 0)
                return _value_node(value)
    except ShmTensorError as error:
        raise type(error)(f"cannot publish {format_path(path)}: {error}") from None
    if isinstance(found, Composite):
        parts = [node_of(part, path, flat) for part in found.parts]
        return ("composite", found.kind, found.params, parts)
    if found:
        flat.labels[path] = found.label
        return node_of(found.plain, path, flat)
    if isinstance(value, dict) and hasattr(value, "__missing__"):
        warnings.warn(
            f"{format_path(path)} is a {type(value).__name__}, and will come back as a dict, with "
            "no default for a missing key; convert it with dict()",
            stacklevel=1,
        )
    return _container_node(value, path, flat)


def _container_node(value: Mapping[Any, Any] | Sequence[Any], path: Path, flat: Flat) -> Node:
    if len(path) == MAX_DEPTH:
        raise InvalidRequestError(
            f"cannot publish {format_path(path[:4])}...: "
            f"the tree is more than {MAX_DEPTH} levels deep, or contains itself"
        )
    flat.count(len(value))
    if not isinstance(value, (dict, Mapping)):  # the check for a dict is far quicker
        kind = "list" if isinstance(value, list) else "tuple"
        return (kind, [node_of(item, (*path, index), flat) for index, item in enumerate(value)])
    for key in value:
        if not (is_text(key) or _is_int64(key)):
            raise InvalidRequestError(
                f"cannot publish {format_path(path)}: its key {key!r:.80} "
                "is neither Unicode text nor a 64-bit int"
            )
    return ("dict", list(value), [node_of(item, (*path, key), flat) for key, item in value.items()])


def is_text(value: object) -> bool:
    # A lone surrogate has no UTF-8 form.
    return type(value) is str and (
        value.isascii() or value == value.encode(errors="replace").decode()
    )


def _is_int64(value: object) -> bool:
    return type(value) is int and -(1 << 63) <= value < 1 << 63


def _value_node(value: object) -> Node:
    """The node for a value that is neither a tensor nor a container."""
    if isinstance(value, np.generic):
        array = np.asarray(value)
        return ("scalar", dtypes.name_of_numpy(array.dtype), array.tobytes())
    if value is None or type(value) in (bool, float, bytes) or is_text(value) or _is_int64(value):
        return ("value", value)
    if type(value) is int:
        return ("int", hex(value))
    if type(value) is str:
        raise InvalidRequestError("it is not valid Unicode text; store it as bytes")
    raise InvalidRequestError(
        f"its type is {type(value).__qualname__}, and a tree would not give it back as that; "
        "convert it to tensors, arrays, dicts, lists, tuples, None, bool, int, float, str, bytes "
        "or NumPy scalars, or leave it out"
    )


def unflatten(
    node: Node, views: Sequence[Any] | Mapping[int, Any], compose: Callable[..., Any]
) -> Any:
    """The tree that `node` describes. `compose(kind, params, parts)` joins composites."""
    if type(node) is int:
        return views[node]
    kind = node[0]
    if kind == "value":
        return node[1]
    if kind == "int":
        return int(node[1], 16)
    if kind == "scalar":
        return np.frombuffer(node[2], dtypes.as_numpy(node[1]))[0]
    items = [views[n] if type(n) is int else unflatten(n, views, compose) for n in node[-1]]
    if kind == "dict":
        return dict(zip(node[1], items, strict=True))
    if kind == "composite":
        return compose(node[1], node[2], items)
    return items if kind == "list" else tuple(items)


def keys_if_flat(node: Node, views: Sequence[int]) -> Sequence[str | int] | None:
    """The keys, if the node is a dict of just these views, in this order, as most trees are."""
    if type(node) is int or node[0] != "dict" or tuple(node[2]) != tuple(views):
        return None
    return tuple(node[1])


def with_types(tree: Any, found: Mapping[Path, Label], *, with_torch: bool) -> Any:
    """Turn each labelled value of a tree from `unflatten` into the class that it stands for."""
    below: dict[Path, set[str | int]] = defaultdict(set)  # the steps that lead to a label
    for path in found:
        for depth, step in enumerate(path[:MAX_DEPTH]):
            below[path[:depth]].add(step)

    def visit(value: Any, path: Path) -> Any:
        kind = type(value)
        if path in below and kind in _CONTAINERS:
            items = value if kind is dict else dict(enumerate(value))
            for step in below[path] & items.keys():
                items[step] = visit(items[step], (*path, step))
            value = items if kind is dict else kind(items.values())
        if path not in found:
            return value
        try:
            return labels.join(value, found[path], with_torch=with_torch)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"cannot get {format_path(path)}: {error}") from None

    return visit(tree, ())


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Each node that is not a dict, list or tuple, in order, with its place."""
    if type(node) is int or node[0] not in ("dict", "list", "tuple"):
        yield path, node
        return
    steps = node[1] if node[0] == "dict" else range(len(node[1]))
    for step, child in zip(steps, node[-1], strict=True):
        yield from walk(child, (*path, step))


def views_of(node: Node) -> Sequence[int]:
    """The views behind one of the nodes that `walk` yields."""
    if type(node) is int:
        return (node,)
    return node[3] if node[0] == "composite" else ()
