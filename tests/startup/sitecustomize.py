"""Python runs this at the start of each process that a test starts: see conftest.py.

A framework makes hundreds of thousands of objects as it is imported, and they last to the end.
The garbage collector walks them again and again, which takes a third of a short program's time.
So whatever is alive during such an import is hidden from it. Later objects are collected as usual.
"""

import gc
import sys

FRAMEWORKS = {"torch", "transformers", "sympy", "scipy", "jax", "paddle"}


class FreezeOnImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        """Finds nothing, so that the import goes on as usual."""
        if name.partition(".")[0] in FRAMEWORKS:
            gc.collect()
            gc.freeze()


sys.meta_path.insert(0, FreezeOnImport)
