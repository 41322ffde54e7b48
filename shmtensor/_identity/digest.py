"""The digest of what some objects are.

Each object's digest is made from its description and its parts' digests. So it depends on values
alone, and not on addresses or on which equal values are one object. The walk has its own stack,
because a structure may be deeper than Python's.
"""

import hashlib
import itertools
import marshal
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PosixPath, PurePosixPath
from typing import Any

from shmtensor._identity import code, objects, spies
from shmtensor._identity.findings import Description, Findings, Underivable, fact
from shmtensor._identity.paths import HeldPaths
from shmtensor._os import limits
from shmtensor._wire.commands import ListEntries
from shmtensor._wire.entry import Entry

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_PLAIN = _ATOMS | {list, tuple, dict}
_PATHS = (PosixPath, PurePosixPath)
_MARSHAL_VERSION = 2  # later ones record which objects are shared or interned
_LONG = 32  # items, from which a container is worth trying to hash in one piece
_SLICE = 512  # the most items in such a piece
_BREADTH = 256  # the most parts that its items may have on one level, on average
_LONG_TEXT = 4096  # characters or bytes, from which a text is hashed once, however many hold it
_MAX_OBJECTS = 50_000_000  # an object can make up new parts for ever
_MAX_DEPTH = 200_000  # since each level of such parts takes far more memory than a finished object
_MAX_IMPORT_NAMES = 1000
_READS_VARIABLES = {"environ", "environb", "getenv", "getenvb"}
_READS_ARGUMENTS = {"argv", "orig_argv", "parse_args", "parse_known_args"}
# Native code talks to servers unseen. So we go by the libraries that do, and by servers' addresses.
_NATIVE_CLIENTS = frozenset(
    {"psycopg", "psycopg2", "MySQLdb", "mariadb", "pyodbc", "pymssql", "cx_Oracle", "connectorx"}
    | {"grpc", "pycurl", "confluent_kafka", "s3fs", "gcsfs", "adlfs"}
)
_SERVER_URL = re.compile(
    r"(?i)(?:jdbc:)?(postgres(?:ql)?|mysql|mariadb|mssql|oracle|redshift|grpc"
    r"|s3a?|gc?s|az|abfss?|hdfs)(?:\+\w+)?://"
)
_READS_ENTRIES = {"get", "get_many", "lease", "bind", "info"}
_LAST_WORD = re.compile(r"(\w+)\W*$")


@limits.refusing()
def of(*things: object, will_run: bool = False) -> str:
    """A digest that is the same in any process in which the things are the same.

    If they `will_run`, it stands for their results, so there is none if they may ask a server.
    """
    walk = _Walk()
    digest = hashlib.sha256(fact(sys.implementation.cache_tag))
    for thing in things:
        digest.update(walk.digest(_name_for(thing), thing))
    for each in walk.outside_inputs():
        digest.update(each)
    if will_run:
        _refuse_servers(walk.findings)
    for each in HeldPaths(walk.findings).facts():
        digest.update(each)
    return digest.hexdigest()


def _refuse_servers(findings: Findings) -> None:
    clients = findings.libraries & _NATIVE_CLIENTS
    if clients:
        raise Underivable(f"{min(clients)} (it reads from a server)")
    strings = itertools.chain(findings.constants, *findings.strings.values())
    url = next(filter(None, map(_SERVER_URL.match, strings)), None)
    if url:
        raise Underivable(f"an address that starts with {url[1]}:// (it leads to a server)")


def _listing(client: Any) -> list[Entry]:
    """Not through `client.list`, or a build that is under way would depend on every entry."""
    return [each.unpacked() for each in client.connection.call(ListEntries("*")).reply.entries]


def _name_for(thing: object) -> str:
    cls = type(thing)
    if cls.__name__ in ("function", "method"):
        return str(getattr(thing, "__name__", ""))
    return "dataset" if hasattr(cls, "__getitem__") and cls not in _PLAIN else cls.__name__


@dataclass(slots=True)
class _Step:
    """An object whose description is being read."""

    thing: Any
    label: str
    holder: str  # the nearest name on the way to it
    description: Description
    pieces: list[bytes]


