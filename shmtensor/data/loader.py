"""torch's DataLoader, with batches that travel through reused slots of shared memory."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch.utils.data

from shmtensor.client import Client, connect
from shmtensor.data import batches

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments, and yields the same batches in the same order.

    `client` names the daemon; by default it is that of `shmtensor.connect()`.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co] | Sequence[T_co],
        *args: Any,
        client: Client | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(client, Client | None):
            raise TypeError(f"client= takes what shmtensor.connect() returns, not {client!r}")
        super().__init__(cast(Any, dataset), *args, **kwargs)
        self.client = client

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:  # nothing travels, so no daemon is needed
            return super()._get_iterator()
        self.client = self.client or connect()
        self.client.connection.open()
        stand_in = copy.copy(self)  # `collate_fn` stays the user's, for code that reads it
        stand_in.collate_fn, receiver = batches.open_route(self.client.connection, self.collate_fn)
        iterator: Any = super(DataLoader, stand_in)._get_iterator()
        iterator.shmtensor_receiver = receiver
        return iterator
