"""Checkpoint files, in and out. The caller's process reads and writes them, never the daemon.

The work is imported late: it needs NumPy, and the client imports this package for its types.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Unpack

from shmtensor._checkpoints.options import ExportOptions, FilePath, LoadOptions, Location

if TYPE_CHECKING:
    from shmtensor.client import Client
    from shmtensor.entry import Entry

__all__ = ["ExportOptions", "FilePath", "LoadOptions", "Location", "export", "load"]


def load(client: Client, name: str, source: Location, **options: Unpack[LoadOptions]) -> Entry:
    """Publish a checkpoint: a file, a folder, a Hugging Face model id, or a file's bytes."""
    from shmtensor._checkpoints import loader

    entry, checkpoint = loader.load(client, name, source, options)
    for warning in checkpoint.warnings:
        logging.getLogger("shmtensor.checkpoints").warning(warning)
    return entry


def export(
    client: Client, name: str, path: FilePath | None = None, **options: Unpack[ExportOptions]
) -> bytes | None:
    """Write an entry as safetensors. With no `path`, return the bytes."""
    from shmtensor._checkpoints import exporter

    return exporter.export(client, name, path, options)
