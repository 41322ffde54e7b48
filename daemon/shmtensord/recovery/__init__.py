"""What a new serving process needs after a crash, and how it is stored.

The serving process may be killed at any moment, so nothing is left for it to do as it ends. Two
things outlive it, and together they are the entries:

- The *memory*. A memfd lives while anyone has it open, so the service manager, which is systemd or
  our own supervisor, holds a copy of each fd (`fd_store.py`). Named files need no such help.
- The *records*. Each committed version has one, which says what it is and which segments it has.
  A small one in the runtime folder lies in a slot of one shared file (`slots.py`). Those of one
  `put_many` share a file (`batch_files.py`). Any other is a file of its own (`records.py`).

`journal.py` writes the records while serving, and rebuilds the store from them at a start.
`shelf.py` does the writing for versions on disk, which must outlive a power cut too.

The order of things
-------------------

1. To commit: store the fds, write the record, raise the name's number, and only then reply.
2. To replace or delete: mark or remove the old record, and only then reply.
3. To free: remove the record, and only then let go of the memory.

A file is written under another name and then renamed, or changed by one small write. So wherever a
crash falls, each record is of a whole version, and memory that no record names can be freed.

What else is stored
-------------------

`numbers.py` has each name's last version number, which must not be used again even if the name was
deleted. `claims.py` has the transfer leases that were claimed lately. `fingerprints.py` lists each
name's fingerprints, for its followers.

Leases, locks, drafts and waiting requests are not stored. Clients connect again, take their leases
and locks again, and repeat what was cut off. `state/grace.py` gives them the time for that.

Files of every earlier format must keep opening, and one of a later format is left as it is.
`docs/protocol.md` describes the formats.
"""
