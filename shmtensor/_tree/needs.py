"""What a module needs of a version, in a form that can be checked with no module and no framework.

`bind` finds a module's tensors in an entry with `resolve`. A module follower also tells the daemon
its `Needs`, so that a publisher can ask `why_not` before it deploys a version.
"""

import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgpack
import msgspec

from shmtensor._os.terminal import printable
from shmtensor._tree.manifest import Manifest, Node
from shmtensor._tree.patterns import BoundedSearch
from shmtensor._units import MIB

EXTRA_STATE = "_extra_state"  # the last part of the key, as in torch's state dicts
CHECKPOINTED = "_checkpoint_wrapped_module"
WRAPPED = ("_orig_mod", CHECKPOINTED)  # the names under which torch's wrappers keep their module

NOT_FLAT = "the entry is not a flat dict of tensors; publish it with put_module()"
_LACKING = (
    "the entry lacks {} (if it is this model's checkpoint, load that, and publish the model "
    "with put_module)"
)
_MAX_NAMED = 5
_MAX_NEEDS_BYTES = 64 * MIB  # twice the largest manifest
_FEW = msgspec.Meta(max_length=4096)


class TensorForm(NamedTuple):
    """A tensor, without its values. None stands for what is not known."""

    dtype: str | None
    shape: tuple[int, ...] | None
    identity: object = None  # equal for tensors that are tied


class Need(NamedTuple):
    """One of a module's parameters or buffers."""

    dtype: str
    shape: tuple[int, ...]
    tie: int  # the same for the names of one tensor, of which an entry needs only one
    place: int  # the same for the names of one attribute, which can take only one tensor
    is_optional: bool = False  # a buffer that checkpoints leave out, and the module has values for


class Needs(NamedTuple):
    """A whole module's."""

    tensors: Mapping[str, Need]
    states: tuple[str, ...] = ()  # the keys of its extra state
    prefixes: Annotated[tuple[tuple[str, str], ...], _FEW] = ()  # of a key, and of its name
    ignored: Annotated[tuple[str, ...], _FEW] = ()  # patterns of the keys that the model drops
    private: Mapping[str, str] = {}  # the digests of the weights that `keep_private` left out

    def encode(self) -> bytes:
        return zlib.compress(msgpack.packb(self))

    @classmethod
    def decode(cls, packed: bytes) -> "Needs":
        """They may be another user's, so their size and their types are checked."""
        unpacked = zlib.decompressobj().decompress(packed, _MAX_NEEDS_BYTES)
        return msgspec.msgpack.decode(unpacked, type=cls)


class Resolved(NamedTuple):
    """Where a module's tensors and extra state are in an entry."""

    keys: dict[str, Any]  # by the module's names. An optional buffer may have none.
    problems: dict[str, list[str]]  # for `explain`


def resolve(
    needs: Needs, keys: Collection[Any], search: Callable[[str, str], object] = re.search
) -> Resolved:
    """Pair the module's names with an entry's keys, which may be those of a saved checkpoint."""
    wanted = dict.fromkeys([*needs.tensors, *needs.states])
    found = {key: key for key in keys if key in wanted}
    surplus = []
    for key in [key for key in keys if key not in wanted]:
        name = next((each for each in _spellings(needs, str(key)) if each in wanted), None)
        if name is None:
            if not any(search(pattern, str(key)) for pattern in needs.ignored):
                surplus.append(str(key))
        elif found.setdefault(name, key) != key:  # it has two spellings, and we cannot choose
            surplus.append(str(key))
    tied = {need.tie: found[name] for name, need in needs.tensors.items() if name in found}
    lacking = []
    for name, need in needs.tensors.items():
        if need.tie in tied:
            found.setdefault(name, tied[need.tie])
        elif not need.is_optional:
            lacking.append(name)
    lacking += [name for name in needs.states if name not in found]
    return Resolved(found, {_LACKING: lacking, "the module lacks {}": surplus})


def _spellings(needs: Needs, key: str) -> Iterator[str]:
    name = unwrapped_name(key)
    yield name
    for old, new in needs.prefixes:
        if name.startswith(old):
            yield new + name.removeprefix(old)


