"""Python runs this at the start of each process that a test starts: see conftest.py.

A framework makes hundreds of thousands of objects as it is imported, and they last to the end.
The garbage collector walks them again and again, which takes a third of a short program's time.
So whatever is alive during such an import is hidden from it. Later objects are collected as usual.

Under tests/gpu/simulator/run, it also gives torch the simulated GPU's kernels.
"""

import gc
import os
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


class SimulateKernels:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        import importlib.machinery
        import runpy

        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(torch):
            execute(torch)
            kernels = os.path.join(os.path.dirname(__file__), "../gpu/simulator/kernels.py")
            torch._simulated_kernels = runpy.run_path(kernels)  # they last as long as this does

        spec.loader.exec_module = exec_module
        return spec


if "CUDA_SIM_FOLDER" in os.environ:
    sys.meta_path.insert(1, SimulateKernels)
