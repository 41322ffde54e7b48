"""Answer one `from_pretrained` with a model whose weights are shared.

As a rule `proved_loads` does that. Where a skeleton will not do, each caller loads, in turn, and
interns its model. Interning knows no names, options or GPUs, and leaves weights that lie in a file
or an array. Then a caller binds its model to an entry.
"""

import logging
from typing import Any

import torch

from shmtensor._entries import publish
from shmtensor._frameworks.trees import Viewing
from shmtensor._hf import arguments, progress, revisions
from shmtensor._hf.destinations import Destination, label_of, layouts_of, main_dtype, other_deploy
from shmtensor._hf.interception import Load
from shmtensor._hf.proved_loads import ProvedLoad
from shmtensor._models import comparing, interning, weights
from shmtensor._models.torch import modules, skeletons
from shmtensor._models.torch.proofs import Mismatch
from shmtensor._os import memory
from shmtensor.client import unshared
from shmtensor.errors import InvalidRequestError

__all__ = ["Destination", "SharedLoad"]

_log = logging.getLogger("shmtensor")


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
        self._proved = ProvedLoad(load, to, as_if_private)
        self._rewind = skeletons.generators_now()

    @property
    def loaded(self) -> Any:
        """The model, once this process has loaded it itself."""
        return self._proved.loaded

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
        if model is not None and device_map and self._proved.library.RECORDS_DEVICE_MAP:
            model.hf_device_map = device_map

    def _discard_load(self) -> None:
        """Our load is on the host, and has drawn from the host's generator."""
        if self.loaded is not None:
            self._proved.loaded = None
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
            if not (self._proved.library.needs_own_load(load) or is_unknown or load.positional):
                try:
                    return self._proved.from_skeleton()
                except Mismatch as mismatch:
                    _log.info("every caller loads %s, since %s", load.source, mismatch)
            self._load_in_turn()
        except progress.Stalled as stalled:
            _log.warning("shmtensor: %s, so this one loads it too", stalled)
            self._proved.load_privately()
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
        self._proved.loaded = self._as_asked.run()

    def _load_in_turn(self) -> None:
        """Callers take turns, so that the machine has one private copy at a time."""
        connection = self._to.client.connection
        label = label_of(self._proved.origin, self._load.model_class)

        def load_and_share() -> None:
            self._proved.load_privately()
            modules.refuse_repacked(self.loaded)
            has_own = self._as_if_private and self._proved.new
            if has_own and self._to.is_gpu:  # a plain load may draw them on the GPU
                self._load_as_asked()
                self._intern()
                return
            is_mapped = not has_own and _lies_in_a_file(self.loaded)
            if self._proved.deployed or self._to.needs_entry or is_mapped:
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
        new = [named.pop(name) for name in sorted(self._proved.new & named.keys())]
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
        name = self._proved.deployed or self._to.entry or f"{label}:{fingerprint[:8]}"
        grant = self._to.get_or_build(
            name,
            {},
            fingerprint,
            lambda draft: draft.write(flat, stay_leased=True),
            lambda built: comparing.differences(model, built, None) == set(),
        )
        found = main_dtype(layouts_of(grant))
        if found != main_dtype(layouts):
            raise other_deploy(name, grant, f"is in {found}, and not {main_dtype(layouts)}")
        flat.leaves.clear()  # or they would keep the private weights in memory
        weights.bind(name, model, grant, Viewing(), keep_private=False)


def _lies_in_a_file(model: Any) -> bool:
    """Whether a load has left some of the weights in its mapping of the checkpoint."""
    named = modules.named_tensors(model).values()
    addresses = [each.data_ptr() for each in named if type(each) is torch.nn.Parameter]
    files = memory.mapped_files()
    return any(file.start <= address < file.stop for file in files for address in addresses)
