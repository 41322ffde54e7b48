"""What each process last said of its weights. Nothing of this is stored: processes say it again."""

from shmtensor._wire.weight_reports import ProcessWeights, ReportWeights
from shmtensord.state.access import command_seen_by
from shmtensord.state.model import Peer


class WeightReports:
    def __init__(self) -> None:
        self.fallbacks = 0  # of all processes, including those that have gone
        self._by_peer: dict[str, tuple[Peer, ReportWeights]] = {}

    def note(self, peer: Peer, report: ReportWeights) -> None:
        """Take in a report, unless a later one has overtaken it."""
        counted = 0
        if peer.id in self._by_peer:
            _, last = self._by_peer[peer.id]
            if last.serial > report.serial:
                return
            counted = last.fallbacks
        self.fallbacks += max(report.fallbacks - counted, 0)
        self._by_peer[peer.id] = (peer, report)

    def disconnect(self, peer: Peer) -> None:
        self._by_peer.pop(peer.id, None)

    def seen_by(self, viewer: Peer) -> list[ProcessWeights]:
        return [
            ProcessWeights(
                *(peer.pid, command_seen_by(viewer, peer), peer.label, peer.hostname),
                *(report.shared_bytes, report.private_bytes, report.reasons, report.fallbacks),
            )
            for peer, report in self._by_peer.values()
            if viewer.admin or viewer.uid == peer.uid
        ]
