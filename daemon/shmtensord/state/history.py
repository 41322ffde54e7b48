"""The versions that were current once and still exist, and the ways to look them up."""

from collections import OrderedDict
from collections.abc import Collection, Iterator

from shmtensord.state.model import Key, Version


class History:
    """Indexes of the kept and the retired versions. The table of versions keeps them in step."""

    def __init__(self) -> None:
        self.by_number: dict[tuple[Key, int], Version] = {}
        self._kept: dict[Key, OrderedDict[Version, None]] = {}
        self._replaced: dict[Key, dict[str, dict[Version, None]]] = {}  # by their fingerprints

    def kept(self, key: Key) -> Collection[Version]:
        """Oldest first."""
        return self._kept.get(key, ())

    def replaced(self, key: Key, fingerprint: str) -> Iterator[Version]:
        """Newest first. Those from before the name was last deleted are left out."""
        return reversed(self._replaced.get(key, {}).get(fingerprint, {}))

    def file(self, key: Key, version: Version) -> None:
        """Call this when a version has become kept or retired."""
        self.by_number[key, version.record.number] = version
        if version.state == "kept":
            self._kept.setdefault(key, OrderedDict())[version] = None
        else:
            self._unkeep(key, version)

    def take_back(self, key: Key, version: Version) -> None:
        """Call this when a kept version becomes current again."""
        del self.by_number[key, version.record.number]
        self._unkeep(key, version)

    def _unkeep(self, key: Key, version: Version) -> None:
        if version in self.kept(key):
            del self._kept[key][version]
            if not self._kept[key]:
                del self._kept[key]

    def note_replaced(self, key: Key, version: Version) -> None:
        fingerprint = version.record.terms.fingerprint
        if fingerprint is not None:
            self._replaced.setdefault(key, {}).setdefault(fingerprint, {})[version] = None

    def note_deleted(self, key: Key) -> None:
        self._replaced.pop(key, None)

    def forget(self, key: Key, version: Version) -> None:
        """Call this when a retired version is gone."""
        self.by_number.pop((key, version.record.number), None)
        groups = self._replaced.get(key, {})
        fingerprint = version.record.terms.fingerprint or ""
        if version in groups.get(fingerprint, ()):
            del groups[fingerprint][version]
            if not groups[fingerprint]:
                del groups[fingerprint]
            if not groups:
                del self._replaced[key]
