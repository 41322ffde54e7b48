"""What `intern` tells its caller."""

from collections import Counter
from dataclasses import dataclass

# Why bytes are private
ON_A_DEVICE = "on a device that is not a CUDA GPU"
ON_A_GPU = "on a GPU, which needs 'run --gpu'"
NOT_A_PARAMETER = "on a GPU, and not a parameter"
IN_A_GRAPH = "a CUDA graph may have its address"
OLD_TORCH = "on a GPU, where this torch cannot move it"
UNGUARDED = "on a GPU, with a view that Python cannot reach"
NOT_TORCH = "not a torch tensor"
PACKED = "packed in torch's own form"
VIEWED = "viewed by NumPy or other native code"
BORROWED = "borrowed from an array or a buffer"
SHARED_FOR_WRITING = "shared for writing"
PINNED = "pinned for a GPU"
WRITTEN = "written to since it was shared"
CHANGING = "changed while being interned"
UNSEEN_USERS = "has other users, which this torch cannot move"
BUSY = "other threads did not pause"

# Where bytes are shared already
IN_AN_ENTRY = "in an entry"
IN_A_FILE = "in a mapped file"


@dataclass(frozen=True)
class InternReport:
    """How the bytes under a model's tensors stand after `intern`. Each byte counts once."""

    shared_bytes: int  # those that have moved, and those that were shared already
    private_bytes: int
    reasons: dict[str, int]  # the private bytes, by why they stay so
    already_shared: dict[str, int]  # the shared bytes that did not have to move, by where they lie


class ByteTally:
    """A report in the making."""

    def __init__(self) -> None:
        self.moved = 0
        self.private: Counter[str] = Counter()
        self.already_shared: Counter[str] = Counter()

    def report(self) -> InternReport:
        return InternReport(
            shared_bytes=self.moved + self.already_shared.total(),
            private_bytes=self.private.total(),
            reasons=dict(+self.private),
            already_shared=dict(+self.already_shared),
        )
