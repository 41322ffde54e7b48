"""What a cached thing was made from: state, the user's code, and files. See docs/identity.md."""

from shmtensor._identity.digest import of
from shmtensor._identity.findings import Underivable
from shmtensor._identity.generators import random_state
from shmtensor._identity.reads import Reads, are_unchanged

__all__ = ["Reads", "Underivable", "are_unchanged", "of", "random_state"]
