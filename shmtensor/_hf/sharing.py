"""Answer one `from_pretrained` with a model whose weights are shared.

As a rule only the first caller loads. The entry's name stands for the model and the arguments, and
its fingerprint for the files. Every caller builds a skeleton, and binds that.

Some models cannot be built from their config alone. Then each caller loads, in turn, and swaps its
weights for those of an entry whose fingerprint stands for the weights themselves.
"""

import contextlib
import hashlib
import importlib
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from shmtensor._entries import publish
from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import device_name, terms_of
from shmtensor._frameworks import trees
from shmtensor._frameworks.torch import tensors
from shmtensor._frameworks.trees import Viewing
from shmtensor._hf import arguments, revisions
from shmtensor._hf.interception import Load
from shmtensor._models import weights
from shmtensor._models.torch import modules, skeletons
from shmtensor._session.holds import Grant
from shmtensor._tree.devices import ALIGNMENT, is_gpu
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor.client import Client
from shmtensor.errors import InvalidRequestError, NotFoundError

IDLE_TTL = 3600.0


class Blueprint(Protocol):
    """A model's config, as its library resolves it for one load."""

    def identity(self) -> object:
        """All in the config and its arguments that may change the weights."""

    def notes(self, model: Any) -> dict[str, str] | None:
        """What the next two need to know of a loaded model. None if they cannot rebuild it."""

    def skeleton(self, notes: dict[str, str]) -> Any:
        """Build the model from its config. This is called under `empty_parameters`."""

    def finish(self, model: Any, notes: dict[str, str]) -> None:
        """The last steps of a load, for a skeleton that has been bound."""


@dataclass
class Destination:
    """Where shared weights go."""

    client: Client
    entry: str | None = None  # the name that the caller chose, if any
    device: object = None
    put: dict[str, Any] = field(default_factory=lambda: {"idle_ttl": IDLE_TTL})
    may_be_on_gpu: bool = True

    def get_or_build(
        self,
        name: str,
        metadata: dict[str, Any],
        fingerprint: str,
        build: Callable[[Draft], object],
    ) -> Grant:
        """Lease the deployed version, or the one with this fingerprint, which one caller builds."""
        is_cache = self.put["idle_ttl"] is not None
        terms = terms_of(name, metadata, device=self.device, evictable=is_cache, **self.put)
        terms.is_derived = True
        return publish.get_or_build(self.client.connection, terms, build, fingerprint)


class _NotRebuildable(Exception):
    """A skeleton would differ from the loaded model, so this caller must load for itself."""


