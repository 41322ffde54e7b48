"""Segments of shared memory, as a client writes and reads them.

A *segment* is one piece of memory that the daemon owns and clients use. There are five kinds, each
with a module of its name. `backends` says what such a module provides, and finds it.

    kind              the memory             a client gets   what stops later writes
    file_descriptor   a memfd                an fd           the kernel's seals
    file_system       a file on a tmpfs      an fd           readers get read-only fds
    disk              a file on a disk       an fd           readers get read-only fds
    cuda_vmm          a GPU's                an fd           readers map it read-only
    cuda_ipc          a keeper's, on a GPU   a CUDA handle   nothing can

Writing. A publisher gets a `SegmentWriter` for each new segment. The host kinds build on `host`,
which maps the file, allocates its pages, and copies into them on several threads. The publisher
allocates the pages, and not the daemon, so that its own cgroup pays for them. It first makes sure
that there is `room`, since the kernel answers a lack of memory with a kill and not with an error.

Reading. An `Attachment` holds the handles that came with a lease, and opens each segment when a
tensor first needs it. A host segment becomes a `MappedSegment`, which is copy-on-write unless the
entry is writable or the reader asks otherwise. One on a GPU becomes a `GpuMemory`.

Lifetime. No call unmaps a segment. Instead, references run one way:

    tensor  ->  MappedSegment or GpuMemory  ->  Hold (the lease)

So the memory is closed when its last tensor dies, and the lease ends after that. A tensor can never
point at memory that is gone. `mapping.find` goes from an address back to the mapped segment, which
is how a tensor can be sent to another process as a handle and not as a copy.

The modules whose names begin with `cuda` import torch, so they are imported only on first use.
`cuda_memory` has what the two kinds on a GPU share. `cuda` has torch's private calls, and
`cuda_driver` the driver's. `cuda_upload` sends host bytes to a GPU, `cuda_pinning` page-locks a
host segment, and `cuda_graphs` delays whatever would spoil the capture of a CUDA graph.
"""
