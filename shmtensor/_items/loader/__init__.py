"""The insides of the DataLoader.

torch's loader still starts the workers, hands out indices and puts batches in order. We only take
the place of its `collate_fn` in each worker, with a `Sender` that wraps the user's:

1. The sender takes a slot as large as recent batches needed (`batch_pool`), and calls the user's
   `collate_fn`. While that runs, `default_collate` stacks tensors straight into the slot.
2. It pickles the batch without its tensors, and copies into the slot those that are not there yet.
   If they do not fit, it takes a larger slot.
3. It returns a *parcel*: that pickle, and where each tensor lies. torch sends the parcel as it
   would a batch, but no fd goes with it.
4. In the trainer, unpickling the parcel maps the arena if that is new, and gives the batch, whose
   tensors are views of the slot.

Steps 1 to 3 are in `sender`, and the parcel is in `parcels`. `receipts` takes the slot in step 4.
`worker_context` brings a sender into a loader that a library has rebuilt from ours.

Why that is safe:

- A slot is used again only when the worker and the trainer have both dropped every view of it. So
  a batch may be kept and changed, on either side.
- A slot is marked as on its way only once its parcel is pickled, and a parcel that is unpickled
  always gives its slot back. So an exception on either side loses no slot.
- A worker never waits for a slot, but asks for another arena. So a trainer that keeps every batch
  runs into the quota, and gets an error, but cannot stall.
- The trainer has its own lease on each arena, so a batch outlives its worker.
- A worker exits when the trainer dies, so its arenas are freed.
"""
