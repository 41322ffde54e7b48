"""Between a user's tree of tensors and an entry: `flatten` on the way in, `view` on the way out."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, get_args

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks import Adapter, Framework
from shmtensor._os.late_imports import np
from shmtensor._segments import backends
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import MappedSegment, Mode
from shmtensor._session.holds import Grant
from shmtensor._tree import labels, nodes
from shmtensor._tree.devices import is_gpu
from shmtensor._tree.manifest import Manifest, Node
from shmtensor._wire.replies import VersionReply
from shmtensor.errors import InvalidRequestError, NotFoundError

Key = str | int

_MODES = get_args(Mode)


def flatten(tree: Any) -> nodes.Flat:
    """Take apart a tree whose tensors may be of any framework."""
    return nodes.flatten(tree, frameworks.describe)


class Viewing(NamedTuple):
    """The options of `get` that shape the tensors, and that the daemon never sees."""

    keys: tuple[Key, ...] | None = None
    framework: Framework = "torch"
    mode: Mode | None = None
    pin: bool = False

    @classmethod
    def of(
        cls, keys: Iterable[Key] | None, framework: Framework, mode: Mode | None, pin: bool = False
    ) -> Self:
        """From a caller's arguments, in which `keys` may be a single key or any iterable."""
        if keys is not None:
            keys = (keys,) if isinstance(keys, str | int) else tuple(keys)
        return cls(keys, framework, mode, pin)

    def check(self) -> None:
        """Refuse a bad option before any lease is taken. This imports the framework."""
        if self.mode is not None and self.mode not in _MODES:
            raise InvalidRequestError(
                f"unknown mode {self.mode!r}; choose from {', '.join(_MODES)}"
            )
        if self.pin:
            if self.mode not in (None, "read_only"):
                raise InvalidRequestError("pin=True gives read-only tensors; omit mode=")
            backends.of_gpus().visible()
        frameworks.adapter(self.framework)


def view(grant: Grant, viewing: Viewing) -> tuple[Any, Attachment]:
    """The leased version as a tree of zero-copy tensors. If that fails, the lease ends at once."""
    unmapped: dict[int, Any] = {}
    try:
        mode = "read_only" if viewing.pin else host_mode(viewing.mode, grant.reply)
        attachment = Attachment.of(grant, mode)
        attachment.buffers.pins = viewing.pin
        unmapped = attachment.buffers.unmapped
        return rebuild(Manifest.decode(grant.reply.manifest), attachment, viewing), attachment
    except BaseException:
        grant.hold.end()
        raise
    finally:  # close the fds that no tensor needed, even if a traceback keeps this frame
        grant.handles.clear()
        unmapped.clear()


def host_mode(asked: Mode | None, reply: VersionReply) -> Mode:
    """How to map the version's host segments. Raises if it cannot have the mode `asked` for."""
    if any(map(is_gpu, reply.devices)):
        if asked not in (None, "shared"):
            raise InvalidRequestError(
                f"mode={asked!r} cannot be had on a GPU, whose memory every holder can write; "
                "omit mode=, and clone() what you mean to change"
            )
        return "copy_on_write"
    if asked == "shared" and not reply.writable:
        raise InvalidRequestError(
            "mode='shared' needs an entry made by share(); this one is an immutable snapshot"
        )
    return asked or ("shared" if reply.writable else "copy_on_write")


def rebuild(manifest: Manifest, attachment: Attachment, viewing: Viewing) -> Any:
    """The manifest's tree, or the keys that `viewing` picks, over the attachment's memory."""
    adapter = frameworks.adapter(viewing.framework)
    root = manifest.tree if viewing.keys is None else _select(manifest.tree, viewing.keys)
    built: Any = None
    try:
        if viewing.keys is None:
            for layout in manifest.layouts:
                adapter.check(layout)
            built = adapter.rebuild(manifest, range(len(manifest.view_layouts)), attachment)
        else:
            views = list({view for _, node in nodes.walk(root) for view in nodes.views_of(node)})
            for index in {manifest.view_layouts[view] for view in views}:
                adapter.check(manifest.layouts[index])
            built = dict(zip(views, adapter.rebuild(manifest, views, attachment), strict=True))
        tree = nodes.unflatten(root, built, partial(_compose, adapter, {}))
    except InvalidRequestError as error:
        raise _naming_the_tensor(error, manifest, root, adapter, built) from None
    found = labels.in_notes(manifest.notes) if manifest.notes else None
    if not found:  # it has only plain dicts, lists and tuples
        return tree
    if viewing.keys is not None:  # some of its keys make a plain dict, whatever the whole was
        found.pop((), None)
    return nodes.with_types(tree, found, with_torch=viewing.framework == "torch")


def rebuild_alike(
    manifest: Manifest, memories: Sequence[MappedSegment], viewing: Viewing
) -> list[Any]:
    """As `rebuild` for each of these leased mappings, which all hold a tree of one manifest."""

    def attached(some: Sequence[MappedSegment]) -> Attachment:
        assert some[0].hold
        attachment = Attachment(some[0].hold, some[0].mode)
        attachment.mappings.update(enumerate(some))
        attachment.buffers.update(enumerate(map(np.asarray, some)))
        return attachment

    if viewing.keys is not None or manifest.notes or len(memories) == 1:
        return [rebuild(manifest, attached([each]), viewing) for each in memories]
    first = rebuild(manifest, attached(memories[:1]), viewing)  # it raises for them all
    adapter = frameworks.adapter(viewing.framework)
    count = len(manifest.view_layouts)
    rest = manifest.repeated(len(memories) - 1)
    built = adapter.rebuild(rest, range(len(rest.view_layouts)), attached(memories[1:]))
    compose = partial(_compose, adapter, {})
    return [first] + [
        nodes.unflatten(manifest.tree, built[index * count : (index + 1) * count], compose)
        for index in range(len(memories) - 1)
    ]


def _compose(
    adapter: Adapter, made: dict[object, Any], kind: str, params: dict[str, Any], parts: list[Any]
) -> Any:
    """Composites with the same parts and parameters were tied, and come back as one object."""
    key = (kind, *params.items(), *map(id, parts))
    if key not in made:
        made[key] = adapter.compose(kind, params, parts)
    return made[key]


def _naming_the_tensor(
    error: InvalidRequestError, manifest: Manifest, root: Node, adapter: Adapter, built: Any
) -> InvalidRequestError:
    """The same error, with the place in the tree of the tensor that caused it.

    Tracking each tensor's place would slow every `get`, so we search only once one has failed.
    """
    for path, node in nodes.walk(root):
        try:
            for view in nodes.views_of(node):
                if isinstance(error, frameworks.ViewError) and error.view == view:
                    raise error
                adapter.check(manifest.layouts[manifest.view_layouts[view]])
            if built is not None and type(node) is not int and node[0] == "composite":
                nodes.unflatten(node, built, adapter.compose)
        except InvalidRequestError as cause:
            return InvalidRequestError(f"cannot get {nodes.format_path(path)}: {cause}")
    return error


def _select(root: Node, keys: Sequence[Key]) -> Node:
    """The node of a dict that has only these of the root's keys."""
    if type(root) is int or root[0] != "dict":
        raise InvalidRequestError("keys= picks from a dict, and this entry is not one")
    children = dict(zip(root[1], root[2], strict=True))
    missing = [key for key in keys if key not in children]
    if missing:
        raise NotFoundError(
            f"the entry has no key {missing[0]!r}; its {len(children)} keys begin {root[1][:5]}"
        )
    return ("dict", keys, [children[key] for key in keys])
