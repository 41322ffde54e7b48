"""The keyword options of publishing and reading calls. The daemon checks the values it uses."""

import math
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, Self, TypedDict, get_args

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks import Framework
from shmtensor._os.digests import sha256
from shmtensor._segments import Mode, Strategy
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import InvalidRequestError

Key = str | int


class PutOptions(TypedDict, total=False):
    metadata: Mapping[str, Any] | None
    strategy: Strategy | None
    device: Any
    if_version: int | None
    idle_ttl: float | None
    evictable: bool
    readers: str | int | None
    owner: str | int | None


class FollowOptions(TypedDict, total=False):
    min_version: int | None
    wait: float | None
    keys: Iterable[Key] | None
    framework: Framework
    mode: Mode | None
    owner: str | int | None


class GetOptions(FollowOptions, total=False):
    version: int | None


class PutAndGetOptions(PutOptions, GetOptions, total=False):
    pass


class Viewing(NamedTuple):
    """The options that shape the tensors, and that the daemon never sees."""

    keys: tuple[Key, ...] | None = None
    framework: Framework = "torch"
    mode: Mode | None = None

    @classmethod
    def of(cls, options: FollowOptions) -> Self:
        keys, mode = options.get("keys"), options.get("mode")
        if mode is not None and mode not in _MODES:
            raise InvalidRequestError(f"unknown mode {mode!r}; choose from {', '.join(_MODES)}")
        if keys is not None:
            keys = (keys,) if isinstance(keys, str | int) else tuple(keys)
        framework = options.get("framework", "torch")
        frameworks.adapter(framework)
        return cls(keys, framework, mode)


_MODES = get_args(Mode)


def check(options: Mapping[str, Any], known: type[Mapping[str, object]]) -> None:
    for key in options:
        if key not in known.__annotations__:
            raise TypeError(
                f"unknown option {key!r}; choose from {', '.join(known.__annotations__)}"
            )


def selection(name: str, options: GetOptions) -> Message:
    """The request fields that pick a version."""
    return {
        "name": name,
        "owner": options.get("owner"),
        "version": options.get("version"),
        "min_version": options.get("min_version"),
    }


def waiting(options: GetOptions, default: float | None = 0) -> float | None:
    wait = options.get("wait", default)
    if wait is not None and not (isinstance(wait, (int, float)) and wait >= 0):
        raise InvalidRequestError(f"wait is a number of seconds, or None for forever, not {wait!r}")
    return None if wait is None or wait == math.inf else float(wait)


def terms(name: str | None, options: PutOptions, fingerprint: object = None) -> Message:
    """The request fields that begin a version."""
    if (device := options.get("device")) is not None and (device := str(device)) != "cpu":
        from shmtensor._segments import cuda as cuda_ipc

        device = cuda_ipc.name_of(options["device"])
    metadata = options.get("metadata")
    return {
        "name": name,
        "metadata": None if metadata is None else _packed(metadata),
        "fingerprint": _fingerprint_text(fingerprint),
        "strategy": options.get("strategy"),
        "device": device,
        "owner": options.get("owner"),
        "readers": options.get("readers"),
        "if_version": options.get("if_version"),
        "idle_ttl": options.get("idle_ttl"),
        "evictable": options.get("evictable", False),
    }


def _packed(metadata: object) -> bytes:
    if not isinstance(metadata, Mapping):
        raise InvalidRequestError(f"metadata must be a dict, not {type(metadata).__name__}")
    return protocol.encode(dict(metadata))


def _fingerprint_text(fingerprint: object) -> str | None:
    if fingerprint is None or isinstance(fingerprint, str):
        return fingerprint
    text = _spelt_out(fingerprint)
    return "data:" + (text if len(text) < 200 else sha256(text.encode()).hex())


def _spelt_out(value: object) -> str:
    """The same text in every process, and another for any other value."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(map(_spelt_out, value.items())))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt_out, value))}]"
    if isinstance(value, int | float | str | bytes | PurePath | None):
        return ascii(value)
    raise InvalidRequestError(f"a fingerprint is a str, or other plain data, not {value!r:.80}")
