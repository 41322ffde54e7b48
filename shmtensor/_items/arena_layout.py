"""The shared memory of an arena: a segment of equal slots. The daemon reads it too."""

import struct

# An arena begins with a flag, its slots' size and number, and then one *mark* for each slot.
RETIRED = 0  # the offset of the flag, which says that the writer has given the arena up
SHAPE = struct.Struct("8xQQ")
MARKS = 24  # the offset of the first mark
MAX_SLOTS = 1 << 16

# A mark is FREE, QUEUED, or else the *seat* of the reader that holds the slot. A process has a lock
# on the arena's byte with the number of its seat for as long as it has the arena mapped.
FREE = 0
QUEUED = 1
WRITERS_SEAT = QUEUED
LAST_SEAT = 255  # shared by the readers that find no other

# How many bytes from the end of an arena's id name it in a queue's notes. They are its *key*.
ID_IN_NOTE = 5


def key_of(arena_id: str) -> bytes:
    try:
        return bytes.fromhex(arena_id[-2 * ID_IN_NOTE :])
    except ValueError:  # the daemon takes any id, but no note can name an arena with this one
        return bytes(ID_IN_NOTE)


def id_of(queue_id: str, key: bytes) -> str:
    """An arena's id differs from its queue's only in the key, so a note need hold only that."""
    return queue_id[: -2 * ID_IN_NOTE] + key.hex()
