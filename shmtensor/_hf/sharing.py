"""Answer one `from_pretrained` with a model whose weights are shared.

As a rule only the first caller loads. The entry's name stands for the model and the arguments, and
its fingerprint for the files. Every caller builds a skeleton, and binds that.

That holds only if the first caller has proved that a skeleton becomes the model that it loaded.
Otherwise each caller loads, in turn, and interns its model. Interning knows no names, options or
GPUs, and leaves weights that lie in a file or an array. Then a caller binds its model to an entry.
"""

import contextlib
import importlib
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from shmtensor._entries import publish
from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import device_name, terms_of
from shmtensor._frameworks.torch import tensors
from shmtensor._frameworks.trees import Viewing
from shmtensor._hf import arguments, progress, revisions, settings
from shmtensor._hf.draws import Draws, as_after_a_load
from shmtensor._hf.interception import Load
from shmtensor._models import comparing, interning, weights
from shmtensor._models.torch import modules, proofs, skeletons
from shmtensor._models.torch.proofs import Mismatch
from shmtensor._os import libc, memory
from shmtensor._session.holds import Grant
from shmtensor._tree.devices import is_gpu
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._tree.nodes import Flat
from shmtensor.client import Client, unshared
from shmtensor.errors import InvalidRequestError, NotFoundError

IDLE_TTL = 3600.0

_log = logging.getLogger("shmtensor")


class ModelBlueprint(Protocol):
    """A model's config, as its library resolves it for one load."""

    def identity(self) -> object:
        """All in the config and its arguments that may change the weights."""

    def rules(self, skeleton: Any) -> object:
        """Plain data on how this program would load into the model, apart from its `settings`."""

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

    @property
    def needs_entry(self) -> bool:
        """Whether the caller has asked for something that interning does not offer."""
        has_options = any(self.put.get(key) is not None for key in ("strategy", "readers", "keep"))
        return bool(self.entry or has_options or self.put["idle_ttl"] is None or self.is_gpu)

    @property
    def is_gpu(self) -> bool:
        return is_gpu(device_name(self.device))

    @property
    def place(self) -> str | None:
        """The device, for an entry's name. Writable weights are not for those who want none."""
        name = device_name(self.device)
        return f"{name} cuda_ipc" if self.put.get("strategy") == "cuda_ipc" else name

    def get_or_build(
        self,
        name: str,
        metadata: dict[str, Any],
        fingerprint: str,
        build: Callable[[Draft], object],
        is_fresh: Callable[[Grant], bool] = lambda _: True,
    ) -> Grant:
        """Lease the deployed version, or the one with this fingerprint, which one caller builds.

        Raises `Stalled` if another caller is building it, and makes no progress.
        """
        is_cache = self.put["idle_ttl"] is not None
        terms = terms_of(name, metadata, device=self.device, evictable=is_cache, **self.put)
        terms.is_derived = True
        connection = self.client.connection

        def attempt(wait: float, working: progress.Working) -> Grant:
            def build_visibly(draft: Draft) -> None:
                with working():
                    build(draft)

            return publish.get_or_build(
                connection, terms, build_visibly, fingerprint, wait=wait, is_fresh=is_fresh
            )

        return progress.in_turn(connection, name, attempt)


