"""One back end for each kind of memory. `base` says what one does, and `registry` lists them."""
