"""Slots for a DataLoader that another library builds."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from shmtensor._items.loader.sender import Sender
from shmtensor.client import Client, connect


class SlotCollator:
    """A `collate_fn` with which any of torch's DataLoaders sends its batches through slots.

    It must be the last step in a worker, since there it returns a parcel in place of the batch.
    Outside a worker it just calls `collate_fn`, which is torch's default if it is None.
    """

    def __init__(
        self, collate_fn: Callable[..., Any] | None = None, *, client: Client | None = None
    ) -> None:
        if isinstance(collate_fn, SlotCollator):
            collate_fn = collate_fn.collate_fn
        self.collate_fn: Callable[..., Any] = collate_fn or default_collate
        self._sender = Sender((client or connect()).connection, None, self.collate_fn)

    def __call__(self, samples: Any) -> Any:
        return self._sender(samples) if get_worker_info() else self.collate_fn(samples)

    def __getattr__(self, name: str) -> Any:
        """The attributes of `collate_fn`. transformers' `Trainer` looks for its `tokenizer`."""
        if name.startswith("_") or name == "collate_fn":
            raise AttributeError(f"'SlotCollator' object has no attribute {name!r}")
        return getattr(self.collate_fn, name)
