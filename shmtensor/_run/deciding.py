"""Whether to intern a model that is about to compute, or that a fork is about to copy.

The rules:

- A model that computes with gradients waits. It keeps one wire, for a later call without them.
- Interning takes all of a model's wires off. Only new weights bring them back, and an optimizer's
  step does not. So a model that is evaluated between steps is interned once.
- A program may load new weights before each evaluation, or evaluate a new copy. Once a few such
  internings have been wasted, that kind of model waits for a while.
- Forked processes share their parent's pages, and a child that interned them would add a copy. So
  the parent interns the models that it does not train before it forks, and a child leaves the rest.
"""

import os
import time
import weakref
from typing import NamedTuple

import torch
from torch.nn import Module

from shmtensor._models.uncompiled import never_compiled
from shmtensor._os import libc
from shmtensor._os.unpatched import get_ident
from shmtensor._run import families, private_torch, stacks, tripwires
from shmtensor._run.private_torch import WEIGHT_TABLES, children
from shmtensor._run.tripwires import Excuse, Wiring, no_excuse
from shmtensor._session import forks

# Of the internings of one kind of model that are still remembered, so many may have been wasted.
_MOST_WASTED = 10
_MOST_WASTED_BY_A_TRAINER = 3
_REMEMBERED_SECONDS = 60.0
_REMEMBERED_COSTS = 100  # or for this many times as long as it took, if that is longer


class _Delay(NamedTuple):
    why: str
    lasts: Excuse


class _Interning(NamedTuple):
    """One that has happened lately."""

    model: weakref.ref[Module]
    kind: tuple[str, int]
    forgotten_at: float


class Decider:
    """The `tripwires.Listener` of this process."""

    def __init__(self) -> None:
        self._recent: list[_Interning] = []
        self._most_wasted = _MOST_WASTED
        self._wrappers: set[int] = set()  # the ids of the modules whose death we will hear of
        self._busy: dict[int, object] = {}  # has the id of each model that a thread is interning
        # The models that wait with no wire, since a compiled function may use them.
        self._unwired: dict[int, tuple[weakref.ref[Module], Excuse]] = {}

    def on_read(self, module: Module) -> None:
        is_serving = torch.is_inference_mode_enabled() or not (
            torch.is_grad_enabled() or vars(module).get("training", True)
        )
        if stacks.is_computing() or (is_serving and stacks.is_in_a_method_that_only_reads()):
            self.on_script_call(module)

    def on_script_call(self, module: Module) -> None:
        if private_torch.is_tracing():
            return
        model = families.models_of([module])[0]
        delay = self._intern_or_delay(model)
        if delay:
            tripwires.put_on(module, self)
            _wiring(module).excuse = delay.lasts

    @never_compiled
    def on_compiled_call(self) -> None:
        """We cannot tell which models the function will use, so this decides on all that wait."""
        ready = self._settled()
        waiting = [module for module in ready if _has_weights(module)]
        for key, (reference, excuse) in list(self._unwired.items()):
            model = reference()
            if model is None:
                self._unwired.pop(key, None)
            elif not (excuse() or private_torch.is_tracing()):
                waiting.append(model)
        for model in families.models_of(waiting) if waiting else ():
            excuse = no_excuse
            if not private_torch.is_tracing():
                delay = self._intern_or_delay(model)
                if not delay:
                    continue
                excuse = delay.lasts
            self._unwired[id(model)] = (weakref.ref(model), excuse)
        for module in ready:
            tripwires.take_off(module)
        self._watch_while_any_waits()

    def on_compilation(self) -> None:
        """The compiler cannot trace a wire. Their models wait for the next compiled call."""
        wired = [module for module, _ in tripwires.wired()]
        waiting = [module for module in wired if _has_weights(module)]
        for model in families.models_of(waiting) if waiting else ():
            self._unwired[id(model)] = (weakref.ref(model), no_excuse)
        for module in wired:
            tripwires.take_off(module)

    def before_fork(self) -> None:
        if self._busy:  # that thread may be waiting for this fork to end
            return
        # A wire with an excuse is on a model that has computed, and has been told to wait.
        fresh = [
            module
            for module in self._settled()
            if _has_weights(module) and _wiring(module).excuse is no_excuse
        ]
        for model in families.models_of(fresh) if fresh else ():
            is_trained = model.training and any(each.requires_grad for each in model.parameters())
            if not (is_trained or self._wasted_too_often(model)):
                self._intern(model)
        libc.end_openmp_threads()

    def after_fork(self) -> None:
        self._busy.clear()

    def _settled(self) -> list[Module]:
        """The modules with wires, except those that another thread is still loading."""
        wired = tripwires.wired()
        others = {wiring.thread for _, wiring in wired} - {get_ident()}
        loading = set(filter(stacks.is_loading, others))
        return [module for module, wiring in wired if wiring.thread not in loading]

    def _intern_or_delay(self, model: Module) -> _Delay | None:
        """Either way, this takes the model's wires off."""
        delay = _while_training(model)
        if delay:
            self._most_wasted = _MOST_WASTED_BY_A_TRAINER
        elif any(map(torch.nn.parameter.is_lazy, model.parameters())):
            delay = _Delay("some of its layers have no weights yet", no_excuse)
        else:
            delay = self._wasted_too_often(model)
        why = delay.why if delay else _inherited(model)
        if why is None:
            self._intern(model)
            return None
        from shmtensor._run import status

        self._release(model)
        status.note(model, why)
        return delay

    def _intern(self, model: Module) -> None:
        from shmtensor._run import status

        claim = object()
        if self._busy.setdefault(id(model), claim) is not claim:
            return
        began = time.monotonic()
        try:
            self._release(model)
            status.intern(model)
        except BaseException:  # under --require, the next call must not pass either
            for module in families.members(model):
                tripwires.put_on(module, self)
                _wiring(module).pid = -1  # nor may a forked child leave it alone
            raise
        finally:
            self._busy.pop(id(model), None)
        self._watch_wrappers(model)
        now = time.monotonic()
        remembered = max(_REMEMBERED_SECONDS, _REMEMBERED_COSTS * (now - began))
        self._recent.append(_Interning(weakref.ref(model), _kind(model), now + remembered))

    def _watch_wrappers(self, model: Module) -> None:
        """Merging an adapter writes to a layer in place. All that shows is its wrapper's death."""
        for wrapper in families.members(model):
            layers = [weakref.ref(each) for each in children(wrapper) if _has_weights(each)]
            if layers and id(wrapper) not in self._wrappers:
                self._wrappers.add(id(wrapper))
                weakref.finalize(wrapper, self._on_unwrapped, id(wrapper), layers).atexit = False

    @never_compiled
    def _on_unwrapped(self, wrapper_id: int, layers: list[weakref.ref[Module]]) -> None:
        self._wrappers.discard(wrapper_id)
        for reference in layers:
            layer = reference()
            if layer is not None and not stacks.is_in_compiled_function():
                tripwires.put_on(layer, self)

    def _release(self, model: Module) -> None:
        for module in families.members(model):
            tripwires.take_off(module)
            self._unwired.pop(id(module), None)
        self._watch_while_any_waits()

    def _watch_while_any_waits(self) -> None:
        has_work = tripwires.wirings or self._unwired
        private_torch.watch_compiled_calls(self.on_compiled_call if has_work else None)

    def _wasted_too_often(self, model: Module) -> _Delay | None:
        """An interning was wasted if its model has died, or has needed another since."""
        now = time.monotonic()
        self._recent = [each for each in self._recent if each.forgotten_at > now]
        kind = _kind(model)
        alike = [each for each in self._recent if each.kind == kind]
        in_use = {id(each.model()) for each in alike} - {id(None), id(model)}
        if len(alike) - len(in_use) < self._most_wasted:
            return None
        until = min(each.forgotten_at for each in alike)
        return _Delay("its weights are replaced too often", lambda: time.monotonic() < until)


