"""The insides of a stream. Its producers are a queue's, with the same slots, limits and bell.

A pipe gives each note to one reader, so a stream has a *log* in its place: a file that only grows.

    put:  take a slot, copy the item in, append a note to the log, wake the subscribers
    get:  read the note at our cursor, lock its slot, map it copy-on-write, move the cursor on

The kernel appends each note whole, so all subscribers see one order, and a producer that dies or is
stopped leaves nothing half done. The part of the log that nobody needs is given back to the kernel.

A subscriber has a *seat* in the header, with its cursor. The seat counts only while it is locked,
so a subscriber that dies holds up nobody.

Only a slot's writer frees it, once no subscriber has yet to read it and none has it locked. The
lock belongs to the item's mapping, so it ends with the last view, in whichever process that is.

A subscriber to the latest item reserves nothing, so the slot that it is about to lock may be freed.
Each slot therefore has a *generation*, which its note repeats. The writer raises the generation and
then looks for locks, and the subscriber locks and then looks at the generation. So one of the two
always sees the other.

`stream_layout` lays out what is shared, `open_stream` and `stream_pool` are the producer's side,
and `subscription` and `arenas` are the subscriber's.
"""
