"""What the daemon knows, and the rules for changing it.

Nothing here does I/O or reads a clock: the time, a monotonic one, is passed in. So a test can
drive the whole of it with no socket, no file and no waiting.

The life of a version
---------------------

    begin --> pending --commit--> current --delete, replace--> retired
                      \\-commit--> unnamed \\--replace--> kept --/

A publisher *begins* a version, which is then a pending *draft*. It adds segments, fills them, and
commits. A version with a name becomes that name's current one, and the one before it is kept or
retired. A *lease* is a client's promise that it still uses a version, whatever its state.

The rules
---------

1. A name has at most one current version, and each new version has a higher number.
2. A name keeps as many of its previous versions as the current one's `keep` says. Of caches it
   keeps one for each fingerprint: each ends by itself, and the newest that is left is current. Any
   other version that is not current lives exactly as long as it has a lease, or a restart's grace.
   A queue with no lease, or a *part* of one that lives, is *loose* until a `review` drops it.
   A name whose current version is lost still keeps its earlier ones, if it has any on disk.
3. A segment lives exactly as long as a version refers to it, and counts once against each limit.
4. A lease belongs to one peer, and ends with it. A pending version's only lease is its
   publisher's, with the version's own id.
5. A method that raises has changed nothing.
6. What is evictable gives way to any limit, but only if that makes enough room.
7. A method's work does not grow with the number of versions that it leaves alone. The exception
   is `lose`, for the death of a keeper. An eviction also looks at the permits of the last second.
8. The wall clock decides nothing. `to_unix` gives its time, for reports.
9. A built version never replaces a deployed one that was committed after it began. `origins.py`
   says when it may replace an earlier one.

Where to look
-------------

`model.py` has the data. `Store`, in `store.py`, is what the rest of the daemon talks to. It has
the steps of publishing, and rests on three parts:

- `versions.py`: which versions exist, who holds them, and when each ends (rules 1, 2 and 4).
- `room.py`: whether something new fits, and what is evicted for it (rules 3 and 6).
- `grace.py`: the versions that came back after a restart, and wait for their holders.

A forked child or a repeated get holds a version without a request. The store asks its `Lookout`
for those before it ends, evicts or expires a version, and gets a lease for each.

When a version ends, a file must be removed and memory freed. The store only notes that in its
`Changes`, and `Context.apply_changes` in `net/` does it.

The other modules are indexes (`history`, `idle`, `numbers`), sums (`usage`, `limits`), checks
(`access`), answers (`reports`), and three tables that are not about versions (`followers`, `locks`,
`weight_reports`).
"""
