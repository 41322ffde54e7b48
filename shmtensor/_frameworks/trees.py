"""Between a user's tree of tensors and an entry: `flatten` on the way in, `view` on the way out."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self, get_args

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks import Adapter, Framework
from shmtensor._os.late_imports import np
from shmtensor._segments import backends
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import MappedSegment, Mode
from shmtensor._session.holds import Grant
from shmtensor._tree import labels, nodes
from shmtensor._tree.manifest import Manifest, Node
from shmtensor._units import KIB
from shmtensor._wire.replies import VersionReply
from shmtensor.errors import InvalidRequestError, NotFoundError

Key = str | int

_MODES = get_args(Mode)
_REMEMBERED_BYTES = 64 * KIB  # the largest manifest whose blueprint is kept for other versions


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
    on_gpus: dict[int, Any] = {}
    try:
        if grant.reply.writable and viewing.framework == "jax":
            raise InvalidRequestError(
                "JAX assumes that an array never changes, and any holder can write to an entry "
                "made by share(); get it with framework='numpy' and copy it with jnp.array(), or "
                "publish it with put()"
            )
        mode = "read_only" if viewing.pin else host_mode(viewing.mode, grant.reply)
        attachment = Attachment.of(grant, mode)
        attachment.buffers.pins = viewing.pin
        unmapped = attachment.buffers.unmapped
        on_gpus = attachment.opened
        return prepare(grant.reply.manifest, viewing).build(attachment), attachment
    except BaseException:
        if not on_gpus:  # memory that is open there needs its lease, which ends when it is closed
            grant.hold.end()
        raise
    finally:  # close the fds that no tensor needed, even if a traceback keeps this frame
        grant.handles.clear()
        unmapped.clear()


def host_mode(asked: Mode | None, reply: VersionReply) -> Mode:
    """How to map the version's host segments. Raises if it cannot have the mode `asked` for."""
    if "cuda_ipc" in reply.kinds:
        if asked not in (None, "shared"):
            raise InvalidRequestError(
                f"mode={asked!r} cannot be had under cuda_ipc, whose memory every holder can "
                "write; omit mode=, and clone() what you mean to change"
            )
        return "copy_on_write"
    if "cuda_vmm" in reply.kinds and asked not in (None, "read_only"):
        raise InvalidRequestError(
            f"mode={asked!r} cannot be had on a GPU, where tensors are read-only; omit mode=, and "
            'clone() what you mean to change, or publish with strategy="cuda_ipc" so that every '
            "holder sees a write"
        )
    if asked == "shared" and not reply.writable:
        raise InvalidRequestError(
            "mode='shared' needs an entry made by share(); this one is an immutable snapshot"
        )
    return asked or ("shared" if reply.writable else "copy_on_write")


class Blueprint:
    """A manifest's tree, or some of its keys, checked for one framework and ready to be built.

    It never changes, and holds no memory or lease. So it can be kept, used by many threads at
    once, and built over any version that has this manifest.
    """

    def __init__(
        self, manifest: Manifest, framework: Framework, keys: Sequence[Key] | None = None
    ) -> None:
        self._manifest = manifest
        self._adapter = frameworks.adapter(framework)
        self._with_torch = framework == "torch"
        self._root = manifest.tree
        self._picked = None  # the views that `keys` need
        views: Sequence[int] = range(len(manifest.view_layouts))
        layouts = manifest.layouts
        if keys is not None:
            self._root = _select(manifest.tree, keys)
            views = list({v for _, node in nodes.walk(self._root) for v in nodes.views_of(node)})
            layouts = [layouts[index] for index in {manifest.view_layouts[view] for view in views}]
            self._picked = views
        try:
            for layout in layouts:
                self._adapter.check(layout)
        except InvalidRequestError as error:
            raise _naming_the_tensor(error, manifest, self._root, self._adapter, None) from None
        self._build_tensors = self._adapter.prepare(manifest, views)
        self._flat_keys = nodes.keys_if_flat(self._root, views)
        self._labels = labels.in_notes(manifest.notes)
        if keys is not None:  # some of its keys make a plain dict, whatever the whole was
            self._labels.pop((), None)

    def build(self, attachment: Attachment) -> Any:
        """A new tree over the attachment's memory. No two share an object that can be changed."""
        built: Any = None
        try:
            built = self._build_tensors(attachment)
            if self._flat_keys is not None:
                tree = dict(zip(self._flat_keys, built))  # noqa: B905 (a keyword slows the call)
            else:
                if self._picked is not None:
                    built = dict(zip(self._picked, built, strict=True))
                tree = nodes.unflatten(self._root, built, partial(_compose, self._adapter, {}))
        except InvalidRequestError as error:
            named = _naming_the_tensor(error, self._manifest, self._root, self._adapter, built)
            raise named from None
        if not self._labels:  # it has only plain dicts, lists and tuples
            return tree
        return nodes.with_types(tree, self._labels, with_torch=self._with_torch)


def prepare(packed: bytes, viewing: Viewing) -> Blueprint:
    """The blueprint of a stored manifest, for the framework and the keys that `viewing` names."""
    if viewing.keys is None and len(packed) <= _REMEMBERED_BYTES:
        return _remembered(packed, viewing.framework)
    return Blueprint(Manifest.decode(packed), viewing.framework, viewing.keys)


@lru_cache(32)
def _remembered(packed: bytes, framework: Framework) -> Blueprint:
    """An entry's versions tend to differ only in their tensors' values, and share a manifest."""
    return Blueprint(Manifest.decode(packed), framework)


def rebuild(manifest: Manifest, attachment: Attachment, viewing: Viewing) -> Any:
    """The manifest's tree, or the keys that `viewing` picks, over the attachment's memory."""
    return Blueprint(manifest, viewing.framework, viewing.keys).build(attachment)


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

    blueprint = Blueprint(manifest, viewing.framework, viewing.keys)
    if viewing.keys is not None or manifest.notes or len(memories) == 1:
        return [blueprint.build(attached([each])) for each in memories]
    first = blueprint.build(attached(memories[:1]))  # it raises for them all
    adapter = frameworks.adapter(viewing.framework)
    count = len(manifest.view_layouts)
    rest = manifest.repeated(len(memories) - 1)
    built = adapter.prepare(rest, range(len(rest.view_layouts)))(attached(memories[1:]))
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
