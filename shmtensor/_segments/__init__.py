"""Segments of shared memory: allocate, fill, seal, map and pass them."""

from typing import Literal

Strategy = Literal["file_descriptor", "file_system"]
Mode = Literal["copy_on_write", "read_only", "shared"]
