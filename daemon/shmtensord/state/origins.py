"""Built and deployed versions, and the fingerprints that each name has had.

A builder replaces a deployed version only for an explicit fingerprint that the name has never had.
So that history must last as long as the name's version numbers do, through crashes and deletes. It
lives in their table: each fingerprint of a name has a row there, its *mark*.
"""

import re

from shmtensor._wire.entry import Origin
from shmtensord.state.model import Key, Record, Terms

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


def mark_of(record: Record) -> Key | None:
    """None unless it is a named tree with an explicit fingerprint."""
    terms = record.terms
    if terms.fingerprint is None or terms.is_derived or terms.kind != "tree" or not record.key:
        return None
    return mark(record.key, terms.fingerprint)
