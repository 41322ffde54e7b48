"""`get_or_create_module`: the first caller publishes its model, and every caller binds one.

With a skeleton, only the first caller loads, and the others bind a model that has no weights yet.
Without one, or if `torch.proofs` finds that it would not become the loaded model, every caller has
to load. They then take turns, so that the machine never has more than one private copy.
"""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from shmtensor._entries import publish
from shmtensor._entries.draft import Draft
from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._models.weights import (
    bind,
    flatten,
    flatten_tensors,
    framework_of,
    from_skeleton,
    give_up,
    notes_of,
)
from shmtensor._os import libc
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._tree.needs import is_extra_state
from shmtensor._wire.commands import Begin
from shmtensor._wire.limits import MAX_NAME_LENGTH, check_name
from shmtensor.errors import InvalidRequestError

_CAST_IDLE_TTL = 60.0  # long enough for a worker's restart

M = TypeVar("M")


class Recipe(NamedTuple, Generic[M]):
    """The arguments of `Client.get_or_create_module` that say how the model is made."""

    build: Callable[[], M]
    skeleton: Callable[[], M] | None
    fingerprint: object
    dtype: object
    keep_private: bool


def get_or_create(
    connection: Connection,
    terms: Begin,
    recipe: Recipe[M],
    view: Viewing,
    version: int | None,
    min_version: int | None,
    wait: float | None,
) -> M:
    from shmtensor._models.torch import proofs, skeletons

    name = check_name(terms.name)
    rewind = skeletons.generators_now()
    caller = _Caller(recipe)
    skeleton = recipe.skeleton
    with contextlib.ExitStack() as stack:

        @functools.cache
        def take_turn() -> None:
            stack.enter_context(publish.one_at_a_time(connection, name, wait))

        def equals_own(built: Grant) -> bool:
            take_turn()
            return caller.equals_own(built)

        if skeleton is None:
            take_turn()
        grant = caller.builder.get_or_build(
            connection,
            terms,
            caller.write,
            version,
            min_version,
            wait,
            aliases=_with_any_dtype(recipe.fingerprint),
            agrees=caller.agrees,
            equals_own=equals_own,
        )
        is_deployed = grant.entry().origin == "deployed"
        if caller.dtype and (is_deployed or recipe.build is None):
            grant = _in_dtype(name, grant, caller.dtype, wait)
        if skeleton and not caller.loaded:
            try:
                model: M = caller.from_skeleton(name, grant, view, is_deployed)
                return model
            except proofs.Mismatch as mismatch:
                grant = _for_own_load(name, grant, recipe, str(mismatch))
            rewind()
            take_turn()
        model = caller.load()
        return bind(name, model, grant, view, recipe.keep_private)


def _for_own_load(name: str, grant: Grant, recipe: Recipe[Any], reason: str) -> Grant:
    """A new lease in place of one that a skeleton has used. Raises if the caller cannot load."""
    try:
        if recipe.build is None:
            raise InvalidRequestError(
                f"a skeleton cannot stand in for the model in {name!r}: {reason}; pass the "
                "function that loads it in place of None"
            )
        message = "shmtensor: a skeleton cannot stand in for %r, so this process loads it: %s"
        logging.getLogger("shmtensor").warning(message, name, reason)
        return grant.hold.ticket().claim()
    finally:
        give_up(grant)


