"""Whole models: publishing their weights, and pointing a model at an entry's.

A model is a torch module, a dict or a list of them, or a Paddle layer. Its entry is an ordinary
one: a flat dict of all its parameters and buffers, by name. No code and no structure travels. Each
process builds the model's Python objects itself, and only the weights are shared.

To *bind* a model is to point each of its weights at the entry's tensor of the same name. Binding
checks everything before it changes anything, so a model is never left half on one version. The
model's tensors then hold the lease, as those from `get` do.

    Client's call            Module               What it does
    put_module, bind         weights              model to entry, and entry to model
    get_or_create_module     building             one caller loads and publishes; all bind
    follow_module            following_modules    binds each new version, between requests
    update(name, module)     pushing              publishes what a trainer has changed
    (unshared)               private_copies       lists the weights that are not shared

Those modules import no framework until they meet a model of it, since `client` imports them all.
The work on the model's objects is in `torch/` and `paddle`. `weights.binder_of` picks between the
two, which offer the same three functions:

    named_tensors(model)     its weights, by name
    match(model, tensors)    raises unless all of them fit, and changes nothing
    bind(model, tensors)     matches, and then points the model at them

Nothing of ours may stay on a model in a form that `torch.save` would write, since a saved model
must load in any later release, and without shmtensor.
"""
