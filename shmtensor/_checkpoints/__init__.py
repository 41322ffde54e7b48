"""Checkpoint files, in and out. The caller's process reads and writes them, never the daemon.

Reading has two halves: first describe the checkpoint, and only then copy its data.

    a path, a model id or bytes --> Checkpoint --> leaves that fill themselves --> an entry
                                        |
                                        +--> `shmtensor-ctl inspect`, which stops here

Describing (`sources.read`) reads headers. Its result, a `contents.Checkpoint`, is the saved tree
with a `Stored` in place of each tensor: a layout, and a way to open a stream at its bytes. Nothing
after this step knows which format the file had.

    sources.py    tells a file from a folder, a model id and bytes, and calls the modules below
    hub.py        downloads a model id's weights, and none of its other files
    folders.py    chooses among a folder's files, as transformers and diffusers would
    shards.py     merges files that each hold some of the tensors, whole
    ranks.py      joins files that each hold a piece of every tensor
    ties.py       ties the tensors that an export had to write as copies
    formats/      describes one file
    files.py      a file's bytes, and the errors that name it

Loading (`loader.load`) turns that description into an ordinary `put`.

    options.py    what the caller asked for
    subtrees.py   picks a part of the tree, and strips prefixes from its keys
    filler.py     reads each tensor from its file straight into the segment, casting on the way
    progress.py   counts the bytes, for a bar or a callback

So a load needs memory for the entry and little more, and torch only for a cast or for an object
that torch alone can rebuild.

Writing (`exporter.export`) holds a lease on one version, chooses a format, and streams it out.

    torch_export.py   writes a whole tree as `torch.save` would
    destinations.py   names the files, and checks that their folder will load them
    staging.py        gives the files their names only once they are all whole
    access.py         gives them the permissions of the files that they replace
    hidden_folder.py  holds them on the way, and is removed even after a kill
    renaming.py       moves them into place, in an order that never mixes two exports

The rules:

- A file is not trusted. Nothing that it names is imported or run, and each size that it claims is
  checked against its real size before that much is allocated.
- A file is read and never mapped. If it changes meanwhile, the load fails, so an entry is never a
  mix of two saves.
- Whatever is wrong with a file, the caller gets a `CheckpointError` that names the file, the cause
  and a cure. `files.unreadable` makes one, and `files.blaming` turns a parser's exception into one.
- What cannot be published is still described, as an `Opaque`. It is refused only if it is in the
  part that the caller loads, so weights can be picked from beside an optimizer or a logger.
"""
