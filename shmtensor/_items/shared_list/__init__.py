"""The insides of a SharedList.

A Python list in a forked worker is copied page by page, as reading it touches every refcount. A
shared list is only bytes, which reading does not change. It is an ordinary entry of two arrays:

    data:    tensors of record 0 | record 0 | tensors of record 1 | record 1 | ...
    bounds:  where record 0 starts and stops | where record 1 starts and stops | ...

`packing` writes them, one record at a time, into a segment that `stream` grows. So the builder
never has the whole list in its own memory. `packed_list` decodes a record on each access, and
pickles the list as a handle.

It needs no marks and no locks, because it is sealed and committed like any other entry before
anyone reads it. A build that fails leaves nothing. Readers map it copy-on-write, so one that writes
to a record's tensor changes only its own pages.
"""
