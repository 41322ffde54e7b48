"""Which version a name has, for code that reads entries."""

import os
from pathlib import Path

import msgspec

from shmtensor._session.connection import any_connection_to
from shmtensor._wire.commands import Info
from shmtensor.errors import NotFoundError, ShmTensorError

_Fields = tuple[bytes, str, str | int | None, int | None]


def subject(address: Path, name: str, owner: str | int | None, version: int | None) -> bytes:
    """From the arguments of `read.AUDIT_EVENT`."""
    return msgspec.msgpack.encode([bytes(address), name, owner, version])


def stamp(subject: bytes) -> bytes:
    """A number alone would not do, since a daemon that has stopped may give it out again."""
    address, name, owner, version = msgspec.msgpack.decode(subject, type=_Fields)
    connection = any_connection_to(Path(os.fsdecode(address)))
    try:
        entry = connection.call(Info(name, owner, version), patience=0).reply.entry.unpacked()
    except NotFoundError:
        return b""
    except ShmTensorError:
        return os.urandom(16)  # which no later stamp equals
    return repr((entry.version, entry.created)).encode()
