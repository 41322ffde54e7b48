"""The shared memory of an arena: a segment of equal slots. The daemon reads it too."""

import struct

# An arena begins with a flag, its slots' size and number, and then one *mark* for each slot.
RETIRED, MARKS = 0, 24
SHAPE, MAX_SLOTS = struct.Struct("8xQQ"), 1 << 16

# A mark is FREE, QUEUED, or else the *seat* of the reader that holds the slot. A process has a lock
# on the arena's byte with the number of its seat for as long as it has the arena mapped.
FREE, QUEUED = 0, 1
WRITERS_SEAT, LAST_SEAT = QUEUED, 255


# How many bytes from the end of an arena's id name it in a queue's notes.
ID_IN_NOTE = 5
