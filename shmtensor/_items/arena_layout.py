"""The shared memory of an arena: a segment of equal slots. The daemon reads it too."""

import struct

# An arena begins with a flag, its slots' size and number, and then one *mark* for each slot.
RETIRED = 0  # the offset of the flag, which says that no slot may be used again
SHAPE = struct.Struct("8xQQ")
MARKS = 24  # the offset of the first mark
MAX_SLOTS = 1 << 16

# A mark is FREE, QUEUED, or else the *seat* of the reader that holds the slot. A process has a lock
# on the arena's byte with the number of its seat for as long as it has the arena mapped.
FREE = 0
QUEUED = 1
WRITERS_SEAT = QUEUED
LAST_SEAT = 255  # shared by the readers that find no other

# How many bytes from the end of an arena's id name it in a queue's notes.
ID_IN_NOTE = 5
