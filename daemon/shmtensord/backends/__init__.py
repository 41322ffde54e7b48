"""One back end for each kind of memory."""
