"""`get_or_create_module`: the first caller publishes its model, and every caller binds one.

With a skeleton, only the first caller loads, and the others bind a model that has no weights yet.
Without one, every caller has to load in order to have a model at all. They then take turns, so
that the machine never has more than one private copy of the weights.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from shmtensor._entries import publish, read
from shmtensor._entries.draft import Draft
from shmtensor._frameworks.trees import Viewing
from shmtensor._models.weights import bind, flatten, framework_of, from_skeleton, notes_of
from shmtensor._session.connection import Connection
from shmtensor._tree.manifest import Manifest
from shmtensor._wire.commands import Begin, Get
from shmtensor._wire.limits import check_name
from shmtensor.errors import InvalidRequestError, NotFoundError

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
    from shmtensor._frameworks.torch import casting
    from shmtensor._models.torch import skeletons

    build, skeleton, fingerprint, dtype, keep_private = recipe
    if skeleton and keep_private:
        raise InvalidRequestError(
            "a skeleton has no values for the weights that keep_private leaves; omit skeleton="
        )
    name = check_name(terms.name)
    if dtype is not None:  # it becomes part of the fingerprint, so that another dtype rebuilds
        wanted = casting.floating_dtype(dtype)
        if fingerprint is not None or not _was_deployed(connection, Get(name, terms.owner), wanted):
            fingerprint = (fingerprint, str(wanted))
    loaded: list[M] = []

    def load() -> Any:
        """The model from `build`, which is called at most once."""
        if not loaded:
            with skeletons.empty_parameters(False):
                loaded.append(build())
            if framework_of(loaded[0]) != "torch":
                raise InvalidRequestError("for a Paddle layer, use put_module() and bind()")
        return loaded[0]

    def write(draft: Draft) -> None:
        if skeleton:
            skeletons.refuse_extra_state(load())
        draft.write(flatten(load(), dtype, keep_private), stay_leased=True)

    with contextlib.ExitStack() as stack:
        if skeleton is None:
            stack.enter_context(publish.one_at_a_time(connection, name, wait))
            load()
        grant = publish.get_or_build(
            connection, terms, write, fingerprint, version, min_version, wait
        )
        model: M = from_skeleton(skeleton, notes_of(grant)) if skeleton and not loaded else load()
        return bind(name, model, grant, view, keep_private)


def _was_deployed(connection: Connection, command: Get, dtype: object) -> bool:
    """Whether a `put` or a `clone` has given the name weights of this dtype.

    A worker that starts afterwards must take those, and not build the first ones again.
    """
    from shmtensor._frameworks.torch import casting, tensors

    command.describe = True
    try:
        grant = read.acquire(connection, command)
    except NotFoundError:
        return False
    found = {
        tensors.DTYPES.get(each.dtype) for each in Manifest.decode(grant.reply.manifest).layouts
    }
    floating = {each for each in found if each and casting.is_castable(each)}
    return grant.entry().fingerprint is None and floating == {dtype}
