"""A request's fields, each checked as it is read."""

import math
from typing import Any, TypeVar, get_args

from shmtensor._os.handles import Handle
from shmtensor._segments import Strategy
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import InvalidRequestError
from shmtensord.state import access
from shmtensord.state.model import Key, Peer, Terms

T = TypeVar("T")

_MAX_TEXT = 4096
_STRATEGIES = get_args(Strategy)


class Fields:
    def __init__(self, message: Message) -> None:
        self._message = message

    def need(self, name: str, kind: type[T]) -> T:
        value = self.optional(name, kind)
        if value is None:
            raise InvalidRequestError(f"the request has no {name!r}")
        return value

    def optional(self, name: str, kind: type[T]) -> T | None:
        """Numbers must be finite and not negative, and text short."""
        value: Any = self._message.get(name)
        if value is None:
            return None
        if (found := type(value)) is not kind and (found, kind) != (int, float):
            raise InvalidRequestError(f"{name} must be {kind.__name__}, not {found.__name__}")
        if found is str:
            if len(value) > _MAX_TEXT:
                raise InvalidRequestError(f"{name} must be at most {_MAX_TEXT} characters long")
        elif (found is int or found is float) and not 0 <= value < math.inf:
            raise InvalidRequestError(f"{name} must be finite and not negative, not {value}")
        checked: T = value
        return checked

    def list_of(self, name: str, kind: type[T]) -> list[T]:
        values = self.optional(name, list) or []
        for value in values:
            if type(value) is not kind:
                raise InvalidRequestError(f"{name} must be a list of {kind.__name__}")
        return values


class Request(Fields):
    def __init__(self, message: Message, peer: Peer, inbox: dict[str, list[Handle]]) -> None:
        self._message, self.peer = message, peer
        self.id = self.need("id", str)
        self.handles = inbox.pop(self.id, [])
        self.op = self.need("op", str)
        # Seconds for which it may wait: none if absent, and forever if nil.
        self.wait = (
            math.inf if message.get("wait", 0) is None else self.optional("wait", float) or 0
        )

    def _account(self, name: str) -> str | int | None:
        """A user or a group, by name or by number."""
        if (value := self._message.get(name)) is None:
            return None
        found = self.optional(name, int) if type(value) is int else self.optional(name, str)
        if str(found).isdecimal() and int(str(found)) >= 1 << 32:
            raise InvalidRequestError(f"{name} is too large for a user or a group")
        return found

    @property
    def owner(self) -> int:
        return self.peer.uid if (user := self._account("owner")) is None else access.uid_of(user)

    @property
    def key(self) -> Key:
        return Key(self.owner, protocol.check_name(self._message.get("name")))

    def terms(self, default_strategy: Strategy) -> Terms:
        strategy: Any = self.optional("strategy", str) or default_strategy
        if strategy not in _STRATEGIES:
            raise InvalidRequestError(
                f"unknown strategy {strategy!r}; choose from {', '.join(_STRATEGIES)}"
            )
        readers = self._account("readers")
        return Terms(
            owner=self.owner,
            readers=None if readers is None else access.gid_of(readers),
            name=None if self._message.get("name") is None else self.key.name,
            strategy=strategy,
            writable=bool(self.optional("writable", bool)),
            metadata=protocol.check_metadata(self.optional("metadata", bytes) or Terms.metadata),
            fingerprint=self.optional("fingerprint", str),
            if_version=self.optional("if_version", int),
            idle_ttl=self.optional("idle_ttl", float),
            evictable=bool(self.optional("evictable", bool)),
            device=self.optional("device", str),
        )
