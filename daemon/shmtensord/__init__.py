"""The shmtensor daemon. It imports no tensor framework, and opens no file that a client names."""