def unwrapped_name(name: str) -> str:
    """A tensor's name without what torch.compile and checkpoint wrappers have put into it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def is_extra_state(key: object) -> bool:
    return str(key).rpartition(".")[2] == EXTRA_STATE


def differences(needs: Needs, forms: Mapping[str, TensorForm]) -> dict[str, str]:
    """Why a tensor cannot take its place in the module, for each name where it cannot."""
    found = {}
    first_names: dict[int, str] = {}
    for name, need in needs.tensors.items():
        if name not in forms:
            continue
        dtype, shape, identity = forms[name]
        first = first_names.setdefault(need.place, name)
        if forms[first].identity != identity:
            found[name] = f"the same module as {first}, but another tensor in the entry"
        elif shape not in (None, need.shape):
            found[name] = f"{need.shape} in the module, {shape} in the entry"
        elif dtype not in (None, need.dtype) and not ("float" in need.dtype and "float" in dtype):
            found[name] = f"{need.dtype} in the module, {dtype} in the entry"
    return found


def unfollowable(needs: Needs, manifest: Manifest) -> str | None:
    """Why a follower refuses a version that `bind` would take."""
    forms = _forms(manifest) or {}
    for name, key in resolve(needs._replace(ignored=()), forms).keys.items():
        need = needs.tensors.get(name)
        # A server's inputs would no longer match the weights, and all its requests would fail.
        if need and not need.is_optional and forms[key].dtype not in (None, need.dtype):
            return f"{name} was {need.dtype} and is now {forms[key].dtype}; publish it with dtype="
    # The model would compute with its old private weights beside the new shared ones.
    for name, digest in json.loads(manifest.notes.get("private", "{}")).items():
        if needs.private.get(name, digest) != digest:
            return (
                f"the publisher has changed {name}, which each process keeps privately; "
                "load the model again, and follow it anew"
            )
    return None


def why_not(needs: Needs, manifest: Manifest) -> str | None:
    """Why a follower with these needs could not bind this version. None if nothing shows that."""
    forms = _forms(manifest)
    if forms is None:
        return NOT_FLAT
    keys, problems = resolve(needs, forms, BoundedSearch())
    differing = differences(needs, {name: forms[key] for name, key in keys.items()})
    return explain(problems | as_problem(differing)) or unfollowable(needs, manifest)


def _forms(manifest: Manifest) -> dict[Any, TensorForm] | None:
    """By key. None unless the tree is a dict of tensors and extra state."""
    tree = manifest.tree
    if type(tree) is int or tree[0] != "dict":
        return None
    forms = {}
    for key, node in zip(tree[1], tree[2], strict=True):
        form = TensorForm(None, None) if is_extra_state(key) else _form(manifest, node)
        if form is None:
            return None
        forms[key] = form
    # torchao saves a quantized weight in pieces, under other keys, and lists the weights' names.
    listed = json.loads(manifest.notes.get("torchao", "{}")).get("tensor_names")
    if listed:
        return {name: forms.get(name, TensorForm(None, None)) for name in json.loads(listed)}
    return forms


def _form(manifest: Manifest, node: Node) -> TensorForm | None:
    if type(node) is int:
        layout = manifest.layouts[manifest.view_layouts[node]]
        return TensorForm(layout.dtype, tuple(layout.shape), node)
    if node[0] != "composite":
        return None
    shape = node[2].get("shape")
    return TensorForm(node[2].get("dtype"), None if shape is None else tuple(shape), tuple(node[3]))


def as_problem(differing: Mapping[str, str]) -> dict[str, list[str]]:
    """The result of `differences`, for `explain`."""
    return {"they differ in {}": [f"{name} ({why})" for name, why in differing.items()]}


def explain(problems: Mapping[str, list[str]]) -> str | None:
    """One message for all problems. Each is a text, with the names that it concerns."""
    found = [text.format(listing(names)) for text, names in problems.items() if names]
    return "; ".join(found) or None


def listing(names: list[str]) -> str:
    """The first few names, for an error message."""
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return printable(", ".join(names[:_MAX_NAMED])) + more
