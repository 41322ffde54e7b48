"""`update` with a module in place of a tree."""

import sys
from collections.abc import Mapping
from typing import Any

from shmtensor._entries import update
from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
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
    """Publish what the model has trained as the next version. If it is sharded, all ranks call."""
    from shmtensor._models.torch import sharded, training

    def job(gather: training.Gather) -> Entry:
        def changes(base: Ticket) -> object:
            with update.racing_with_put(terms):
                grant = base.claim()
            return training.changes(model, trees.view(grant, Viewing())[0], gather, dtype)

        return update.update(connection, terms, changes, None, wait)

    return sharded.on_first_rank(model, job)
