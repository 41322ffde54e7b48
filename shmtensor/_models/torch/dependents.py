"""What else in a model must move when its weights do, and what cannot."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import private
from shmtensor._models.torch import derived, loose_tensors, private_nn, views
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
    """Making one changes nothing. It reads the old weights, so it comes before binding."""

    def __init__(
        self, parts: Mapping[str, nn.Module], old: Mapping[str, Tensor], new: Mapping[str, Tensor]
    ) -> None:
        self._parts, self._old, self._index = parts, old, views.WeightIndex(old)
        self.tensors = dict(new)  # what to bind, by name
        self.problems: dict[str, list[str]] = defaultdict(list)  # names, by their message
        self.held = loose_tensors.find(parts)
        self._moves: list[
            tuple[HeldTensor, str, Tensor]
        ] = []  # with the weight's name, and the result
        for name, weight in old.items():
            if not isinstance(weight, nn.Parameter):
                self._keep_buffer_a_view(name, weight)
        for held in self.held:
            if problem := self._plan(held):
                self.problems[problem].append(held.attribute.name)
        for module in parts.values():
            for constant in private_nn.script_constants(module):
                self.problems[_TRACED] += self._index.overlapping(constant)

    def _keep_buffer_a_view(self, name: str, buffer: Tensor) -> None:
        """A cast stores the two apart, and an update could then change just one of them."""
        for base in self._index.overlapping(buffer):
            if not isinstance(self._old[base], nn.Parameter):
                continue
            view, stored = (
                views.moved(buffer, self._old[base], self.tensors[base]),
                self.tensors[name],
            )
            if view is None or (view.data_ptr(), view.stride()) == (
                stored.data_ptr(),
                stored.stride(),
            ):
                continue
            if torch.equal(view, stored):
                self.tensors[name] = view
            else:
                self.problems[_DIVERGED].append(name)
            return

    def _plan(self, held: HeldTensor) -> str | None:
        """Note how to move a tensor, if it needs moving. Returns the problem if it cannot be."""
        tensor, (prefix, module, key, _) = held.tensor, held.attribute
        if derived.is_recomputed(module, key):
            return None
        if bases := self._index.overlapping(tensor):
            bases.sort(
                key=lambda name: (self._old[name] is not tensor, not name.startswith(prefix))
            )
            for name in () if held.is_array else bases:
                if (view := views.moved(tensor, self._old[name], self.tensors[name])) is not None:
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
        """`bound` has the module's weights now, and `replaced` has them by the old ones' ids."""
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


def has_hidden_views(parts: Mapping[str, nn.Module], weights: Mapping[str, Tensor]) -> bool:
    index = views.WeightIndex(weights)
    return any(
        held.is_hidden and index.overlapping(held.tensor) for held in loose_tensors.find(parts)
    )
