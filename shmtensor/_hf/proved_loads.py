"""The usual way to share a load: only the first caller loads, and every caller binds a skeleton.

The entry's name stands for the model and the arguments, and its fingerprint for the files. The
first caller proves that a skeleton becomes the model that it loaded.
"""

import contextlib
import importlib
import json
import os
from pathlib import Path
from typing import Any, Protocol

import torch

from shmtensor._entries.draft import Draft
from shmtensor._frameworks.torch import tensors
from shmtensor._frameworks.trees import Viewing
from shmtensor._hf import arguments, revisions, settings
from shmtensor._hf.destinations import Destination, label_of, layouts_of, main_dtype, other_deploy
from shmtensor._hf.draws import Draws, as_after_a_load
from shmtensor._hf.interception import Load
from shmtensor._models import comparing, weights
from shmtensor._models.torch import proofs, skeletons
from shmtensor._models.torch.proofs import Mismatch
from shmtensor._os import libc
from shmtensor._session.holds import Grant
from shmtensor._tree.nodes import Flat
from shmtensor.errors import InvalidRequestError, NotFoundError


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


class ProvedLoad:
    """One caller's load, whose arguments have been `checked`."""

    def __init__(self, load: Load, to: Destination, as_if_private: bool) -> None:
        self._load = load
        self._to = to
        self._as_if_private = as_if_private
        self._is_local = os.path.exists(load.source)
        self.library = importlib.import_module(f"{__package__}.{load.library}_models")
        self.origin = os.path.realpath(load.source) if self._is_local else os.fspath(load.source)
        self.loaded: Any = None  # the model, once this process has loaded it itself
        self.new: set[str] = set()  # the names of its weights that no file gave
        self.deployed: str | None = None  # the entry's name, if it has a deployed version

    def load_privately(self) -> None:
        """Run the real load, unless that is done."""
        if self.loaded is None:
            with skeletons.empty_parameters(False):
                self.loaded, report = self._load.run(output_loading_info=True)
            resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
            self.new = {*report["missing_keys"], *resized}

    def from_skeleton(self) -> Any:
        """The shared model. Raises `Mismatch` if this caller has to load."""
        model_class = self._load.model_class
        files = self._files()
        stamp = revisions.stamp(files)
        revision = ""
        if not self._is_local:
            revision = revisions.commit_of(self.library.fetch(self._load), self.origin)
            self._load.kwargs["revision"] = revision  # so that every file is of this commit
        blueprint: ModelBlueprint = self.library.blueprint(self._load)
        identity = self._identity(blueprint)
        name = self._to.entry or self._default_name(identity)
        metadata: dict[str, Any] = {"source": self.origin}
        if self._is_local:
            revision = self._known_contents(name, stamp) or revisions.contents(files)
            metadata["files"] = [stamp, revision]
        if "_modules." in model_class.__module__:  # remote code, in a module named for its commit
            revision += f" {revisions.digest(model_class.__module__)}"

        def build(draft: Draft) -> None:
            draws = Draws()
            self.load_privately()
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
            weights.give_up(grant)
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
            build, lambda model: blueprint.finish(model, notes), self.library.PER_CALLER
        )
        notes[proofs.NOTE] = proofs.note_on(self.loaded, skeleton)
        proofs.refuse_if_disproved(notes)
        notes |= draws.notes(bool(self.new), may_share_them=not self._as_if_private)
        return flat

    def _bound_skeleton(self, blueprint: ModelBlueprint, name: str, grant: Grant) -> Any:
        notes = weights.notes_of(grant)
        is_deployed = grant.entry().origin == "deployed"
        if is_deployed:
            self.deployed = name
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
        base = self.library.BASE_CLASS
        kinds = {type(each) for each in skeleton.modules() if isinstance(each, base)}
        classes = sorted(revisions.digest(settings.of_class(kind, base)) for kind in kinds)
        buffers = comparing.digests_of(skeleton, skeletons.computed_buffers(skeleton))
        return revisions.digest([classes, sorted(buffers.items()), blueprint.rules(skeleton)])

    def _notes_of_deploy(self, name: str, grant: Grant) -> dict[str, str]:
        """A deployed version need not have come from `from_pretrained`, nor have its notes."""
        notes = weights.notes_of(grant)
        if "quantized" not in notes:
            if self._load.kwargs.get("quantization_config") is not None:
                raise other_deploy(name, grant, "is not quantized by quantization_config=")
            notes["dtype"] = main_dtype(layouts_of(grant))
        asked = arguments.dtype_of(self._load)
        if isinstance(asked, torch.dtype) and tensors.dtype_name(asked) != notes["dtype"]:
            raise other_deploy(name, grant, f"is in {notes['dtype']}, and not {asked}")
        return notes

    def _files(self) -> list[Path]:
        """The local files that the load may read. There are none for a model on the hub."""
        if not self._is_local:
            return []
        path = Path(self.origin, self._load.kwargs.get("subfolder", ""))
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
            *(self.origin, "" if "_modules." in module else module, load.model_class.__qualname__),
            *(settings.releases(load.library), self._to.is_gpu and self._to.place),
            settings.of_class(load.model_class, self.library.BASE_CLASS),
            *(arguments.choice_of_weights(load), blueprint.identity(), self._as_if_private),
        ]
        return revisions.digest(json.dumps(described, sort_keys=True, default=plain))

    def _default_name(self, identity: str) -> str:
        dtype = arguments.dtype_of(self._load)
        shown = f":{str(dtype).removeprefix('torch.')}" if isinstance(dtype, torch.dtype) else ""
        return f"{label_of(self.origin, self._load.model_class)}{shown}:{identity[:8]}"
