"""From the daemon's answer to a tree of zero-copy tensors."""

from collections.abc import Sequence
from typing import Any

from shmtensor import _frameworks as frameworks
from shmtensor._entries.options import Key, Viewing
from shmtensor._segments import Mode
from shmtensor._segments.attachment import Attachment
from shmtensor._session.channel import Call
from shmtensor._session.connection import Hold
from shmtensor._tree import nodes as tree
from shmtensor._tree.manifest import Manifest, Node
from shmtensor._wire.protocol import Message
from shmtensor.errors import InvalidRequestError, NotFoundError


def attach(hold: Hold, call: Call, viewing: Viewing) -> tuple[Any, Attachment]:
    """The tensors of the version that `call` leased. If that fails, the lease ends at once."""
    reply = call.reply
    unmapped: dict[int, Any] = {}
    try:
        attachment = Attachment(hold, _host_mode(viewing.mode, reply)).take_segments(call)
        unmapped = attachment.buffers.unmapped
        return _rebuild(Manifest.decode(reply["manifest"]), attachment, viewing), attachment
    except BaseException:
        hold.end()
        raise
    finally:
        call.handles.clear()
        unmapped.clear()


def _host_mode(asked: Mode | None, reply: Message) -> Mode:
    if reply["handles"] < len(reply["sizes"]):
        if asked not in (None, "shared"):
            raise InvalidRequestError(
                f"mode={asked!r} cannot be had on a GPU, whose memory every holder can write; "
                "omit mode=, and clone() what you mean to change"
            )
        return "copy_on_write"
    if asked == "shared" and not reply["writable"]:
        raise InvalidRequestError(
            "mode='shared' needs an entry made by share(); this one is an immutable snapshot"
        )
    return asked or ("shared" if reply["writable"] else "copy_on_write")


def _rebuild(manifest: Manifest, attachment: Attachment, viewing: Viewing) -> Any:
    adapter = frameworks.adapter(viewing.framework)
    root = manifest.tree if viewing.keys is None else _select(manifest.tree, viewing.keys)
    try:
        if viewing.keys is None:
            for layout in manifest.layouts:
                adapter.check(layout)
            built: Any = adapter.rebuild(manifest, range(len(manifest.view_layouts)), attachment)
        else:
            views = list({view for _, node in tree.walk(root) for view in tree.views_of(node)})
            for index in {manifest.view_layouts[view] for view in views}:
                adapter.check(manifest.layouts[index])
            built = dict(zip(views, adapter.rebuild(manifest, views, attachment), strict=True))
        return tree.unflatten(root, built, adapter.compose)
    except InvalidRequestError as error:
        raise _naming_the_tensor(error, manifest, root, viewing.framework) from None


def _naming_the_tensor(
    error: InvalidRequestError, manifest: Manifest, root: Node, framework: str
) -> InvalidRequestError:
    """Paths are too slow to carry along, so look for the culprit only after a refusal."""
    adapter = frameworks.adapter(framework)
    for path, node in tree.walk(root):
        try:
            if type(node) is not int and node[0] == "composite" and framework != "torch":
                adapter.compose(node[1], node[2], [])
            for view in tree.views_of(node):
                if isinstance(error, frameworks.ViewError) and error.view == view:
                    raise error
                adapter.check(manifest.layouts[manifest.view_layouts[view]])
        except InvalidRequestError as cause:
            return InvalidRequestError(f"cannot get {tree.format_path(path)}: {cause}")
    return error


def _select(root: Node, keys: Sequence[Key]) -> Node:
    if type(root) is int or root[0] != "dict":
        raise InvalidRequestError("keys= picks from a dict, and this entry is not one")
    children = dict(zip(root[1], root[2], strict=True))
    if missing := [key for key in keys if key not in children]:
        raise NotFoundError(
            f"the entry has no key {missing[0]!r}; its {len(children)} keys begin {root[1][:5]}"
        )
    return ("dict", keys, [children[key] for key in keys])
