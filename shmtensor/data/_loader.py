"""torch's DataLoader, with batches that travel through reused slots of shared memory."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch.utils.data

from shmtensor._items.loader import parcels
from shmtensor.client import Client, connect
from shmtensor.data._cached_dataset import CachedDataset
from shmtensor.data._collator import SlotCollator

T_co = TypeVar("T_co", covariant=True)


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
    def collate_fn(self) -> Callable[..., Any]:
        """The user's own, except for Accelerate.

        Its `prepare()` builds one of torch's loaders from our attributes, and has no hook. So it
        gets a `collate_fn` that brings the slots along.
        """
        own: Callable[..., Any] = vars(self)["collate_fn"]
        is_accelerate = sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader"
        return SlotCollator(own, client=self.client) if is_accelerate and self.num_workers else own

    @collate_fn.setter
    def collate_fn(self, function: Callable[..., Any]) -> None:
        vars(self)["collate_fn"] = function

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:  # nothing travels, so no daemon is needed
            return super()._get_iterator()
        self.client = self.client or connect()
        self.client.connection.open()
        stand_in = copy.copy(self)  # `collate_fn` stays the user's, for code that reads it
        own = (
            self.collate_fn.collate_fn if type(self.collate_fn) is SlotCollator else self.collate_fn
        )
        stand_in.collate_fn, receiver = parcels.open_route(self.client.connection, own)
        iterator: Any = super(DataLoader, stand_in)._get_iterator()
        iterator.shmtensor_receiver = receiver
        return iterator
