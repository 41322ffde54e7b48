"""Small trees that lie in shared memory with no entry of their own: records, items and batches.

An entry costs several requests to the daemon, which is too much for one sample or one message. The
features here ask the daemon for memory in large pieces, and then share it out among themselves.

    queue/         `shmtensor.Queue`
    stream/        `shmtensor.Stream`
    cache/         `SharedCache`
    dataset/       `CachedDataset`, over a cache
    loader/        `DataLoader` and `SlotCollator`
    shared_list/   `SharedList`

The public classes check their options and find a connection. The rest is here, where nothing
imports the client. The folders stand on two things.

**One codec.** `records` turns a tree into a *record*: msgpack that names each tensor by an offset
in some bytes beside it. `items` puts a record and those bytes in one range, an *item*, which is
what a queue carries and a cache stores. `sample_types` adds classes such as images, and `codecs`
lets the user add any other. Records outlive an upgrade of the daemon, so their bytes must not
change. Batches are the exception: they may hold any object, and so are pickled, as in torch.

**One pool of slots.** `slots` lends out *slots*, in which one process writes an item or a batch,
and `receiver` lets another read it in place. Slots come in *arenas*, each of which is an unnamed
version, so the daemon counts them against its quota and frees them when their holders die.
`janitor` gives idle ones back. `messages` copies a value into a slot and views it there, and
`reservation` lets the user fill one. `producer` has the calls that a queue and a stream share.

Any process may be killed or stopped at any instant. These rules make that safe:

- Bytes are written before the mark, note or index that makes them known. So a writer that dies
  leaves unused memory, and never half a value.
- Locks between processes are the kernel's locks on bytes of a file, which end with their process.
  Nobody waits without end for one, so a stopped process holds up no other.
- A slot goes back to its writer only when the last view of it has died, or the reader has.
- A forked child takes over none of its parent's slots or locks. It starts with none.
- A signal handler may run between any two bytecodes. So what a call needs for itself, it takes in
  one step with `claims`, and not under a lock of Python's.

The daemon imports the `*_layout` modules, to read depths and hit rates and to free what is
abandoned. It must start without NumPy, so the `__init__` files here import nothing.
"""
