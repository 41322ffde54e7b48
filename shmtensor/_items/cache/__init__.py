"""The insides of a cache.

A cache is one file that every process maps. It holds a *log* of values, and an *index* from the
hash of a key to a position in the log. The daemon is asked only to change the size of the two.

    write:  take a range at the log's end, copy the item and its key in, then index the position
    read:   find the position, copy the item and the key out, and check that key

A hit is a copy, so no reader ever holds a part of the log. A cache that evicts wraps its log into a
ring, and so overwrites the oldest values first. A clear starts the log again at its first byte.

No reader or writer waits for another, and none can be given a torn value:

- Every process has the same opening of the file, from the daemon. `lseek` on it adds to its offset
  atomically, and that is how a writer takes a range of the log with no lock.
- The index names a value only once that is whole. A writer that dies earlier wastes its range.
- The index is only a hint. A reader believes it if the key beside the value is the one it wants.
- A reader copies a value, and then checks that no writer can have taken that range since.
- A writer locks its range, and others pass over a range that is locked. So one that was stopped
  for a whole lap, or during a clear, cannot overwrite newer values when it goes on.
- Each write has an opening of the file to itself for those locks, and takes no lock within its
  process. So a signal handler or a finalizer that writes is only one more writer.
- A child that is forked in the middle of a copy finishes it in private memory, and starts again.

Only a caller of `get_or_create` waits, and briefly, for one that is building the same key.

From the bottom up:

- `cache_layout` lays out the file, and `cache_sizing` changes its size. The daemon uses both.
- `cache_growth` asks the daemon for such a change.
- `cache_log` is the log, `cache_index` the index, and `cache_file` joins the two.
- `cache_turns` decides who builds a missing key.
- `cache_terms` finds a cache by its name, and `open_cache` turns keys and values into bytes.
- `samples` puts a cache in front of a dataset.
"""
