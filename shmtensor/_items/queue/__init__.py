"""The insides of a queue.

An item lies in a slot of an arena that its producer made. What is queued is only a *note* of 8
bytes, which says where. Notes go through a pipe that every process has open:

    put:  take a slot, copy the item in, mark the slot QUEUED, write the note
    get:  read a note, map its arena if that is new, mark the slot with our seat, view the item

The kernel hands each note whole to one reader, in order. So each item has exactly one consumer,
and there is no lock that a consumer could keep. An empty queue is waited for by polling the pipe.

A queue with limits has a second pipe, the *bell*. A producer that finds no room sets a flag in the
header and waits for the bell, which the next consumer rings. Producers take turns to check for room
and write, or two could both use the last place.

What happens when a process dies, or is stopped:

- A producer, before its note is written: nobody has seen the item. After: the daemon has the pipe,
  and holds an arena for as long as it has a queued item.
- A producer that has the turn: its death ends the lock. If it is only stopped, the others go on
  without the turn after half a second, and may each pass the limits by one item.
- A consumer, between reading a note and marking the slot: that item is lost. Consumers share a lock
  during those steps, so a QUEUED slot is known to be abandoned if the pipe is empty and nobody has
  that lock.
- A consumer that holds items: the lock on its seat ends, and the producer frees those slots.
- A consumer, before it rings: waiting producers also look for room ten times a second.

`queue_layout` lays out what is shared, `ends` has the steps above, none of which waits for an item
or for room, and `open_queue` adds the waiting.
"""
