"""The time after a restart in which the holders of versions may still come back."""

DEFAULT_GRACE = 5.0

# A current version gets no more than this, since its grace may delay a delete or an eviction that
# someone is waiting for. That is still more than the second that a holder may let pass between two
# attempts to connect.
LONGEST_IF_CURRENT = 2.0
