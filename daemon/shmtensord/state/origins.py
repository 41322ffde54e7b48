"""Built and deployed versions, and the fingerprints that each name has had.

A builder replaces a deployed version only for an explicit fingerprint that the name has never had.
So that history must last as long as the name's version numbers do, through crashes and deletes. It
lives in their table: each fingerprint of a name has a row there, its *mark*.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator

from shmtensor._units import MIB
from shmtensor._wire.entry import Origin
from shmtensor._wire.replies import MAX_FINGERPRINTS
from shmtensord.state.model import Key, Record, Terms

MAX_LINEAGE_BYTES = 2 * MIB  # of names and fingerprints
_MAX_ENDS = 10_000
_Spellings = tuple[str, ...] | None
_OF_A_DTYPE_ALONE = re.compile(r"data:\[None, 'torch\.\w+'\]")


def origin_of(terms: Terms) -> Origin:
    """A record with no origin counts as deployed, unless it has a fingerprint to build it by."""
    if terms.kind != "tree":
        return "built"
    if terms.origin:
        return terms.origin
    if terms.fingerprint is None or _OF_A_DTYPE_ALONE.fullmatch(terms.fingerprint):
        return "deployed"
    return "built"


def mark(key: Key, fingerprint: str) -> Key:
    """No name is the same as a mark, since names are printable."""
    return Key(key.owner, f"{key.name}\0{fingerprint}")


def lives_mark(key: Key) -> Key:
    """The row of a name whose deploy has been followed. It rises each time that the name ends."""
    return Key(key.owner, f"{key.name}\1")


def mark_of(record: Record) -> Key | None:
    """None unless it is a named tree with an explicit fingerprint."""
    terms = record.terms
    if terms.fingerprint is None or terms.is_derived or terms.kind != "tree" or not record.key:
        return None
    return mark(record.key, terms.fingerprint)


class Lineage:
    """The fingerprints of the names that were last built or followed, and when names have ended.

    The table of numbers has only digests, and cannot list a name's fingerprints. This can, for the
    followers, who carry them through a full stop.
    """

    def __init__(self) -> None:
        self._fingerprints: OrderedDict[Key, dict[str, _Spellings]] = OrderedDict()
        self._size = 0
        self.on_new: Callable[[Key, str], None] = lambda *_: None
        self._ends: OrderedDict[Key, float] = OrderedDict()

    def note(self, key: Key, fingerprint: str, spellings: _Spellings = None) -> None:
        """A builder gives all its `spellings` if the name has had none of them, and else `()`."""
        known = self._fingerprints.setdefault(key, {})
        self._fingerprints.move_to_end(key)
        is_unseen = fingerprint not in known
        if known.get(fingerprint) is None:
            known[fingerprint] = spellings
        if is_unseen:
            self._size += _size_of(key, fingerprint)
            if len(known) > MAX_FINGERPRINTS:
                self._forget_oldest(key)
            while self._size > MAX_LINEAGE_BYTES:
                self._forget_oldest(next(iter(self._fingerprints)))
            self.on_new(key, fingerprint)

    def _forget_oldest(self, key: Key) -> None:
        known = self._fingerprints[key]
        oldest = next(iter(known))
        del known[oldest]
        self._size -= _size_of(key, oldest)
        if not known:
            del self._fingerprints[key]

    def __iter__(self) -> Iterator[tuple[Key, str]]:
        return ((key, each) for key, known in self._fingerprints.items() for each in known)

    def of(self, key: Key) -> list[str]:
        """The fingerprints that were given for a name. Not each has led to a version."""
        return list(self._fingerprints.get(key, ()))

    def spellings_if_new(self, key: Key, fingerprint: str) -> tuple[str, ...]:
        """Empty if the name is known to have had the fingerprint before its builder came."""
        spellings = self._fingerprints.get(key, {}).get(fingerprint)
        return (fingerprint,) if spellings is None else spellings

    def note_end(self, key: Key, now: float) -> None:
        self._ends[key] = now
        self._ends.move_to_end(key)
        if len(self._ends) > _MAX_ENDS:
            self._ends.popitem(last=False)

    def ended_at(self, key: Key) -> float:
        """When the name was last deleted or evicted, or expired. 0 if it was not."""
        return self._ends.get(key, 0)


def _size_of(key: Key, fingerprint: str) -> int:
    return len(f"{key.name}{fingerprint}".encode()) + 200  # with what Python's objects take
