"""Small trees that lie in shared memory with no entry of their own: records, batches and items."""