class SharedLoad:
    """One load, on its way to a model with shared weights.

    With `as_if_private`, the program must not be able to tell this from a load of its own. Then
    weights that the checkpoint lacks, such as a new head's, get this process's random values.
    """

    def __init__(self, load: Load, to: Destination, *, as_if_private: bool = False) -> None:
        if load.source is None:
            raise arguments.refusal("state_dict", "only the first caller loads")
        load, device = arguments.checked(load._replace(source=os.fspath(load.source)))
        self._load = load
        self._to = to
        self._as_if_private = as_if_private
        to.device = device if to.device is None else to.device
        self._library = importlib.import_module(f"{__package__}.{load.library}_models")
        self._is_local = os.path.exists(load.source)
        self._origin = os.path.realpath(load.source) if self._is_local else load.source
        self.loaded: Any = None  # the model, once this process has loaded it itself
        self._random: set[str] = set()  # the names of its weights that no file gave

    def model(self) -> Any:
        """Bind a skeleton if that gives the same model. Else load, and swap the weights."""
        load = self._load
        if self._as_if_private and torch.get_default_device().type == "meta":
            return load.run()  # it has no weights to share
        if self._as_if_private and torch.get_default_device().type != "cpu":
            raise InvalidRequestError("torch's default device is not the CPU; pass device_map=")
        if self._as_if_private and self._on_gpu() and not self._to.may_be_on_gpu:
            raise InvalidRequestError(
                "on a GPU, a write to a shared weight would reach every process; if this program "
                "makes none, use 'shmtensor-ctl run --gpu', or shmtensor.hf.patch(gpu=True)"
            )
        # Another program's class may have the same name as this one's, and other code.
        package = load.model_class.__module__.partition(".")[0].removesuffix("_modules")
        is_unknown = self._as_if_private and package != load.library
        if not (self._library.needs_own_load(load) or is_unknown or load.positional):
            with contextlib.suppress(_NotRebuildable):
                return self._from_skeleton()
        label = label_of(self._origin, load.model_class)
        with publish.one_at_a_time(self._to.client.connection, label, None):
            if self.loaded is None:
                self._load_privately()
            own = self._random if self._as_if_private else ()
            swap_weights(self.loaded, label, self._to, own, same_alignment=self._as_if_private)
        return self.loaded.to(self._to.device) if self._on_gpu() else self.loaded

    def _on_gpu(self) -> bool:
        return is_gpu(device_name(self._to.device))

    def _load_privately(self) -> bool:
        """Run the real load. Returns whether it has drawn random numbers."""
        before = torch.get_rng_state()
        with skeletons.empty_parameters(False):
            self.loaded, report = self._load.run(output_loading_info=True)
        mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
        self._random = {*report["missing_keys"], *mismatched}
        return not torch.equal(before, torch.get_rng_state())

    def _from_skeleton(self) -> Any:
        """The usual way, in which only the first caller loads. May raise `_NotRebuildable`."""
        model_class = self._load.model_class
        files = self._files()
        stamp = revisions.stamp(files)
        revision = ""
        if not self._is_local:
            revision = revisions.commit_of(self._library.fetch(self._load), self._origin)
            self._load.kwargs["revision"] = revision  # so that every file is of this commit
        blueprint: Blueprint = self._library.blueprint(self._load)
        identity = self._identity(blueprint)
        name = self._to.entry or self._default_name(identity)
        metadata: dict[str, Any] = {"source": self._origin}
        if self._is_local:
            revision = self._known_contents(name, stamp) or revisions.contents(files)
            metadata["files"] = [stamp, revision]
        if "_modules." in model_class.__module__:  # remote code, in a module named for its commit
            revision += f" {revisions.digest(model_class.__module__)}"

        def build(draft: Draft) -> None:
            is_random = self._load_privately()
            notes = blueprint.notes(self.loaded)
            changed = revisions.stamp(self._files()) != stamp
            if notes is None or changed or (is_random and self._as_if_private):
                raise _NotRebuildable
            flat = weights.flatten(self.loaded, dtype=None, keep_private=False)
            flat.keeps_alignment = self._as_if_private
            flat.notes |= notes | ({"random": ""} if is_random else {})
            if _draws(lambda: weights.from_skeleton(lambda: blueprint.skeleton(notes), notes)):
                flat.notes["skeleton draws"] = ""
            draft.write(flat, stay_leased=True)

        fingerprint = f"{revision} {identity}" if self._to.entry else revision
        grant = self._to.get_or_build(name, metadata, fingerprint, build)
        notes = weights.notes_of(grant)
        is_deployed = grant.entry().origin == "deployed"
        if is_deployed:
            notes = self._notes_of_deploy(name, grant)
        if "random" in notes and self._as_if_private:
            grant.hold.end()
            raise _NotRebuildable
        self.loaded = None
        # Putting the generator back also undoes other threads' draws, so do it only if need be.
        with torch.random.fork_rng(devices=[], enabled="skeleton draws" in notes):
            model = weights.from_skeleton(lambda: blueprint.skeleton(notes), notes)
        computed = skeletons.computed_buffers(model) if self._as_if_private else {}
        weights.bind(name, model, grant, Viewing(), keep_private=False)
        bound = modules.named_tensors(model) if computed else {}
        if not all(
            torch.equal(own.to(bound[key].dtype), bound[key]) for key, own in computed.items()
        ):
            raise _NotRebuildable  # this program, or the one that published, has patched the model
        blueprint.finish(model, notes)
        return model.eval() if is_deployed else model  # its publisher may have been a trainer

    def _notes_of_deploy(self, name: str, grant: Grant) -> dict[str, str]:
        """A deployed version need not have come from `from_pretrained`, nor have its notes."""
        notes = weights.notes_of(grant) | {"skeleton draws": ""}
        if "quantized" not in notes:
            if self._load.kwargs.get("quantization_config") is not None:
                raise _other_deploy(name, grant, "is not quantized by quantization_config=")
            notes["dtype"] = _main_dtype(_layouts_of(grant))
        asked = arguments.dtype_of(self._load)
        if isinstance(asked, torch.dtype) and tensors.dtype_name(asked) != notes["dtype"]:
            raise _other_deploy(name, grant, f"is in {notes['dtype']}, and not {asked}")
        return notes

    def _files(self) -> list[Path]:
        """The local files that the load may read. There are none for a model on the hub."""
        if not self._is_local:
            return []
        path = Path(self._origin, self._load.kwargs.get("subfolder", ""))
        gguf = str(self._load.kwargs.get("gguf_file"))
        named = [file for file in (path, path / gguf, Path(gguf)) if file.is_file()]
        return named + revisions.files_of(path)

    def _known_contents(self, name: str, stamp: str) -> str | None:
        """The entry remembers the files' digest, so that they need not be read again."""
        with contextlib.suppress(NotFoundError):
            match self._to.client.info(name).metadata.get("files"):
                case [str(known), str(contents)] if known == stamp:
                    return contents
        return None

    def _identity(self, blueprint: Blueprint) -> str:
        """A hash of all but the files that decides the weights. Callers share if it is equal."""

        def plain(value: Any) -> object:
            if isinstance(value, torch.dtype):
                return str(value)
            if hasattr(value, "to_dict"):
                return value.to_dict()
            raise InvalidRequestError(
                f"cannot tell whether two callers mean the same by {value!r:.80}; "
                "load the model yourself, and use Client.get_or_create_module()"
            )

        load = self._load
        module = self._load.model_class.__module__
        described = [
            *(self._origin, "" if "_modules." in module else module, load.model_class.__qualname__),
            *(self._library.VERSION, self._on_gpu() and device_name(self._to.device)),
            *(arguments.choice_of_weights(load), blueprint.identity(), self._as_if_private),
        ]
        return revisions.digest(json.dumps(described, sort_keys=True, default=plain))

    def _default_name(self, identity: str) -> str:
        dtype = arguments.dtype_of(self._load)
        shown = f":{str(dtype).removeprefix('torch.')}" if isinstance(dtype, torch.dtype) else ""
        return f"{label_of(self._origin, self._load.model_class)}{shown}:{identity[:8]}"


