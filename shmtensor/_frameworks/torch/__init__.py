"""torch's tensors.

`tensors` describes and rebuilds the plain ones. `composites` and `subclasses` take the others apart
into plain ones, and `casting` converts a tensor while it is written. `storages` leads from a
storage back to its lease, and `private` has our calls to private parts of torch.

Importing this package also changes torch in two ways, which affect only tensors in a daemon's
memory. `reducers` has torch.multiprocessing send them as handles, and `copying_calls` wraps two
calls that would copy them in silence. Plain pickle and `torch.save` are left alone.
"""

from shmtensor._frameworks.torch import copying_calls, reducers
from shmtensor._frameworks.torch.composites import compose
from shmtensor._frameworks.torch.tensors import (
    check,
    describe,
    prepare,
    simple_bytes,
    viewer,
)

__all__ = ["check", "compose", "describe", "prepare", "simple_bytes", "viewer"]

reducers.register()
copying_calls.register()
