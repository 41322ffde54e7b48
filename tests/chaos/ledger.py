"""Everything that anyone has seen of each version, which must add up to one history."""

import bisect
from collections import Counter, defaultdict

from tests.chaos.orders import PUBLISHING, UPDATED_KEYS


class Ledger:
    def __init__(self):
        self.floors = Counter()  # by name: no later call may find a lower version
        self._orders = {}  # that publish, by stamp
        self._refused = set()  # stamps that must never be seen
        self._sightings = []  # since the last check
        self._stamps = {}  # by name and version
        self._parts = defaultdict(dict)  # by name and version: the stamp of each tensor
        self._versions = {}  # by stamp
        self._conditional = []

    def expect(self, order):
        if order.kind in PUBLISHING:
            self._orders[order.stamp] = order

    def refuse(self, order):
        self._refused.add(order.stamp)

    def forget_memory(self):
        """After a reboot, only the names on disk go on with their version numbers."""
        self.check()
        for by_version in (self._stamps, self._parts):
            for key in [key for key in by_version if "/disk" not in key[0]]:
                del by_version[key]
        self._conditional = [each for each in self._conditional if each[0].strategy == "disk"]
        self.floors = Counter({name: n for name, n in self.floors.items() if "/disk" in name})

    def note(self, order, outcome):
        for sighting in outcome.sightings:
            self._sightings.append((order, sighting))
            if sighting.version:
                floor = sighting.version + (order.kind == "delete")
                self.floors[order.name] = max(self.floors[order.name], floor)
                if outcome.if_version:
                    self._conditional.append((order, outcome.if_version, sighting.version))

    def check(self):
        """Only while no order is under way, since one that fails may not have been seen."""
        stamps = self._stamps
        versions = self._versions
        parts = self._parts
        for order, seen in self._sightings:
            self._check_origin(order, seen)
            if not seen.version:
                continue
            key, where = (order.name, seen.version), f"{order} saw {seen}"
            assert stamps.setdefault(key, seen.stamp) == seen.stamp, (
                f"{where}, and that number also stands for order {stamps[key]}"
            )
            writer, other = self._orders[seen.stamp], versions.get(seen.stamp, seen.version)
            # What was built becomes current again if its fingerprint is asked for while it is held.
            assert other == seen.version or writer.kind == "get_or_create", (
                f"{where}, which was also published as version {other}"
            )
            versions[seen.stamp] = max(other, seen.version)
            written = {f"seat{writer.seat}": seen.stamp} if writer.kind == "update" else {}
            for part, stamp in [*written.items(), *(seen.parts or {}).items()]:
                assert parts[key].setdefault(part, stamp) == stamp, (
                    f"{where}, and that number also stands for {parts[key]}"
                )
        self._check_freshness(versions)
        self._check_updates(parts)
        self._check_conditions(stamps)
        self._sightings.clear()

    def _check_origin(self, order, seen):
        """A version is all of what one order published under that name, or updates of that."""
        where, stamps = f"{order} saw {seen}", {seen.stamp, *(seen.parts or {}).values()} - {None}
        for stamp in stamps:
            writer = self._orders.get(stamp)
            assert writer, f"{where}, which no one published"
            assert writer.name == order.name, f"{where}, which belongs to {writer}"
            assert stamp not in self._refused, f"{where}, though {writer} failed"
            if order.kind == "get_or_create":
                assert writer.fingerprint == order.fingerprint, f"{where}: another fingerprint's"
            if order.kind == "build" and writer.kind == "build":
                assert not order.floor, f"{where}: a build has undone a deploy"
                assert writer is order, f"{where}: another identity's"
        if order.family == "updated":
            keys = UPDATED_KEYS
        else:
            assert len(stamps) == 1, f"{where}, which mixes versions"
            keys = ["only"] if writer.kind == "create" else list("abc")
        assert seen.parts is None or list(seen.parts) == keys, f"{where}, and not the keys {keys}"

    def _check_freshness(self, versions):
        for order, seen in self._sightings:
            version = seen.version
            if not version and order.family not in ("updated", "built"):
                version = versions.get(max(seen.parts.values()))
            assert not version or version >= order.floor, (
                f"{order} saw {seen}, after the name had reached version {order.floor}"
            )

    @staticmethod
    def _check_updates(parts):
        """Each updater has a key of its own, whose stamps rise. One that falls was lost."""
        latest = {}
        for (name, version), stamps in sorted(parts.items()):
            for part, stamp in stamps.items() if name.startswith("updated/") else ():
                assert stamp >= latest.get((name, part), 0), (
                    f"the update of order {latest[name, part]} is lost in {name} version {version}"
                )
                latest[name, part] = stamp

    def _check_conditions(self, seen):
        # A killed publisher's version may have been seen only by the `info` that gave if_version.
        known = sorted({*seen, *((order.name, wanted) for order, wanted, _ in self._conditional)})
        for order, wanted, version in self._conditional:
            _, before = known[bisect.bisect_left(known, (order.name, version)) - 1]
            assert before == wanted, f"{order} replaced version {before}, with if_version={wanted}"
