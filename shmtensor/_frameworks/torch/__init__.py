"""torch's tensors. Importing this also teaches torch.multiprocessing to send ours as handles."""

from shmtensor._frameworks.torch import copying_calls, reducers
from shmtensor._frameworks.torch.composites import compose
from shmtensor._frameworks.torch.tensors import check, describe, rebuild, simple_bytes, viewer

__all__ = ["check", "compose", "describe", "rebuild", "simple_bytes", "viewer"]

reducers.register()
copying_calls.register()
