"""`update` with a module in place of a tree."""

import sys
from collections.abc import Mapping
from typing import Any

from shmtensor._entries import update
from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._models.weights import notes_of
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Ticket
from shmtensor._wire.commands import Begin
from shmtensor._wire.entry import Entry


def is_model(value: object) -> bool:
    """Whether it is a torch module, or a dict of them."""
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    parts = value.values() if isinstance(value, Mapping) and value else [value]
    return all(isinstance(part, module) for part in parts)


def push(
    connection: Connection, terms: Begin, model: Any, dtype: object, wait: float | None
) -> Entry:
    """Make the next version compute what the model does. If it is sharded, all ranks call."""
    from shmtensor._models.torch import adapters, sharded, training

    def job(gather: adapters.Gather) -> Entry:
        def changes(base: Ticket) -> object:
            with update.racing_with_put(terms):
                grant = base.claim()
            old = trees.view(grant, Viewing())[0]
            return training.changes(model, old, notes_of(grant), gather, dtype)

        return update.update(connection, terms, changes, None, wait)

    return sharded.on_first_rank(model, job)
