"""The memory behind segments: one back end for each kind.

The store decides when a segment begins and ends, and knows it only as a `Segment`: an id, a size
and a kind. A back end owns the real thing. `base` says what each must do, and `registry` finds the
one for a segment. Every segment goes through the same steps:

    allocate           empty memory, which its publisher then fills
    check              at the commit: is it as large, and as well sealed, as it must be?
    seal               make it ready for readers
    handle or export   give it to a reader, any number of times
    free               no version uses it any more

`check` changes nothing, so that a refused commit leaves all of its segments as they were.

    back end          the memory           a committed snapshot survives
    file_descriptor   a memfd              a crash or a restart, in the fd store
    file_system       a file on a tmpfs    a full stop too
    disk              a file on a disk     a reboot too
    cuda_vmm          a GPU's, as an fd    a crash or a restart, in the fd store
    cuda_ipc          a block on a GPU     none of these

The first two kinds are files that the daemon holds open (`open_files`). A reader gets an fd. The
daemon gives such a file its size but no pages, so the publisher pays for those. To save fds, a
small segment may be *parked*: it then lies in a named file, which is opened for each reader. A
segment on disk always does.

The daemon never loads CUDA. So the publisher of a `cuda_vmm` segment allocates it, and sends its
fd. A `cuda_ipc` segment has no fd, and lives only as long as the process that allocated it. That is
its GPU's *keeper*, a child process that exports a handle for each lease. `keeper` is that program,
`keepers` is the daemon's side of it, and `keeper_messages` is what they say. The daemon's loop does
not wait for a keeper, which is why `export` answers through a callback.
"""
