"""A list of records in shared memory, which workers read without each making a copy."""

from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import Metadata, terms_of
from shmtensor._identity.builders import Builder
from shmtensor._items.codecs import Codec
from shmtensor._items.shared_list import packing
from shmtensor._items.shared_list.packed_list import PackedList
from shmtensor._wire.limits import Strategy
from shmtensor.client import Client, connect

T = TypeVar("T")


class SharedList(PackedList[T]):
    """An immutable sequence of records, packed once and decoded on access.

    It pickles as a small handle. Without a `name`, it goes away with its last holder. The options
    from `metadata` on are those of `Client.put`.
    """

    def __init__(
        self,
        items: Iterable[T],
        *,
        name: str | None = None,
        client: Client | None = None,
        codec: Codec | None = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> None:
        options = (
            metadata,
            strategy,
            device,
            if_version,
            idle_ttl,
            evictable,
            readers,
            owner,
            keep,
        )
        terms = terms_of(name, *options, may_be_unnamed=True)
        with Draft((client or connect()).connection, terms).begin() as draft:
            draft.commit(packing.write(draft, items, codec), stay_leased=True)
        self._attach(draft.lease(), codec)

    @classmethod
    def get_or_create(
        cls,
        name: str,
        build: Callable[[], Iterable[T]],
        *,
        fingerprint: object = None,
        client: Client | None = None,
        codec: Codec | None = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Self:
        """One process packs `build()` while the others wait, as in `Client.get_or_create`."""
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        connection = (client or connect()).connection
        builder = Builder(fingerprint, build, "list", codec)

        def write(draft: Draft) -> None:
            with builder.reading():  # a generator reads its files only as it is packed
                manifest = packing.write(draft, build(), codec)
            draft.stamps = builder.stamps
            draft.commit(manifest, stay_leased=True)

        grant = builder.get_or_build(connection, terms, write)
        shared = cls.__new__(cls)
        shared._attach(grant, codec)
        return shared

    def __repr__(self) -> str:
        name = "" if self.entry.name is None else f" {self.entry.name!r}"
        return f"<SharedList{name} of {len(self)} records>"
