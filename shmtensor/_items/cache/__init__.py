"""The insides of a cache.

A cache is one file that every process maps. It holds a *log* of values, and an *index* from the
hash of a key to a position in the log. The daemon is asked only to let one of the two grow.

    write:  take a range at the log's end, copy the item and its key in, then index the position
    read:   find the position, check the key that is stored there, copy the item out

A hit is a copy, so no reader ever holds a part of the log. A cache that evicts wraps its log into a
ring, and so overwrites the oldest values first.

No process waits for another, and none can be given a torn value:

- Every process has the same opening of the file, from the daemon. `lseek` on it adds to its offset
  atomically, and that is how a writer takes a range of the log with no lock.
- The index names a value only once that is whole. A writer that dies earlier wastes its range.
- The index is only a hint. A reader believes it if the key beside the value is the one it wants.
- In a ring, a reader copies a value, and then checks that no writer has taken that range since.
- In a ring, a writer locks its range, and others pass over a range that is locked. So one that was
  stopped for a whole lap cannot overwrite newer values when it goes on.

From the bottom up: `cache_layout` lays out the file, `cache_index` is the index, `cache_file` reads
and writes bytes, `open_cache` turns keys and values into those, and `samples` puts a cache in front
of a dataset.
"""
