"""`shmtensor-ctl run` puts this folder on `PYTHONPATH`, so it holds nothing but the one file."""
