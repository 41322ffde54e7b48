"""Merge changes into a manifest's tree, and find the bytes that the rest of it still uses.

The tree is merged in two passes. The first, `_merge`, follows the changes down the old tree, and
wraps each node that it makes as `("new", node)`, since those count views in the new manifest while
the rest still count them in the old. The second, `_finish`, takes the wrappers off and renumbers
the old views. It also gives each new tensor to every place that was tied to the one it replaces.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shmtensor._tree import dtypes, labels, node_types, nodes, plan
from shmtensor._tree.leaves import Describe, Source
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest, Node
from shmtensor._tree.nodes import Flat, Path, format_path, views_of
from shmtensor.errors import InvalidRequestError

_CONTAINERS = ("dict", "list", "tuple")


class Piece(NamedTuple):
    """A range of an old segment, which becomes a storage of the new version."""

    segment: int
    offset: int
    size: int
    views: list[int]


class Noted(NamedTuple):
    """Changes to the tree, with the `notes` that the new manifest has in place of the old ones."""

    changed: Any
    notes: dict[str, str]


class _Span(NamedTuple):
    """Where a view of the old version lies."""

    start: int  # in its segment
    layout: Layout

    @property
    def stop(self) -> int:
        return self.start + self.layout.extent

    def may_overlap(self, other: "_Span") -> bool:
        # Only the addresses are compared, so offsets will do. They are shifted to avoid null.
        return plan.may_overlap(*(Source(s.layout, s.start + 64, None) for s in (self, other)))


class _Replacement(NamedTuple):
    """The `value` that the user gave at `path` in place of a tensor, and the node made of it."""

    node: Node
    value: Any
    path: Path


def _is_whole(value: Any) -> bool:
    """Whether a value replaces the old one, where a dict or a tuple would be merged into it."""
    row = node_types.type_of(value) if type(value) not in (dict, list, tuple) else None
    return row is not None and not row.merges


class Merge:
    """An old manifest with changes merged in.

    `flat` has the changed tensors, which become the first views of the new manifest. The unchanged
    ones follow them, and `pieces` lists the bytes that they need. Tell `place` where each piece
    ends up, and then call `complete`.
    """

    def __init__(self, old: Manifest, changed: Any, describe: Describe) -> None:
        changed, notes = changed if isinstance(changed, Noted) else (changed, old.notes)
        is_dict = type(old.tree) is not int and old.tree[0] == "dict"
        if is_dict and not (isinstance(changed, Mapping) or _is_whole(changed)):
            raise InvalidRequestError(
                f"the entry is a dict, so its changes must be one, not {type(changed).__name__}"
            )
        self._old = old
        self.flat = Flat(describe, notes=notes)
        self._old_labels = labels.in_notes(old.notes)
        self._replaced_paths: set[Path] = set()
        self._replaced: dict[tuple[int, ...], _Replacement] = {}  # by the old tensor's views
        self._unchanged: dict[int, int] = {}  # each old view's new index
        self._places: dict[int, tuple[int, int]] = {}  # and its new storage and offset
        self._changes: list[Node] = []
        self._tree = self._finish(self._merge(old.tree, changed, ()))
        self.flat.root = ("list", self._changes)
        # An old label lasts unless its value, or a container above that, was replaced.
        self.flat.labels |= {
            path: label
            for path, label in self._old_labels.items()
            if self._replaced_paths.isdisjoint(path[:depth] for depth in range(len(path) + 1))
        }
        self.pieces = list(self._pieces())

    # The tree

    def _merge(self, node: Node, value: Any, path: Path) -> Node:
        """The old `node` at `path`, with `value` merged into it or put in its place."""
        kind = None if type(node) is int or _is_whole(value) else node[0]
        if kind == "dict" and isinstance(value, Mapping):
            children = dict(zip(node[1], node[2], strict=True))
            for key, item in value.items():
                self._check_item(path, children, key, item)
                if type(key) in (str, int) and key in children:
                    children[key] = self._merge(children[key], item, (*path, key))
                else:
                    # As a dict of one item, so that the key is checked too.
                    _, _, (added,) = nodes.node_of({key: item}, path, self.flat)
                    children[key] = self._add(added)
            return ("dict", list(children), list(children.values()))
        if kind in ("list", "tuple"):
            items = list(node[1])
            if isinstance(value, list | tuple) and len(value) == len(items):
                named = labels.split(value) if kind == "tuple" else None
                if named:
                    self.flat.labels[path] = named.label
                    self._old_labels.pop(path, None)
                value = dict(enumerate(value))
            if isinstance(value, Mapping):
                for index, item in value.items():
                    if type(index) is not int or not -len(items) <= index < len(items):
                        raise InvalidRequestError(
                            f"cannot update {format_path((*path, index))}: that {kind} has "
                            f"{len(items)} items; pass a whole one to change its length"
                        )
                    self._check_item(path, range(len(items)), index, item)
                    items[index] = self._merge(items[index], item, (*path, index % len(items)))
                return (kind, items)
        self._replaced_paths.add(path)
        return self._replace(tuple(views_of(node)), value, path)

    def _check_item(self, path: Path, keys: Collection[Any], key: Any, item: Any) -> None:
        """Refuse a change after which readers could not rebuild the container's class."""
        label = self._old_labels.get(path)
        if label is None:
            return
        row = labels.row_of(label)
        if row.merges:
            return
        with labels.malformed(f"the {label.type} at {format_path(path)}"):
            fits = row.accepts(labels.unpack(label.details), keys, key, item)
        if not fits:
            raise InvalidRequestError(
                f"cannot update {format_path((*path, key))}: the new value would not fit into "
                f"that {label.type}; pass a whole {label.type}"
            )

    def _replace(self, views: tuple[int, ...], value: Any, path: Path) -> Node:
        """A new node in place of the one that had these views. Tied tensors must stay equal."""
        tied = self._replaced.get(views)
        if tied:
            first = nodes.flatten(tied.value, self.flat.describe).leaves
            second = nodes.flatten(value, self.flat.describe).leaves
            if tied.value is value or (
                len(first) == len(second) and all(map(plan.have_same_values, first, second))
            ):
                return ("new", tied.node)
            if second:
                raise InvalidRequestError(
                    f"{format_path(tied.path)} and {format_path(path)} are tied, and were given "
                    "different values; pass just one of them, or untie them with put()"
                )
        node = nodes.node_of(value, path, self.flat)
        if views and views_of(node):
            self._replaced[views] = _Replacement(node, value, path)
        return self._add(node)

    def _add(self, node: Node) -> Node:
        self._changes.append(node)
        return ("new", node)

    def _finish(self, node: Node) -> Node:
        """Renumber the old views, and carry each change over to the tensors tied to it."""
        if type(node) is int:
            change = self._replaced.get((node,))
            return change.node if change else self._renumber(node)
        if node[0] in _CONTAINERS:
            return (*node[:-1], list(map(self._finish, node[-1])))
        if node[0] == "composite":
            change = self._replaced.get(node[-1])
            return change.node if change else (*node[:-1], list(map(self._renumber, node[-1])))
        return node[1] if node[0] == "new" else node

    def _renumber(self, view: int) -> int:
        """The index in the new manifest of an old view that stays."""
        return self._unchanged.setdefault(view, len(self.flat.leaves) + len(self._unchanged))

    # The bytes

    def _pieces(self) -> Iterator[Piece]:
        """Each old storage that is still in use: whole, or in parts if it has lost some views."""
        old = self._old
        unchanged = self._unchanged
        living: dict[int, list[int]] = {}
        dead: dict[int, list[int]] = {}
        for view, storage in enumerate(old.view_storages):
            (living if view in unchanged else dead).setdefault(storage, []).append(view)
        living.pop(NO_STORAGE, None)
        replaced = {view: change for views, change in self._replaced.items() for view in views}
        for storage, views in living.items():
            segment = old.storage_segments[storage]
            offset = old.storage_offsets[storage]
            if storage not in dead:
                yield Piece(segment, offset, old.storage_sizes[storage], views)
                continue
            runs = list(self._runs(segment, views))
            for view in replaced.keys() & dead[storage]:
                self._refuse_overlap(view, replaced[view], runs)
            yield from runs

    def _span(self, view: int) -> _Span:
        old = self._old
        start = old.storage_offsets[old.view_storages[view]] + old.view_offsets[view]
        return _Span(start, old.layouts[old.view_layouts[view]])

    def _runs(self, segment: int, views: Sequence[int]) -> Iterator[Piece]:
        """What is left of a storage, cut at its gaps."""
        spans = {view: self._span(view) for view in views}
        widest = max(dtypes.ITEMSIZES.get(span.layout.dtype, 1) for span in spans.values())
        start = stop = 0
        run: list[int] = []
        for view, span in sorted(spans.items(), key=lambda item: item[1].start):
            if run and span.start > stop:
                yield Piece(segment, start, stop - start, run)
                run = []
            if not run:
                start = span.start - span.start % widest
            run.append(view)
            stop = max(stop, span.stop)
        yield Piece(segment, start, stop - start, run)

    def _refuse_overlap(self, view: int, change: _Replacement, runs: Sequence[Piece]) -> None:
        """A replaced view must share no element with one that stays, or the two would disagree."""
        gone = self._span(view)
        near = (run for run in runs if gone.start - run.size < run.offset < gone.stop)
        for other in (other for run in near for other in run.views):
            if gone.may_overlap(self._span(other)):
                path = next(
                    at for at, node in nodes.walk(self._old.tree) if other in views_of(node)
                )
                raise InvalidRequestError(
                    f"cannot update {format_path(change.path)} alone: {format_path(path)} is "
                    "another view of the same memory; pass both"
                )

    # The new manifest

    def place(self, piece: Piece, storage: int) -> None:
        """Note which storage of the new manifest a piece has become."""
        old = self._old
        for view in piece.views:
            offset = old.storage_offsets[old.view_storages[view]] + old.view_offsets[view]
            self._places[view] = (storage, offset - piece.offset)

    def complete(self, manifest: Manifest) -> Manifest:
        """Add the tree and the unchanged views to the manifest of the changed ones."""
        old = self._old
        table = {layout: index for index, layout in enumerate(manifest.layouts)}
        layouts = [old.view_layouts[view] for view in self._unchanged]
        renumbered = {n: table.setdefault(old.layouts[n], len(table)) for n in set(layouts)}
        places = [self._places.get(view, (NO_STORAGE, 0)) for view in self._unchanged]
        manifest.view_layouts += [renumbered[layout] for layout in layouts]
        manifest.view_storages += [storage for storage, _ in places]
        manifest.view_offsets += [offset for _, offset in places]
        manifest.tree = self._tree
        manifest.layouts = list(table)
        return manifest