def _layouts_of(grant: Grant) -> list[Layout]:
    manifest = Manifest.decode(grant.reply.manifest)
    return [manifest.layouts[index] for index in manifest.view_layouts]


def _main_dtype(layouts: Iterable[Layout]) -> str:
    """That of most floating values. A model may keep some buffers and layers in a wider one."""
    counts = Counter({"float32": 0})
    for layout in layouts:
        if "float" in layout.dtype:
            counts[layout.dtype] += math.prod(layout.shape)
    return counts.most_common(1)[0][0]


def _other_deploy(name: str, grant: Grant, difference: str) -> InvalidRequestError:
    """End the lease on a deployed version that is not what the caller asked for, and say so."""
    grant.handles.clear()
    grant.hold.end()
    return InvalidRequestError(
        f"the version that was deployed to {name!r} {difference}, and a load does not undo a "
        "deploy; ask for the model as it was deployed, or use another entry="
    )


def _draws(work: Callable[[], object]) -> bool:
    """Whether it takes random numbers. They are given back."""
    before = torch.get_rng_state()
    work()
    drew = not torch.equal(before, torch.get_rng_state())
    if drew:
        torch.set_rng_state(before)
    return drew


def label_of(origin: str, model_class: type) -> str:
    """The readable start of an entry's name."""
    readable = f"{origin.lstrip('/')[-120:]}:{model_class.__name__[:80]}"
    return f"hf/{''.join(filter(str.isprintable, readable))}"


def swap_weights(
    model: Any, label: str, to: Destination, own: Collection[str], *, same_alignment: bool = False
) -> None:
    """Share all but a loaded model's `own` tensors with the processes that have the same.

    With `same_alignment`, each tensor is as aligned in the entry as it is now, since a CPU's
    kernels may round differently at another alignment.
    """
    modules.refuse_repacked(model)
    named = modules.named_tensors(model)
    own_ids = {id(named[name]) for name in own if name in named}
    own = {name for name, tensor in named.items() if id(tensor) in own_ids}  # with their ties
    flat = trees.flatten({name: tensor for name, tensor in named.items() if name not in own})
    flat.keeps_alignment = same_alignment
    digest = hashlib.sha256(ascii((flat.root, flat.notes, device_name(to.device))).encode())
    for leaf in flat.leaves:
        assert isinstance(leaf, Source)
        digest.update(ascii((leaf.layout, same_alignment * leaf.address % ALIGNMENT)).encode())
        digest.update(tensors.dense_bytes(leaf.owner)[1].data)
    fingerprint = digest.hexdigest()
    name = to.entry or f"{label}:{fingerprint[:8]}"
    grant = to.get_or_build(
        name, {}, fingerprint, lambda draft: draft.write(flat, stay_leased=True)
    )
    if grant.entry().origin == "deployed":
        found = _main_dtype(_layouts_of(grant))
        loaded = _main_dtype(leaf.layout for leaf in flat.leaves)
        if found != loaded:
            raise _other_deploy(name, grant, f"is in {found}, and not {loaded}")
    weights.bind(name, model, grant, Viewing(), keep_private=False, own=own)
