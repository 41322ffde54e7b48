"""torch's DataLoader, with batches that travel through reused slots of shared memory."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch.utils.data

from shmtensor._items.loader import parcels
from shmtensor._items.loader.sender import Sender
from shmtensor._items.loader.worker_context import WorkerContext
from shmtensor.client import Client, connect
from shmtensor.data._cached_dataset import CachedDataset
from shmtensor.data._collator import SlotCollator

T_co = TypeVar("T_co", covariant=True)

_TORCHS_CONTEXT: Any = torch.utils.data.DataLoader.multiprocessing_context  # a property


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments, and yields the same batches in the same order.

    `client` names the daemon; by default it is that of `shmtensor.connect()`.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co] | Sequence[T_co] | CachedDataset,
        *args: Any,
        client: Client | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(client, Client | None):
            raise TypeError(f"client= takes what shmtensor.connect() returns, not {client!r}")
        super().__init__(cast(Any, dataset), *args, **kwargs)
        self.client = client

    @property
    def multiprocessing_context(self) -> Any:
        """With workers, a context that starts them as the given one does, and adds the slots.

        Accelerate's `prepare()` drops this loader and builds one of torch's from its attributes.
        This is the attribute that brings the slots along.
        """
        given = _TORCHS_CONTEXT.fget(self)
        if self.num_workers == 0:
            return given
        return WorkerContext(given, partial(SlotCollator, client=self.client))

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _TORCHS_CONTEXT.fset(self, context)

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:  # nothing travels, so no daemon is needed
            return super()._get_iterator()
        self.client = self.client or connect()
        connection = self.client.connection
        connection.open()
        collate_fn = self.collate_fn
        if type(collate_fn) is SlotCollator:
            collate_fn = collate_fn.collate_fn
        key, receiver = parcels.open_route(connection)
        stand_in = copy.copy(self)  # `collate_fn` stays the user's, for code that reads it
        stand_in.collate_fn = Sender(connection, key, collate_fn)
        iterator: Any = super(DataLoader, stand_in)._get_iterator()
        iterator.shmtensor_receiver = receiver  # so the workers' arenas are unmapped when it dies
        return iterator
