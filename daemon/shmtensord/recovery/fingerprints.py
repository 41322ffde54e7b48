"""The file that lets a `Lineage` list each name's fingerprints after a crash or a restart.

It has one line of JSON for each: `[uid, name, fingerprint]`. A line that is damaged, or that cannot
be written, costs only that followers do not carry its fingerprint through a full stop.
"""

import contextlib
import os

import msgspec

from shmtensor._os.handles import Handle
from shmtensor._wire.address import inside
from shmtensord.recovery.records import write_whole
from shmtensord.state.model import Key
from shmtensord.state.origins import MAX_LINEAGE_BYTES, Lineage

_NAME = "fingerprints"


class FingerprintFile:
    """Fills the lineage from the file, and from then on writes down what the lineage learns."""

    def __init__(self, folder: Handle, lineage: Lineage) -> None:
        self._folder = folder
        self._lineage = lineage
        with contextlib.suppress(OSError), open(inside(folder, _NAME), "rb") as file:
            for line in file:
                with contextlib.suppress(msgspec.DecodeError, ValueError):
                    owner, name, fingerprint = msgspec.json.decode(line, type=tuple[int, str, str])
                    lineage.note(Key(owner, name), fingerprint)
        lineage.on_new = self._append

    def _append(self, key: Key, fingerprint: str) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with contextlib.suppress(OSError):
            with Handle(os.open(_NAME, flags, 0o600, dir_fd=self._folder.fd)) as file:
                os.write(file.fd, _line(key, fingerprint))
                size = os.fstat(file.fd).st_size
            if size > 8 * MAX_LINEAGE_BYTES:  # most of it is what the lineage has since forgotten
                lines = [_line(*each) for each in self._lineage]
                write_whole(self._folder, _NAME, b"".join(lines))


def _line(key: Key, fingerprint: str) -> bytes:
    """The line break comes first, so that a line which was cut short does not spoil the next."""
    return b"\n" + msgspec.json.encode([*key, fingerprint])
