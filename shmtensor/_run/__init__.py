"""What `shmtensor-ctl run` does inside a program that knows nothing of us.

A model is interned when it first computes without gradients. By then it is loaded, cast and
quantized, in whatever way the program chose. The steps are:

1. `noticing` wraps the few methods of `torch.nn.Module` that make or change weights. None of them
   is part of a call to a model. Each sets a tripwire on the module (`tripwires`).
2. A `forward` reads one of the module's weights, which trips the wire. `deciding` finds the whole
   model, takes its wires off, and interns it. Later calls run none of our code.
3. `status` tells the daemon what is shared and what is not, and warns of each fall-back. Its thread
   also lets go of an entry that training has overwritten, since no wire is left to do so.

`loads` shares a `from_pretrained` that converts its weights at once, so that only one process does
that work. `options` has the command's options, and `private_torch` our calls to torch's internals.

`noticing` is imported at the end of `import torch`, which may be in the middle of importing the
rest of shmtensor. So the rest is imported only once a model needs it.
"""
