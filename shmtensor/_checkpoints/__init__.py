"""Checkpoint files, in and out. The caller's process reads and writes them, never the daemon."""
