"""The keyword options of `put_checkpoint` and `export`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

from shmtensor._entries.options import Key, PutOptions

FilePath = str | os.PathLike[str]
Location = FilePath | bytes | bytearray | memoryview  # a path, a model id, or a file's contents
Progress = bool | Callable[[int, int], object] | None  # a function takes (bytes done, total)


class LoadOptions(PutOptions, total=False):
    dtype: object
    subtree: Key | Sequence[Key] | None
    strip_prefix: str | Sequence[str] | None
    variant: str | None
    revision: str | None
    num_ranks: int | None
    progress: Progress


class ExportOptions(TypedDict, total=False):
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    version: int | None
    owner: str | int | None
