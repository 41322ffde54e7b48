"""Segments of shared memory, as a client writes and reads them.

Each kind of memory has one module here, with the kind's name: `file_descriptor`, `file_system` and
`cuda_ipc`. `backends` says what such a module provides.
"""
