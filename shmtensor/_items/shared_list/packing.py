"""The stored form of a shared list: writing it, and finding its parts again."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmtensor._entries.draft import Draft
from shmtensor._entries.lease import Lease
from shmtensor._items import records
from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.shared_list.stream import SegmentStream
from shmtensor._os.memory import bytes_at
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor.errors import InvalidRequestError

FORMAT = 1
_KEYS = ("shared_list_format", "data", "bounds")  # of the entry's tree


def write(draft: Draft, items: Iterable[Any], codec: Codec | None) -> Manifest:
    """Fill the draft with these records, and return the manifest to commit it with."""
    draft.require_host("a SharedList")
    coder = Coder.of(codec)
    stream = SegmentStream(draft)
    bounds = array("q")
    for index, record in enumerate(items):
        encoder = records.Encoder(stream.size, coder)
        packed = encoder.encode(record, f"cannot share items[{index}]")
        # The stream aligns each piece as the encoder did, so it lands at the offset in the record.
        for _, nbytes, source, _ in encoder.pieces:
            if isinstance(source, int):
                source = bytes_at(source, nbytes).data
            elif not isinstance(source, memoryview):
                buffer = np.empty(nbytes, np.uint8)
                source(buffer)
                source = buffer.data
            stream.write(source, records.alignment(nbytes))
        start = stream.write(packed)
        bounds.extend((start, start + len(packed)))
    size = stream.write(np.frombuffer(bounds, np.uint8).data, alignment=64)
    stream.seal()

    layouts = [Layout.contiguous("uint8", [size]), Layout.contiguous("int64", [len(bounds)])]
    manifest = Manifest.of_views(("dict", _KEYS, [("value", FORMAT), 0, 1]), layouts)
    if bounds:  # an empty list has no segment
        manifest.place(0, manifest.add_storage(0, 0, size), 0)
        manifest.place(1, manifest.add_storage(0, size, layouts[1].extent), 0)
    return manifest


def data_and_bounds(lease: Lease) -> tuple[Buffer, memoryview]:
    """The two arrays of a list. It refuses an entry that is anything else."""
    tree = lease.tensors
    found = tree.get(_KEYS[0]) if isinstance(tree, dict) else None
    if found != FORMAT:
        what = "not a SharedList" if found is None else f"of format {found}, and not {FORMAT}"
        raise InvalidRequestError(f"the entry {lease.entry.name!r} is {what}")
    return tree["data"], tree["bounds"].data
