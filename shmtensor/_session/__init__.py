"""This process's link to a daemon: its sockets, its requests, and the leases that it holds.

The parts, from the bottom up:

    Channel      The two sockets to one serving process, and the thread that reads what no
                 caller does. It is never reopened: when that process ends, so does the channel.
    Ledger       What a new serving process must be told: each lease, and each follower's status.
    Dialer       Opens a channel whenever there is none, and tells it what the ledger has.
    Connection   A dialer that sends commands, and repeats those that a crash has cut off.
    Hold         The owner of one lease. A `Grant` is a new hold with the daemon's reply, and a
                 `Ticket` is the way to one that can be pickled.

A lease lives like this:

1. The caller makes a `Hold`, which has a random id, and passes it to `Connection.call`.
2. The request goes out under that id, and the daemon gives the same id to the lease.
3. The reply comes, and the hold is entered in the ledger. Whatever maps the memory refers to it.
4. The hold dies. Its finalizer puts the id in `Releases`, and the next message takes it along.

Since the hold comes first, an interrupt at any step leaves no lease without an owner. At worst
the daemon is told to release an id that it has never heard of, which it ignores.

The code has to survive five things, which explain most of its shape:

- **Ctrl-C** can be raised in a caller between any two bytecodes. So a caller receives only what
  no one else could miss, and what must not be cut short is one call into C.
- **A finalizer** can run in any thread, even one that is inside this package and holds its locks.
  So ending a lease takes no lock, and a call from a finalizer gets a spare connection.
- **A fork** copies sockets and leases that remain the parent's. The child drops its copies, and
  dials for itself when it needs to (`forks`).
- **A restart of the daemon** closes the channel, and the daemon forgets every lease. Mapped host
  memory stays valid. The dialer takes the leases again, in the background if no call does it.
- **An upgrade of the daemon** is a restart after which it may speak another protocol. Then each
  call fails at once, and says what to restart. The leases cannot be taken again, but the memory is
  still safe: the daemon frees a segment only by closing or unlinking it, and what keeps a slot
  from being reused is a lock in the kernel, not a lease.

`waiters` lets one piece of code serve both threads and event loops. `launch` starts a daemon, and
`chores` runs the threads that tidy up.
"""
