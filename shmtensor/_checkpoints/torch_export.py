"""Write a whole tree as `torch.save` would, in a form that `weights_only=True` accepts."""

import codecs
import json
import zipfile
from collections import defaultdict
from typing import Any, BinaryIO, NoReturn

import numpy as np
import torch

from shmtensor._checkpoints.contents import children, rebuilt
from shmtensor._checkpoints.formats.torch_save import NOTES
from shmtensor._tree import allowed, labels, node_types
from shmtensor._tree.labels import Label
from shmtensor._tree.nodes import Path, format_path
from shmtensor.errors import CheckpointError

_MAX_INT_BITS = 2039  # pickle saves a longer int with an opcode that `weights_only=True` lacks


class TorchFile:
    """A tree that is ready to be saved.

    Making one checks the tree, so that nothing is written for one that cannot be saved.
    """

    def __init__(self, name: str, tree: Any, metadata: dict[str, str]) -> None:
        self._name = name
        self._metadata = metadata
        self._labels: dict[Path, Label] = {}
        self._dtypes: dict[int, torch.dtype] = {}  # by the address of a storage
        self._tree = self._loadable(tree, ())

    def write(self, stream: BinaryIO) -> None:
        """Save the tree, and then add a member with our notes, which torch ignores."""
        torch.save(self._tree, stream)
        with zipfile.ZipFile(stream, "a") as archive:
            root = archive.namelist()[0].partition("/")[0]
            notes = {"metadata": self._metadata, **labels.with_labels({}, self._labels)}
            archive.writestr(f"{root}/{NOTES}", json.dumps(notes))

    def _loadable(self, value: Any, path: Path) -> Any:
        """The tree under `value`, in only the types that `weights_only=True` accepts."""
        split = labels.split(value) if _only_we_rebuild(value) else None
        if split:
            value = split.plain
            self._labels[path] = split.label
        elif node_types.TABLE["dataclass"].matches(value):
            return self._loadable_dataclass(value, path)
        pairs = children(value)
        if pairs is not None:
            return rebuilt(
                value, [(key, self._loadable(item, (*path, key))) for key, item in pairs]
            )
        if isinstance(value, np.generic):
            # A datetime, a timedelta, or a number that is wider than Python's.
            if value.dtype.kind in "Mm" or isinstance(value.item(), np.generic):
                self._refuse(value, path)
            value = value.item()
        is_too_long = type(value) is int and value.bit_length() > _MAX_INT_BITS
        if is_too_long or isinstance(value, torch.memory_format):
            self._refuse(value, path)
        if type(value) is torch.Tensor and value.layout == torch.strided:
            # torch cannot save one storage under two dtypes.
            address = value.untyped_storage().data_ptr()
            if self._dtypes.setdefault(address, value.dtype) != value.dtype:
                return value.clone()
        return _NoBytes() if type(value) is bytes and not value else value

    def _loadable_dataclass(self, value: Any, path: Path) -> Any:
        """torch rebuilds it whole, so a label could not be put back on one of its fields."""
        split = labels.split(value)
        assert split
        count = len(self._labels)
        fields = self._loadable(split.plain, path)
        if len(self._labels) > count:
            inner, label = self._labels.popitem()
            raise CheckpointError(
                f"cannot export {self._name!r}: {format_path(inner)} is a {label.type} inside a "
                "dataclass, which torch.load refuses; publish it as a plain dict or tuple"
            )
        return labels.join(fields, split.label)

    def _refuse(self, value: object, path: Path) -> NoReturn:
        raise CheckpointError(
            f"cannot export {self._name!r}: {format_path(path)} is of type {type(value).__name__}, "
            "with a value that torch.load refuses; publish it as a smaller number or as text"
        )


class _NoBytes:
    """Pickles as empty bytes, which pickle itself saves as a call that torch refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return codecs.encode, ("", "latin1")


def _only_we_rebuild(value: object) -> bool:
    """Whether `torch.load` would refuse the value's type.

    Such a value is saved as a plain one, with a label by which `put_checkpoint` restores it.
    """
    kind = type(value)
    if allowed.is_named_tuple(kind):
        return allowed.find(allowed.name_of(kind)) is not kind
    return kind is defaultdict or node_types.TABLE["TensorDict"].matches(value)
