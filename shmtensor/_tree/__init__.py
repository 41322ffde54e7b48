"""A tree of tensors as plain data: its manifest, and the plan for laying out its bytes.

A user publishes a *tree*: dicts, lists and tuples, nested to any shape, with tensors and plain
values at the ends. Only the tensors' bytes go into shared memory. All the rest goes into the
*manifest*, a short description from which a reader builds the same tree over those bytes.

A manifest finds a tensor's bytes in three steps:

    view      one tensor: a layout (dtype, shape and strides) at an offset in a storage
    storage   a range of a segment; views of one storage share their memory, as in torch
    segment   one piece of shared memory, on the host or on a GPU

Publishing goes through these modules:

    the user's tree
        | nodes.flatten       takes the containers apart, and asks a framework about each tensor
    Flat                      nodes, and a list of `leaves` that say where the bytes are now
        | plan.Plans          decides where each byte goes
    Manifest, and a Plan for each device, which `_segments` carries out

Reading is shorter. `Manifest.decode` reads the description, a framework makes a tensor for each
view, and `nodes.unflatten` puts the containers around them. No byte of a tensor is copied.

An update starts from a manifest and not from a tree. `merge` puts the changes into the old nodes,
and finds the bytes of the old segments that are still in use.

A manifest knows only dict, list and tuple. Any other class, such as a named tuple, is stored as one
of those with a *label* (`labels`), which `node_types` turns back into the class. A reader never
imports a class that a manifest names; it looks the name up in `allowed`.

Two rules hold throughout:

- The daemon checks a manifest once, with `manifest.validate`. After that, every view is known to
  lie inside its segment, and readers do not check that again.
- Nothing here talks to the daemon or allocates shared memory. The daemon imports this package, so
  NumPy and torch are imported only by the functions that use them.
"""
