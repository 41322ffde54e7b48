"""What each follower last said of itself. Nothing of this is stored: followers say it again."""

from collections.abc import Collection, Iterator
from typing import Literal

from shmtensor._wire.commands import Follow
from shmtensor._wire.entry import FollowerStatus
from shmtensord.state import access
from shmtensord.state.model import Key, Peer, Record
from shmtensord.state.origins import Lineage

Standing = Literal["current", "lagging", "stuck"]


class Followers:
    """A follower is a client's object that moves to each new version of a name."""

    def __init__(self) -> None:
        self.count = 0
        self.lineage = Lineage()
        self._keys: dict[str, dict[str, Key]] = {}  # by the peer's id, and then the follower's
        self._reports: dict[Key, dict[tuple[str, str], tuple[Peer, Follow]]] = {}

    def has(self, peer: Peer, follower_id: str, key: Key) -> bool:
        return self._keys.get(peer.id, {}).get(follower_id) == key

    def note(self, peer: Peer, key: Key, report: Follow) -> None:
        """Take in a follower's report, unless a later one has overtaken it."""
        place = (peer.id, report.follower)
        if self.has(peer, report.follower, key) and (
            self._reports[key][place][1].serial > report.serial
        ):
            return
        self.remove(peer, report.follower)
        self._keys.setdefault(peer.id, {})[report.follower] = key
        self._reports.setdefault(key, {})[place] = (peer, report)
        self.count += 1

    def remove(self, peer: Peer, follower_id: str) -> None:
        key = self._keys.get(peer.id, {}).pop(follower_id, None)
        if key:
            self.count -= 1
            del self._reports[key][peer.id, follower_id]
            if not self._reports[key]:
                del self._reports[key]

    def disconnect(self, peer: Peer) -> None:
        for follower_id in list(self._keys.get(peer.id, ())):
            self.remove(peer, follower_id)
        self._keys.pop(peer.id, None)

    def names(self) -> Collection[Key]:
        """Those that have a follower."""
        return self._reports.keys()

    def reports(self, key: Key) -> Collection[tuple[Peer, Follow]]:
        return self._reports.get(key, {}).values()

    def of(
        self, key: Key, current: Record | None, viewer: Peer | None = None
    ) -> Iterator[FollowerStatus]:
        """How each follower of a name stands towards its `current` version, if it has one."""
        for peer, report in self.reports(key):
            # An error about an earlier version says nothing of this one.
            error = report.error if not current or report.newest == current.number else None
            if current and not access.may_read(peer, current):
                error = "its user is not among this version's readers"
            who = (peer.pid, access.command_seen_by(viewer, peer), peer.label, peer.hostname)
            yield FollowerStatus(*who, report.version, report.binds_module, error)


def standing(status: FollowerStatus, current: Record | None) -> Standing:
    """The follower of a deleted name has nothing newer to take, and so is "current"."""
    if current is None:
        return "current"
    if status.error:
        return "stuck"
    return "current" if status.version == current.number else "lagging"
