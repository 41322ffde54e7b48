"""The audit events for a program's reads, from which a value that is being built learns its inputs.

Each has four arguments: the daemon's address, a name, its owner, and a version or None.
"""

READ = "shmtensor.read"
BUILD = "shmtensor.build"  # a read that builds the entry unless one fits, as `get_or_create` does
LIST = "shmtensor.list"  # the name is a glob

EVENTS = frozenset({READ, BUILD, LIST})
