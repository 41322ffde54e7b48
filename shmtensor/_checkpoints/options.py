"""The arguments of `put_checkpoint`. The client imports this module alone, as it needs no NumPy."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from shmtensor._frameworks.trees import Key

FilePath = str | os.PathLike[str]
Location = FilePath | bytes | bytearray | memoryview  # a path, a model id, or a file's contents
Progress = bool | Callable[[int, int], object] | None  # a function takes (bytes done, total)
ExportFormat = Literal["safetensors", "torch"]


class LoadOptions(NamedTuple):
    """What to take from a checkpoint, and how. `Client.put_checkpoint` explains each."""

    dtype: object
    subtree: Key | Sequence[Key] | None
    strip_prefix: str | Sequence[str] | None
    variant: str | None
    revision: str | None
    num_ranks: int | None
    progress: Progress