class _Walk:
    def __init__(self) -> None:
        self.findings = Findings()
        self._stack: list[_Step] = []
        self._depths: dict[int, int] = {}  # of the objects on the stack
        self._digests: dict[int, bytes] = {}
        self._alive: list[object] = []  # so that no id in `_digests` is used again
        self._describers: dict[type, objects.Describer] = {}
        self._holders: dict[str, str] = {}

    def digest(self, label: str, thing: object) -> bytes:
        return self._run(iter([(label, thing)]))

    def _run(self, description: Description) -> bytes:
        stack = self._stack
        stack.append(_Step(None, "", "", description, []))
        try:
            while True:
                step = stack[-1]
                if self._advance(step):
                    continue
                if type(step.thing) in (set, frozenset):
                    step.pieces.sort()
                digest = hashlib.sha256(marshal.dumps(step.pieces, _MARSHAL_VERSION)).digest()
                stack.pop()
                if not stack:
                    return digest
                del self._depths[id(step.thing)]
                self._digests[id(step.thing)] = digest
                self._alive.append(step.thing)
                stack[-1].pieces.append(digest)
        except Exception as error:  # describing an object can run any library's code
            raise Underivable(self._obstacle(error)) from error

    def _advance(self, step: _Step) -> bool:
        """Read on in a description. True if it stopped at a part that has to be walked first."""
        for item in step.description:
            if isinstance(item, bytes):
                step.pieces.append(item)
                continue
            label, part = item
            holder = self._holder(label) if label else step.holder
            known = self._at_once(part, holder)
            if known is None:
                self._enter(part, label, holder)
                return True
            step.pieces.append(known)
        return False

    def _holder(self, label: str) -> str:
        if label not in self._holders:
            word = _LAST_WORD.search(label[-64:])
            self._holders[label] = word[1] if word else label
        return self._holders[label]

    def _at_once(self, part: Any, holder: str) -> bytes | None:
        cls = type(part)
        if cls in _ATOMS:
            if cls is str:
                self.findings.strings[holder].add(part)
            elif cls is bytes and len(part) < _LONG_TEXT:
                self.findings.strings[holder].add(os.fsdecode(part))
            if cls in (str, bytes) and len(part) >= _LONG_TEXT:
                return self._of_long_text(part)
            return marshal.dumps(part, _MARSHAL_VERSION)
        if cls in _PATHS:
            self.findings.strings[holder].add(str(part))
            return b"path" + marshal.dumps(str(part), _MARSHAL_VERSION)
        if part is sys.argv:
            self.findings.used.add("argv")
            return b"argv"
        if id(part) in self._depths:
            return fact("cycle", len(self._stack) - self._depths[id(part)])
        if cls.__name__ == "Client":
            self.findings.client_names.add(holder)
        return self._digests.get(id(part))

    def _of_long_text(self, text: str | bytes) -> bytes:
        if id(text) not in self._digests:
            data = text if isinstance(text, bytes) else marshal.dumps(text, _MARSHAL_VERSION)
            self._digests[id(text)] = type(text).__name__.encode() + hashlib.sha256(data).digest()
            self._alive.append(text)
        return self._digests[id(text)]

    def _enter(self, part: Any, label: str, holder: str) -> None:
        step = _Step(part, label, holder, iter(()), [])
        self._depths[id(part)] = len(self._stack)
        self._stack.append(step)
        if len(self._alive) + len(self._stack) > _MAX_OBJECTS:
            raise Underivable(f"it lies beyond the first {_MAX_OBJECTS:,} objects")
        if len(self._stack) > _MAX_DEPTH:
            raise Underivable(f"it is nested more than {_MAX_DEPTH:,} levels deep")
        if issubclass(type(part), spies.Spy):
            part = part.__wrapped__
        cls = type(part)
        if cls in (set, frozenset):
            step.description = _members(part)
        elif cls in _PLAIN and len(part) > _SLICE:
            step.description = _slices(part)
        elif cls in _PLAIN and len(part) >= _LONG and self._collect_if_plain(part, holder):
            step.pieces.append(marshal.dumps(part, _MARSHAL_VERSION))
        else:
            if cls not in self._describers:
                self._describers[cls] = objects.describer_for(cls)
            self.findings.label = label
            step.description = self._describers[cls](part, self.findings)

    def _collect_if_plain(self, container: Any, holder: str) -> bool:
        """Note the strings in it, if it is only a few levels of lists, tuples, dicts and atoms.

        Those must be small on average, as marshal writes a part out again for each that holds it.
        """
        level = [container]
        strings: set[str] = set()
        for _ in range(6):
            items = list(itertools.chain.from_iterable(level))
            for each in level:
                if type(each) is dict:
                    items += each.values()
            classes = set(map(type, items))
            if not classes <= _PLAIN:
                return False
            if classes & {str, bytes}:
                texts = [each for each in items if type(each) in (str, bytes)]
                if sum(map(len, texts)) > _LONG_TEXT * len(container):
                    return False
                if bytes in classes:
                    texts = [os.fsdecode(each) for each in texts if len(each) < _LONG_TEXT]
                strings.update(texts)
            if classes <= _ATOMS:
                self.findings.strings[holder] |= strings
                return True
            level = [each for each in items if type(each) not in _ATOMS]
            if sum(map(len, level)) > _BREADTH * len(container):
                return False
        return False

    def _obstacle(self, error: Exception) -> str:
        labels = [step.label for step in self._stack if step.label]
        if len(labels) > 12:
            labels[6:-5] = [".."]
        # A label with no dot or bracket in front is a variable, which the code before it names.
        where = "".join(each if each[0] in ".[" else f" -> {each}" for each in labels)
        cls = type(self._stack[-1].thing)
        name = f"{code.stable_name(cls.__module__)}.{cls.__qualname__}".removeprefix("builtins.")
        reason = f": {error}" if str(error) else ""
        return f"{where.removeprefix(' -> ')} (a {name}{reason})"

    def _held(self, names: Any) -> list[str]:
        """Those of `names` that occur among the strings in the state or the code."""
        groups = [self.findings.constants, *self.findings.strings.values()]
        wanted = set(names)
        return sorted(set().union(*(wanted & group for group in groups)))

    def outside_inputs(self) -> Iterator[bytes]:
        """What the code can reach by a string, once all of its strings are known."""
        findings = self.findings
        if findings.used & {"import_module", "__import__"}:
            yield self._run(self._modules_named())
        if findings.used & _READS_ARGUMENTS:
            yield self.digest("sys.argv", sys.argv[1:])
        if findings.used & _READS_VARIABLES:
            for name in self._held(os.environ):
                yield fact(name) + self.digest(name, os.environ[name])
        torch = sys.modules.get("torch")
        if "torch" in findings.libraries and torch:
            yield from _torch_settings(torch, findings.has_code)
        for label, state in findings.generators:
            if not label.startswith(".") or label[1:] in findings.used:
                yield state
        # `Reads` misses an entry that was got earlier and kept, or that a spawned process gets.
        if findings.pairs & set(itertools.product(findings.client_names, _READS_ENTRIES)):
            for client in findings.clients:
                entries = {each.name: each for each in _listing(client) if each.state == "current"}
                for name in self._held(entries):
                    yield fact(name, entries[name].version, entries[name].created)

    def _modules_named(self) -> Description:
        findings = self.findings
        strings = findings.constants.union(*findings.strings.values())
        names = [each for each in strings if each.replace(".", "_").isidentifier()]
        if len(names) > _MAX_IMPORT_NAMES:
            names = [each for each in names if each in findings.constants or each in sys.modules]
        for name in sorted(names):
            if not name.startswith("."):
                yield from code.describe_import(name, (), set(), findings)


def _torch_settings(torch: Any, has_code: bool) -> Iterator[bytes]:
    """Those that change what code computes, unless they are as torch begins."""
    if torch.get_default_dtype() != torch.float32:
        yield fact(torch.get_default_dtype())
    for device in ("cpu", "cuda"):
        if has_code and torch.is_autocast_enabled(device):
            yield fact(device, torch.get_autocast_dtype(device))


def _slices(container: Any) -> Description:
    """So that an item that is large, or not plain, slows down only its own slice."""
    kind = type(container)
    yield fact("slices", kind.__name__)
    items = list(container.items() if kind is dict else container)
    for start in range(0, len(items), _SLICE):
        yield "", kind(items[start : start + _SLICE])


def _members(members: set[Any] | frozenset[Any]) -> Description:
    """Named members go in the order of their names, since they can refer to one another."""
    yield fact(type(members).__name__)
    for member in sorted(members, key=_name_of):
        yield "", member


def _name_of(member: Any) -> str:
    if type(member) in _ATOMS:
        return ""
    if callable(member):
        return str(getattr(member, "__qualname__", ""))
    return str(getattr(member, "__dict__", {}).get("_name_", ""))  # of an enum's member
