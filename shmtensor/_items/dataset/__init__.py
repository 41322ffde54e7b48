"""The insides of `CachedDataset`, which gives what its dataset would give, or refuses.

A `Subset` or a `ConcatDataset` only picks from other datasets. We call those the *sources*, and
cache their samples by their own indices. Four things keep a cached sample true:

- The cache is found by the identity of the sources, which is derived once, when they are wrapped.
- What the user changes in a source after that becomes a part of each key.
- A sample is stored with the stamps of the files that it was read from.
- Each job compares a few hits with the source, and leaves a cache that disagrees.

The process that wraps a dataset reads no sample by itself. That would open the handles which the
dataset means to open in each worker.

From the bottom up: `views` finds the source of an index, `summaries`, `contents` and `rows` tell
whether an array or the like was edited, `state` lists what a source is made of, `watch` notices
changes to them all, `likeness` compares samples, `stored` is their form in the cache, `bundles` is
a cheaper form for tables, `job_notes` is what a job's workers tell each other, `source` reads the
real dataset, and `reader` joins them all to the cache.
"""
