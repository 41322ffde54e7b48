"""Surgery on torch's modules: swapping their weights without changing what they compute.

A *slot* is a place where a module has a parameter or a buffer, and `modules` finds them all by
name. Filling the slots is the easy part. The hard part is whatever else refers to the old weights,
since it would go on computing with the old values, and hold the old version in memory. The rule is
that each such thing is either brought along, or refused by name before anything changes.

`binding.bind` takes these steps. The first two may refuse, and so may the last, which
then undoes the others.

1. It compares the slots, as `describing` gives them, with the entry:
   names, shapes, dtypes, devices and ties. If the entry is read-only memory on a GPU,
   `running_state` copies the tensors that the model may write to.
2. `dependents` plans for the rest. `loose_tensors` finds the tensors outside the slots, `views`
   works out the same view of the new weight, and `derived` and `caches` recognise what would go
   stale.
3. `derived` empties torch's caches of the old weights.
4. Each slot gets its new tensor. A Parameter stays the same Python object if it can, because
   optimizers and hooks refer to it.
5. The views are moved, what torch's own layers derive from a weight is computed again, and the
   model's own caches are emptied.
6. `loading` gives the model its `extra_state`, and runs its own `hooks`.

The other modules each serve one feature:

    formulas     which attributes a module's methods compute from its weights
    methods      those methods, found below their decorators, and their source
    skeletons    building a model without allocating its parameters
    proofs       that a skeleton becomes the loaded model, by comparing and `mending` `portraits`
    precision    the tensors that a cast leaves alone
    twins        a second set of module objects, for a follower whose model is busy
    holders      whether anything else holds that model, so that it can have no twin
    training     what a trainer has changed, under the entry's names
    adapters     a PEFT model's weights, merged or not; `adapter_settings` has their scaling
    merge_record which adapter an entry's weights already hold, so that none is merged twice
    drift_record the same, for a merge that the trainer has made itself
    comparing    whether two tensors hold the same bytes
    sharded      gathering those changes from the ranks of an FSDP2 model
    losses       making a model raise once its memory on a GPU is gone
    writes       stepping in before a call that would write to read-only weights on a GPU
    write_barrier hearing of each operation that would
    private_nn   every use of a private part of torch's modules and compilers
"""
