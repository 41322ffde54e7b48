"""What else in a model must move when its weights do, and what cannot."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import private
from shmtensor._models.torch import derived, loose_tensors, private_nn, views
from shmtensor._models.torch.caches import Caches
from shmtensor._models.torch.loose_tensors import HeldTensor

_ON_META = (
    "{} would stay on the meta device; register it as a buffer or a submodule, or build the "
    "module with its data"
)
_UNMOVABLE = (
    "{} shares memory with a weight, in a way that cannot be laid over the entry's; register it "
    "as a buffer, or compute it in forward()"
)
_COPY = (
    "{} was computed from a weight, and would keep its old values; register it as a buffer, or "
    "compute it in forward()"
)
_TRACED = "tracing made a constant of a view of {}; trace the module after binding it"
_DIVERGED = (
    "{} is a view of a parameter in the module, but has other values in the entry; publish the "
    "two together, or clone() the buffer in the module"
)


class Dependents:
    """A plan for the tensors that depend on a model's weights.

    Making one changes nothing. It reads the old weights, so it comes before binding. The caller
    raises if there are `problems`; otherwise it binds `tensors`, and then calls `move`.
    """

    def __init__(
        self, parts: Mapping[str, nn.Module], old: Mapping[str, Tensor], new: Mapping[str, Tensor]
    ) -> None:
        self._parts = parts
        self._old = old
        self._index = views.WeightIndex(old)
        self.tensors = dict(new)  # what to bind, by name
        self.problems: dict[str, list[str]] = defaultdict(list)  # names, by their message
        self.held = loose_tensors.find(parts)
        self._caches = Caches(parts, old, self.held)
        self._outdated = self._caches.outdated(new)
        self.problems[_COPY] += self._caches.stuck(new)
        # Each view, with the name of its weight, and the same view of the new weight.
        self._moves: list[tuple[HeldTensor, str, Tensor]] = []
        for name, weight in old.items():
            if not isinstance(weight, nn.Parameter):
                self._plan_buffer(name, weight)
        for held in self.held:
            problem = self._plan(held)
            if problem and held.attribute.name not in self.problems[problem]:
                self.problems[problem].append(held.attribute.name)
        for module in parts.values():
            for constant in private_nn.script_constants(module):
                self.problems[_TRACED] += self._index.overlapping(constant)

    def _plan_buffer(self, name: str, buffer: Tensor) -> None:
        """If a buffer is a view of a parameter, make it the same view of the new parameter.

        A cast stores the two apart, and an update could then change just one of them.
        """
        for base in self._index.overlapping(buffer):
            if not isinstance(self._old[base], nn.Parameter):
                continue
            view = views.moved(buffer, self._old[base], self.tensors[base])
            stored = self.tensors[name]
            if view is None:
                continue
            if view.data_ptr() == stored.data_ptr() and view.stride() == stored.stride():
                continue
            if torch.equal(view, stored.to(view.device)):
                self.tensors[name] = view
            else:
                self.problems[_DIVERGED].append(name)
            return

    def _plan(self, held: HeldTensor) -> str | None:
        """Note how to move a tensor, if it needs moving. Returns the problem if it cannot be."""
        tensor = held.tensor
        prefix, module, key, _ = held.attribute
        if derived.is_recomputed(module, key) or key in self._caches.keys.get(prefix, ()):
            return None
        bases = self._index.overlapping(tensor)
        if bases:
            if held.is_array:
                return _UNMOVABLE
            # Try first the weight that is this very tensor, and then those of its own module.
            bases.sort(
                key=lambda name: (self._old[name] is not tensor, not name.startswith(prefix))
            )
            for name in bases:
                view = views.moved(tensor, self._old[name], self.tensors[name])
                if view is not None:
                    self._moves.append((held, name, view))
                    return None
            return _UNMOVABLE
        if held.is_hidden or any(tensor is weight for weight in self._old.values()):
            return None
        if tensor.is_meta:
            return _ON_META
        is_stale = any(
            derived.would_be_stale(tensor, weight, self.tensors[name])
            for name, weight in self._old.items()
            if name.startswith(prefix) and isinstance(weight, nn.Parameter)
        )
        return _COPY if is_stale else None

    def move(self, bound: Mapping[str, Tensor], replaced: Mapping[int, Tensor]) -> None:
        """Carry out the plan, once the slots are filled.

        `bound` has the module's weights now by name, and `replaced` has them by the old ones' ids.
        """
        new = dict(replaced)
        for held, name, view in self._moves:
            if replaced.get(id(held.tensor)) is held.tensor:
                continue
            result = views.tracking(held.tensor, view.detach(), bound[name])
            if held.is_hidden:
                private.swap_contents(held.tensor, result)
            elif isinstance(held.tensor, nn.Parameter) and result.is_set_to(bound[name]):
                new.setdefault(id(held.tensor), bound[name])  # a skeleton's stood in for it
            else:
                new.setdefault(id(held.tensor), result)
        loose_tensors.replace(self._parts, self.held, new)
        for module in self._parts.values():
            derived.recompute(module)
        for prefix in self._outdated:
            self._caches.empty(prefix)


def has_hidden_views(parts: Mapping[str, nn.Module], weights: Mapping[str, Tensor]) -> bool:
    """Whether a view of a weight is somewhere, such as a closure, that a twin would share."""
    index = views.WeightIndex(weights)
    return any(
        held.is_hidden and index.overlapping(held.tensor) for held in loose_tensors.find(parts)
    )
