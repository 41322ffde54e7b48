"""One module per file format. Each has a `read` that describes a file as a `Checkpoint`."""
