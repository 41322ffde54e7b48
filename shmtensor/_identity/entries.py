"""Stamps of entries, for code that reads them. `_entries/audit.py` reports each such read."""

import hashlib
import os
from pathlib import Path

import msgspec

from shmtensor._entries import audit
from shmtensor._session.connection import Connection, any_connection_to
from shmtensor._wire.commands import Info, ListEntries
from shmtensor._wire.entry import Entry
from shmtensor.errors import NotFoundError, ShmTensorError

_Fields = tuple[str, bytes, str, str | int | None, int | None]


def subject(
    event: str, address: Path, name: str, owner: str | int | None, version: int | None
) -> bytes:
    return msgspec.msgpack.encode([event, bytes(address), name, owner, version])


def stamp(subject: bytes) -> bytes:
    """A version's number alone would not do, since a daemon that has stopped may use it again."""
    event, address, name, owner, version = msgspec.msgpack.decode(subject, type=_Fields)
    connection = any_connection_to(Path(os.fsdecode(address)))
    try:
        found = _entries(connection, event, Info(name, owner, version))
    except NotFoundError:
        found = []
    except ShmTensorError:
        return os.urandom(16)  # which no later stamp equals
    versions = sorted(repr((each.name, each.version, each.created)) for each in found)
    return hashlib.sha256("".join(versions).encode()).digest()[:16] if found else b""


def _entries(connection: Connection, event: str, wanted: Info) -> list[Entry]:
    if event == audit.LIST:
        listing = connection.call(ListEntries(wanted.name), patience=0).reply
        return [each.unpacked() for each in listing.entries]
    entry = connection.call(wanted, patience=0).reply.entry.unpacked()
    # A built version stands for its code and its inputs, which count by themselves.
    return [] if event == audit.BUILD and entry.origin == "built" else [entry]