def _while_training(model: Module) -> _Delay | None:
    # `torch.utils.swap_tensors` refuses a tensor that has a weak reference, so we go by its name.
    trainable = (
        (weakref.ref(module), name)
        for module in families.members(model)
        for name, each in private_torch.own_parameters(module).items()
        if each is not None and each.requires_grad
    )
    found = next(trainable, None)
    if found is None or not torch.is_grad_enabled():
        return None
    owner, name = found

    def lasts() -> bool:
        module = owner()
        if module is None or not torch.is_grad_enabled():
            return False
        table = tripwires.plain(private_torch.own_parameters(module))
        return name in table and getattr(table[name], "requires_grad", False)

    return _Delay("it computes with gradients", lasts)


def _inherited(model: Module) -> str | None:
    """The reason to leave a model alone, if it lies in pages that our parent has too."""
    wirings = [tripwires.wirings.get(id(module)) for module in families.members(model)]
    if {wiring.pid for wiring in wirings if wiring} == {os.getppid()}:
        return "it is shared only with the process that forked this one"
    return None


def _wiring(module: Module) -> Wiring:
    """Another thread may have just taken the module's wires off. Then this is a spare one."""
    return tripwires.wirings.get(id(module)) or Wiring(module, DECIDER)


def _has_weights(module: Module) -> bool:
    return any(vars(module).get(name) for name in WEIGHT_TABLES)


def _kind(model: Module) -> tuple[str, int]:
    """What is the same for a model, a copy of it, and either of them with other weights."""
    weights = (each for each in model.parameters() if not torch.nn.parameter.is_lazy(each))
    return type(model).__qualname__, sum(each.numel() for each in weights)


DECIDER = Decider()
forks.before(DECIDER.before_fork)
forks.in_child(DECIDER.after_fork)
