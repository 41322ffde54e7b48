"""`shmtensor-ctl`: look at a daemon and manage it."""
