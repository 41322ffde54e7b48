"""Zip archives, which .npz files, torch.save files and TorchScript files all are."""

import io
import struct
import sys
import zipfile
from typing import cast

from shmtensor._checkpoints import files
from shmtensor._checkpoints.contents import Member, SavedStorage
from shmtensor._checkpoints.files import Cursor, File, truncated, unreadable
from shmtensor._units import MIB, format_size

DISTCP_CURE = (
    "convert its folder with 'python -m torch.distributed.checkpoint.format_utils "
    "dcp_to_torch FOLDER model.pt'"
)
_BEST_RATIO = 1032  # deflate cannot compress data to less than 1/1032 of its size
_END_BYTES = 22  # the size of the record that ends a zip archive's table of contents
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Archive:
    """A zip file whose table of contents has been checked. `infos` has its members by name."""

    def __init__(self, file: File) -> None:
        self.file = file
        try:
            self._zip = zipfile.ZipFile(files.stream(file))
        except zipfile.BadZipFile:
            tail = files.read_range(file, max(file.size - _END_BYTES, 0), min(file.size, 4))
            if tail == b"PK\x05\x06":
                cause = "it is a corrupt zip archive, or a piece of a .distcp checkpoint"
                raise unreadable(file.name, cause, f"save it again, or {DISTCP_CURE}") from None
            cause = "it is a truncated or corrupt zip archive, with no table of contents at its end"
            raise unreadable(file.name, cause) from None
        self.infos = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        # A .distcp file is many archives end to end, and zipfile would show only the last.
        first = min((info.header_offset for info in self._zip.infolist()), default=0)
        if first or file.name.endswith(".distcp"):
            cause = "it is a piece of a .distcp checkpoint, or several archives joined"
            raise unreadable(file.name, cause, DISTCP_CURE)
        for name, info in self.infos.items():
            # zipfile expands the other methods without limit, and torch does not read them.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                cause = f"its member {name!r} is compressed by a method other than deflate"
                raise unreadable(file.name, cause, "unpack it, and zip it again")
            if info.compress_size > file.size or info.file_size > _BEST_RATIO * info.compress_size:
                cause = f"its member {name!r} claims {info.file_size:,} bytes, which it cannot hold"
                raise unreadable(file.name, cause)
        # Members other than tensors are read whole into memory. This limits their total size, so
        # that a small file cannot expand to fill the memory.
        self._allowance = 8 * MIB + 32 * file.size

    def members(self) -> list[Member]:
        return [Member(name, at.file_size, at.compress_size) for name, at in self.infos.items()]

    def open(self, name: str, position: int = 0) -> io.BufferedIOBase:
        """A stream of a member's bytes, from `position` on."""
        stream = cast(io.BufferedIOBase, self._zip.open(self.infos[name]))
        # torch can be told to save without checksums. It then writes zero, which zipfile would take
        # for a wrong checksum.
        if not self.infos[name].CRC:
            stream._expected_crc = None  # type: ignore[attr-defined]
        # Skip by reading, since from Python 3.12 `seek` turns the checksum off.
        while position:
            skipped = stream.read(min(position, MIB))
            if not skipped:
                break
            position -= len(skipped)
        return stream

    def head(self, name: str, nbytes: int) -> bytes:
        """The first bytes of a member."""
        with self.open(name) as stream:
            return stream.read(nbytes)

    def read(self, name: str, limit: int = sys.maxsize) -> bytes:
        """A member that is not a tensor, or its first `limit` bytes, against the allowance."""
        nbytes = min(self.infos[name].file_size, limit)
        self._allowance -= nbytes
        if self._allowance < 0:
            cause = f"its member {name!r} is no tensor, yet expands to {format_size(nbytes)}"
            raise unreadable(self.file.name, cause, "if you trust it, zip it without compression")
        return self.head(name, nbytes)

    def storage(
        self, name: str, start: int = 0, *, big_endian: bool = False, device: str = "cpu"
    ) -> SavedStorage:
        """A member's bytes from `start` on."""
        return SavedStorage(
            self.file.name,
            self.infos[name].file_size - start,
            lambda offset: self.open(name, start + offset),
            big_endian,
            device,
            seekable=False,
        )

    def unchecked_storage(self, name: str, *, big_endian: bool, device: str) -> SavedStorage:
        """A member's bytes, read straight from the file unless they are compressed.

        This skips the checksum, as torch itself does. In return a read can begin anywhere in the
        member, so that several threads can share the work.
        """
        info = self.infos[name]
        file = self.file
        if info.compress_type != zipfile.ZIP_STORED:
            return self.storage(name, big_endian=big_endian, device=device)
        header = files.read_range(file, info.header_offset, _LOCAL_HEADER.size)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04" or info.file_size != info.compress_size:
            raise unreadable(file.name, f"its member {name!r} is corrupt")
        start = info.header_offset + len(header) + name_size + extra_size
        if start + info.file_size > file.size:
            raise truncated(file, start + info.file_size)
        return SavedStorage(
            file.name, info.file_size, lambda at: Cursor(file, start + at), big_endian, device
        )