class SharedLoad:
    """One load, on its way to a model with shared weights.

    With `as_if_private`, the program must not be able to tell this from a load of its own. Then
    weights that the checkpoint lacks, such as a new head's, get this process's random values.
    """

    def __init__(self, load: Load, to: Destination, *, as_if_private: bool = False) -> None:
        if load.source is None:
            raise arguments.refusal("state_dict", "only the first caller loads")
        self._as_asked = load
        load, device = arguments.checked(load)
        self._load = load
        self._to = to
        self._as_if_private = as_if_private
        to.device = device if to.device is None else to.device
        self._library = importlib.import_module(f"{__package__}.{load.library}_models")
        self._is_local = os.path.exists(load.source)
        self._origin = os.path.realpath(load.source) if self._is_local else os.fspath(load.source)
        self.loaded: Any = None  # the model, once this process has loaded it itself
        self._rewind = skeletons.generators_now()
        self._new: set[str] = set()  # the names of its weights that no file gave
        self._deployed: str | None = None  # the entry's name, if it has a deployed version

    def model(self) -> Any:
        """The shared model. After an error, `loaded` is None, or as a plain load gives it."""
        if self._as_if_private and torch.get_default_device().type == "meta":
            return self._as_asked.run()  # it has no weights to share
        try:
            model = self._shared()
        except BaseException:
            if self._to.is_gpu:
                self._discard_load()
            raise
        finally:
            self._record_device_map(self.loaded)
        self._record_device_map(model)
        return model

    def _record_device_map(self, model: Any) -> None:
        """A pipeline moves a model that has no such record to a device of its own choice."""
        device_map = arguments.device_map_of(self._as_asked)
        if model is not None and device_map and self._library.RECORDS_DEVICE_MAP:
            model.hf_device_map = device_map

    def _discard_load(self) -> None:
        """Our load is on the host, and has drawn from the host's generator."""
        if self.loaded is not None:
            self.loaded = None
            self._rewind()

    def _shared(self) -> Any:
        """Bind a skeleton if that gives the same model. Else load, and share the weights."""
        load = self._load
        if self._as_if_private and torch.get_default_device().type != "cpu":
            raise InvalidRequestError("torch's default device is not the CPU; pass device_map=")
        if self._as_if_private and self._to.is_gpu and not self._to.may_be_on_gpu:
            raise InvalidRequestError(
                "on a GPU, shared weights are read-only; unless this program writes to them with "
                "kernels of its own, use 'shmtensor-ctl run --gpu', or shmtensor.hf.patch(gpu=True)"
            )
        # Another program's class may have the same name as this one's, and other code.
        package = load.model_class.__module__.partition(".")[0].removesuffix("_modules")
        is_unknown = self._as_if_private and package != load.library
        try:
            if not (self._library.needs_own_load(load) or is_unknown or load.positional):
                try:
                    return self._from_skeleton()
                except Mismatch as mismatch:
                    _log.info("every caller loads %s, since %s", load.source, mismatch)
            self._load_in_turn()
        except progress.Stalled as stalled:
            _log.warning("shmtensor: %s, so this one loads it too", stalled)
            self._load_privately()
            if not self._to.is_gpu:
                self._intern()
            elif self._as_if_private:
                self._load_as_asked()
        if self._to.is_gpu and self.loaded.device.type == "cpu":
            return self.loaded.to(self._to.device)
        return self.loaded

    def _load_as_asked(self) -> None:
        """Replace our load on the host by the program's own."""
        self._discard_load()
        self.loaded = self._as_asked.run()

    def _load_privately(self) -> None:
        """Run the real load, unless that is done."""
        if self.loaded is None:
            with skeletons.empty_parameters(False):
                self.loaded, report = self._load.run(output_loading_info=True)
            resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
            self._new = {*report["missing_keys"], *resized}

    def _load_in_turn(self) -> None:
        """Callers take turns, so that the machine has one private copy at a time."""
        connection = self._to.client.connection
        label = _label_of(self._origin, self._load.model_class)

        def load_and_share() -> None:
            self._load_privately()
            modules.refuse_repacked(self.loaded)
            has_own = self._as_if_private and self._new
            if has_own and self._to.is_gpu:  # a plain load may draw them on the GPU
                self._load_as_asked()
                self._intern()
                return
            is_mapped = not has_own and _lies_in_a_file(self.loaded)
            if self._deployed or self._to.needs_entry or is_mapped:
                self._bind_loaded(label)
                return
            self._intern()
            if not has_own and unshared(self.loaded):  # as are weights that NumPy has read
                self._bind_loaded(label)

        def attempt(wait: float, working: progress.Working) -> None:
            with publish.one_at_a_time(connection, label, wait), working():
                load_and_share()

        if self.loaded is None:
            progress.in_turn(connection, label, attempt)
        else:
            load_and_share()

    def _intern(self) -> None:
        """New weights go apart, since they differ between processes that share all the others."""
        named = modules.named_tensors(self.loaded)
        new = [named.pop(name) for name in sorted(self._new & named.keys())]
        interning.intern(self._to.client.connection, named if new else self.loaded)
        if new and not self._as_if_private:
            interning.intern(self._to.client.connection, new)

    def _bind_loaded(self, label: str) -> None:
        """Share through an entry that has these very weights, or has been deployed to."""
        model = self.loaded
        flat = weights.flatten(model, dtype=None, keep_private=False)
        flat.keeps_alignment = self._as_if_private
        layouts = [leaf.layout for leaf in flat.leaves]
        fingerprint = revisions.digest([layouts, self._to.place, self._as_if_private])
        name = self._deployed or self._to.entry or f"{label}:{fingerprint[:8]}"
        grant = self._to.get_or_build(
            name,
            {},
            fingerprint,
            lambda draft: draft.write(flat, stay_leased=True),
            lambda built: comparing.differences(model, built, None) == set(),
        )
        found = _main_dtype(_layouts_of(grant))
        if found != _main_dtype(layouts):
            raise _other_deploy(name, grant, f"is in {found}, and not {_main_dtype(layouts)}")
        flat.leaves.clear()  # or they would keep the private weights in memory
        weights.bind(name, model, grant, Viewing(), keep_private=False)

    def _from_skeleton(self) -> Any:
        """The usual way, in which only the first caller loads. May raise `Mismatch`."""
        model_class = self._load.model_class
        files = self._files()
        stamp = revisions.stamp(files)
        revision = ""
        if not self._is_local:
            revision = revisions.commit_of(self._library.fetch(self._load), self._origin)
            self._load.kwargs["revision"] = revision  # so that every file is of this commit
        blueprint: ModelBlueprint = self._library.blueprint(self._load)
        identity = self._identity(blueprint)
        name = self._to.entry or self._default_name(identity)
        metadata: dict[str, Any] = {"source": self._origin}
        if self._is_local:
            revision = self._known_contents(name, stamp) or revisions.contents(files)
            metadata["files"] = [stamp, revision]
        if "_modules." in model_class.__module__:  # remote code, in a module named for its commit
            revision += f" {revisions.digest(model_class.__module__)}"

        def build(draft: Draft) -> None:
            draws = Draws()
            self._load_privately()
            draws.end_load()
            if revisions.stamp(self._files()) != stamp:
                raise Mismatch("its files changed during the load")
            draft.write(self._proved(blueprint, draws), stay_leased=True)

        fingerprint = f"{revision} {identity}" if self._to.entry else revision
        grant = self._to.get_or_build(name, metadata, fingerprint, build)
        rewind = skeletons.generators_now()
        try:
            model = self._bound_skeleton(blueprint, name, grant)
        except Mismatch:
            grant.handles.clear()
            grant.hold.end()
            rewind()
            raise
        self.loaded = None
        libc.return_free_memory()
        return model

    def _proved(self, blueprint: ModelBlueprint, draws: Draws) -> Flat:
        """The loaded model, ready to be published, with all that a skeleton needs to become it."""
        own_notes = blueprint.notes(self.loaded)
        if own_notes is None:
            raise Mismatch("its config alone cannot rebuild it")
        flat = weights.flatten(self.loaded, dtype=None, keep_private=False)
        flat.keeps_alignment = self._as_if_private
        notes = flat.notes
        notes |= own_notes

        def build() -> Any:
            with draws.of_skeleton():
                model = weights.from_skeleton(lambda: blueprint.skeleton(notes), notes)
            notes["basis"] = self._basis(blueprint, model)
            return model

        skeleton = proofs.Skeleton(
            build, lambda model: blueprint.finish(model, notes), self._library.PER_CALLER
        )
        notes[proofs.NOTE] = proofs.note_on(self.loaded, skeleton)
        proofs.refuse_if_disproved(notes)
        notes |= draws.notes(bool(self._new), may_share_them=not self._as_if_private)
        return flat

    def _bound_skeleton(self, blueprint: ModelBlueprint, name: str, grant: Grant) -> Any:
        notes = weights.notes_of(grant)
        is_deployed = grant.entry().origin == "deployed"
        if is_deployed:
            self._deployed = name
            notes = self._notes_of_deploy(name, grant)
        with as_after_a_load(notes, has_loaded=self.loaded is not None, is_deployed=is_deployed):
            model = weights.from_skeleton(lambda: blueprint.skeleton(notes), notes, is_deployed)
        if not is_deployed and notes.get("basis") != self._basis(blueprint, model):
            raise Mismatch("this program, or the one that published it, has changed its classes")
        weights.bind(name, model, grant, Viewing(), keep_private=False)
        blueprint.finish(model, notes)
        if "basis" in notes:  # or else the proof is of a skeleton that was made in another way
            model = proofs.complete(model, notes, exactly=False, has_other_weights=is_deployed)
        return model.eval() if is_deployed else model  # its publisher may have been a trainer

    def _basis(self, blueprint: ModelBlueprint, skeleton: Any) -> str:
        """A hash of what a program may have patched, and only a model that is built can show."""
        base = self._library.BASE_CLASS
        kinds = {type(each) for each in skeleton.modules() if isinstance(each, base)}
        classes = sorted(revisions.digest(settings.of_class(kind, base)) for kind in kinds)
        buffers = comparing.digests_of(skeleton, skeletons.computed_buffers(skeleton))
        return revisions.digest([classes, sorted(buffers.items()), blueprint.rules(skeleton)])

    def _notes_of_deploy(self, name: str, grant: Grant) -> dict[str, str]:
        """A deployed version need not have come from `from_pretrained`, nor have its notes."""
        notes = weights.notes_of(grant)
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

    def _identity(self, blueprint: ModelBlueprint) -> str:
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
            *(settings.releases(load.library), self._to.is_gpu and self._to.place),
            settings.of_class(load.model_class, self._library.BASE_CLASS),
            *(arguments.choice_of_weights(load), blueprint.identity(), self._as_if_private),
        ]
        return revisions.digest(json.dumps(described, sort_keys=True, default=plain))

    def _default_name(self, identity: str) -> str:
        dtype = arguments.dtype_of(self._load)
        shown = f":{str(dtype).removeprefix('torch.')}" if isinstance(dtype, torch.dtype) else ""
        return f"{_label_of(self._origin, self._load.model_class)}{shown}:{identity[:8]}"


def _lies_in_a_file(model: Any) -> bool:
    """Whether a load has left some of the weights in its mapping of the checkpoint."""
    named = modules.named_tensors(model).values()
    addresses = [each.data_ptr() for each in named if type(each) is torch.nn.Parameter]
    files = memory.mapped_files()
    return any(file.start <= address < file.stop for file in files for address in addresses)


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


def _label_of(origin: str, model_class: type) -> str:
    """The readable start of an entry's name."""
    readable = f"{origin.lstrip('/')[-120:]}:{model_class.__name__[:80]}"
    return f"hf/{''.join(filter(str.isprintable, readable))}"
