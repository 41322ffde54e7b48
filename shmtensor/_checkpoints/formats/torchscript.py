"""TorchScript archives, read without `torch.jit.load`, which may run their code."""

import re
from collections.abc import Iterator
from typing import Any

from shmtensor._checkpoints.contents import Checkpoint, Opaque, Script, Stored, leaves
from shmtensor._checkpoints.files import unreadable
from shmtensor._checkpoints.formats import torch_pickles
from shmtensor._checkpoints.formats.archives import Archive
from shmtensor._units import MIB, format_size

_MAX_EXTRA_BYTES = MIB
# The head of a module's class in the archive's code, which lists its parameters and buffers.
_MODULE = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\])?", re.M
)

# For each module class, the names of the attributes that belong in its state dict. This is None for
# an archive so old that its code does not list the buffers.
_Classes = dict[str, list[str] | None]


def read(archive: Archive, root: str, loading: bool) -> Checkpoint:
    """Describe the archive. The tree is its module or, with `loading`, the module's state dict."""

    def under(folder: str) -> dict[str, str]:
        """The members in a folder, by their paths within it."""
        prefix = f"{root}/{folder}/"
        return {n.removeprefix(prefix): n for n in archive.infos if n.startswith(prefix)}

    tree = torch_pickles.in_archive(archive, root, "data").tree
    constants = torch_pickles.in_archive(archive, root, "constants").tree
    script = Script(
        {f"c{index}": constant for index, constant in enumerate(constants)},
        {
            path: archive.read(name).decode(errors="backslashreplace")
            for path, name in under("code").items()
            if path.endswith(".py")
        },
        {path: _extra_text(archive, name) for path, name in under("extra").items()},
    )
    if loading:
        tree = dict(_state(archive.file.name, tree, "", _classes(script.code)))
        if not tree and _has_tensors(constants):
            cause = (
                "it is frozen: its weights are nameless constants, and its state_dict() is empty"
            )
            raise unreadable(archive.file.name, cause, "save it before torch.jit.freeze")
    return Checkpoint(
        archive.file.name, "TorchScript", tree, archive=archive.members(), script=script
    )


def _extra_text(archive: Archive, name: str) -> str:
    """The start of a file that was saved with `_extra_files`, as text to show."""
    text = archive.read(name, _MAX_EXTRA_BYTES).decode(errors="backslashreplace")
    rest = archive.infos[name].file_size - _MAX_EXTRA_BYTES
    return text + (f"\n... and {format_size(rest)} more" if rest > 0 else "")


def _classes(code: dict[str, str]) -> _Classes:
    """Find the module classes in the archive's code, by their full names."""
    found: _Classes = {}
    for path, text in code.items():
        for match in _MODULE.finditer(text):
            name, parameters, buffers = match.groups()
            keys = None if buffers is None else re.findall(r'"([^"]*)"', parameters + buffers)
            found[f"{path.removesuffix('.py').replace('/', '.')}.{name}"] = keys
    return found


def _state(file: str, module: Opaque, prefix: str, classes: _Classes) -> Iterator[tuple[str, Any]]:
    """The items of `state_dict()`, in its order."""
    if _has_tensors(module.get("__state__")):
        cause = f"{prefix[:-1] or 'its module'} packs its weights ({module.kind}), as only its code"
        cure = "save the state_dict() of the model before it is scripted or quantized"
        raise unreadable(file, f"{cause} can undo", cure)
    if module.kind not in classes:
        return
    keys = classes[module.kind]
    if keys is None:
        keys = [key for key, value in module.items() if isinstance(value, Stored)]
    yield from ((prefix + key, module[key]) for key in keys if module.get(key) is not None)
    for key, child in module.items():
        if isinstance(child, Opaque):
            yield from _state(file, child, f"{prefix}{key}.", classes)


def _has_tensors(tree: Any) -> bool:
    return any(isinstance(leaf, Stored) for _, leaf in leaves(tree))
