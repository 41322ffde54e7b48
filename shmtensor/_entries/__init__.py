"""Reading, publishing and updating an entry: the steps behind the client's calls.

An *entry* is a name with a current *version*. A version is a manifest and the segments that it
points into. Once published it does not change, unless `share` made it. So every way to write, be it
`put`, `update` or `clone`, makes a new version, and each does so through a `Draft`:

    begin      the daemon notes a pending version, on the caller's `terms`, and leases it to us
    allocate   the daemon reserves quota, and hands over empty segments
    fill       this process copies the bytes in; they never pass through the daemon
    seal       this process gives up its right to write
    commit     the daemon checks the manifest, and makes the version current in one step

Until the commit no reader sees the version, and only the publisher's lease keeps it. So an error,
an interrupt and a kill all end the same way: the lease ends, and the daemon frees the draft.

The ways to write differ in where the new version's segments come from:

    publish      new segments, filled from a tree
    many         new segments, each of which may hold many small entries
    update       a new segment for the changes, and the old ones for the rest
    clone        the segments of another version
    share        the caller's own storages, which stay writable
    containers   none of its own at first: it is a queue or a cache

Reading (`read`) is one request. The daemon answers with a `Grant`: a lease, the manifest, and a
handle for each segment. Every tensor that is built from it refers to the lease's `Hold`, so the
lease ends when the last tensor dies. A `Lease` (`lease`) is the user's object for those tensors and
their entry. `watching` tells of new versions, and `following` takes each as it comes.
`heirs` completes a listing with the pids of forked children, and `audit` names the events by which
a build learns what it has read.

One trap recurs here. A traceback keeps its frames, and their variables would keep a lease or an fd
for as long as the user keeps the exception. That is why code here ends holds and clears lists of
handles in `finally`, though they would end by themselves when they died.
"""