class _Caller:
    """One call, with the model that it has loaded, if it has had to."""

    def __init__(self, recipe: Recipe[Any]) -> None:
        from shmtensor._frameworks.torch import casting
        from shmtensor._identity.builders import Builder

        if recipe.skeleton and recipe.keep_private:
            raise InvalidRequestError(
                "a skeleton has no values for the weights that keep_private leaves; omit skeleton="
            )
        self._recipe = recipe
        self.loaded: list[Any] = []
        self.dtype = None if recipe.dtype is None else casting.floating_dtype(recipe.dtype)
        fingerprint = recipe.fingerprint
        if fingerprint is not None and self.dtype:  # so that another dtype rebuilds
            fingerprint = (fingerprint, str(self.dtype))
        shaping = ("module", str(self.dtype), recipe.keep_private)
        self.builder = Builder(fingerprint, recipe.build, *shaping)

    def load(self) -> Any:
        from shmtensor._models.torch import skeletons

        if not self.loaded:
            with skeletons.empty_parameters(False), self.builder.reading():
                self.loaded.append(self._recipe.build())
            if framework_of(self.loaded[0]) != "torch":
                raise InvalidRequestError("for a Paddle layer, use put_module() and bind()")
        return self.loaded[0]

    def write(self, draft: Draft) -> None:
        from shmtensor._models.torch import proofs, skeletons

        model = self.load()
        if self._recipe.skeleton:
            skeletons.refuse_extra_state(model)
        draft.stamps = self.builder.stamps
        flat = flatten(model, self.dtype, self._recipe.keep_private)
        build = self._recipe.skeleton
        skeleton = proofs.Skeleton(lambda: from_skeleton(build, flat.notes)) if build else None
        flat.notes[proofs.NOTE] = proofs.note_on(model, skeleton, is_cast=bool(self.dtype))
        draft.write(flat, stay_leased=True)

    def from_skeleton(self, name: str, grant: Grant, view: Viewing, is_deployed: bool) -> Any:
        """The model, with no load. Raises `Mismatch` if that would not be the loaded model."""
        from shmtensor._models.torch import proofs

        assert self._recipe.skeleton
        notes = notes_of(grant)
        proofs.refuse_if_disproved(notes)
        model = from_skeleton(self._recipe.skeleton, notes, is_deployed)
        self.builder.skip_draws()  # the skeleton may have drawn too
        bind(name, model, grant, view, keep_private=False)
        exactly = self._recipe.build is not None and not is_deployed
        has_other_weights = is_deployed or bool(self.dtype)
        return proofs.complete(model, notes, exactly=exactly, has_other_weights=has_other_weights)

    def equals_own(self, built: Grant) -> bool:
        """Whether all weights are equal, as they are under any seed if a checkpoint gives them."""
        from shmtensor._models import comparing

        try:
            return comparing.differences(self.load(), built, self.dtype) == set()
        finally:
            libc.end_openmp_threads()

    def agrees(self, built: Grant) -> bool:
        """Whether the caller may swap its weights for these: all that are not random are equal.

        The generators' states cannot tell which are random, since a model draws its initial values
        even if a checkpoint then replaces them. So a caller that finds differences builds once
        more. A weight that comes out the same both times is one that it means to have.
        """
        from shmtensor._models import comparing

        if self._recipe.skeleton:
            return True
        try:
            differing = comparing.differences(self.load(), built, self.dtype)
            if not differing:
                return differing is not None
            first = comparing.digests_of(self.loaded.pop(), differing)
            gc.collect()  # a model may refer to itself, and two must not be in memory at once
            second = comparing.digests_of(self.load(), differing)
            return not first.items() & second.items()
        finally:
            libc.end_openmp_threads()  # a cast starts them, and a server may fork from C next


def _with_any_dtype(fingerprint: object) -> list[object]:
    """Asking for another dtype does not make an explicit fingerprint new to a name."""
    from shmtensor._frameworks.torch import casting, tensors

    if fingerprint is None:
        return []
    floating = filter(casting.is_castable, tensors.DTYPES.values())
    return [fingerprint, *((fingerprint, str(dtype)) for dtype in floating)]


def _in_dtype(name: str, grant: Grant, dtype: Any, wait: float | None) -> Grant:
    """A version that the caller may not replace, or if that has another dtype, a cast of it.

    The cast is an entry of its own, which all callers with this dtype share.
    """
    from shmtensor._models import comparing

    shared, _ = trees.view(grant.hold.ticket().claim(), Viewing())
    if not isinstance(shared, dict):
        return grant  # for `bind` to refuse
    states = {key: shared.pop(key) for key in list(shared) if is_extra_state(key)}
    if not comparing.needs_cast(shared, notes_of(grant), dtype):
        return grant

    def write(draft: Draft) -> None:
        flat = flatten_tensors(shared, states, dtype, notes_of(grant))
        draft.write(flat, stay_leased=True)

    try:
        if grant.reply.writable:
            raise InvalidRequestError(
                f"{name!r} was made by share() in another dtype than {dtype}, and a cast would "
                "miss later writes; omit dtype="
            )
        cast_name = f"cast/{str(dtype).removeprefix('torch.')}/{name}"[:MAX_NAME_LENGTH]
        terms = Begin(cast_name, idle_ttl=_CAST_IDLE_TTL, evictable=True, is_derived=True)
        if grant.entry().strategy == "cuda_ipc":  # as the driver may be unable to export fds
            terms.strategy = "cuda_ipc"
        connection = grant.hold.connection
        return publish.get_or_build(connection, terms, write, grant.reply.version_id, wait=wait)
    finally:
        give_up(grant)
