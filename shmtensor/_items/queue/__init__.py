"""The insides of a queue.

An item lies in a slot of an arena that its producer writes to. What is queued is only a *note* of 8
bytes, which says where. Notes go through a pipe that every process has open:

    put:  take a slot, copy the item in, mark the slot QUEUED, write the note
    get:  read a note, map its arena if that is new, view the item, mark the slot with our seat

The kernel hands each note whole to one reader, in order. So each item has exactly one consumer,
and there is no lock that a consumer could keep. An empty queue is waited for by polling the pipe.

A consumer reads the note straight into its *hand*, a place in the shared header. So at every
instant a note is in the pipe or in a hand. A `get` that fails sets its hand's flag and lets go of
it, and every `get` looks for such a hand before it reads the pipe.

A queue with limits has a second pipe, the *bell*. A producer that finds no room sets a flag in the
header and waits for the bell, which the next consumer rings. Producers take turns to check for room
and write, or two could both use the last place. One that is alone needs no turn.

What happens when a process dies, or is stopped:

- A producer, before its note is written: nobody has seen the item. After: the daemon has the pipe,
  and holds an arena for as long as it has a queued item. The next producer takes the arena over.
- A producer that has the turn: its death ends the lock. If it is only stopped, the others go on
  without the turn after half a second, and may each pass the limits by one item.
- A consumer that is asking the daemon for an arena: its hand is flagged, so the item stays.
- A consumer at any other point after reading a note: the item has died with it. The producer frees
  a QUEUED slot whose note is neither in the pipe nor in a living consumer's hand.
- A consumer that holds items: the lock on its seat ends, and the producer frees those slots.
- A consumer, before it rings: waiting producers also look for room ten times a second.

`queue_layout` lays out what is shared, and `shared` opens it. `outbox` and `inbox` have the steps
above, none of which waits for an item or for room. `queue_pool` has the producer's slots, and
`open_queue` adds the waiting.
"""
