"""Python imports this at the start of each process below `shmtensor-ctl run`.

That may be any Python, with or without shmtensor. So this imports nothing until the program
imports transformers or diffusers.
"""

import os
import sys


class _PatchOnImport:
    """An import hook that turns sharing on when transformers or diffusers is first imported."""

    is_done = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Finds nothing, so that the import goes on as usual."""
        if name in ("transformers", "diffusers") and not self.is_done:
            self.is_done = True
            try:
                from shmtensor._hf import patching
            except Exception as error:
                why = f"{sys.executable} cannot import shmtensor ({error}); install it there"
                sys.stderr.write(f"shmtensor: this process shares no weights: {why}\n")
            else:
                patching.patch(gpu="SHMTENSOR_RUN_ON_GPU" in os.environ)


def _run_the_one_that_we_hide() -> None:
    """Import the environment's own sitecustomize, if it has one.

    Python imports only the first module of that name on its path, which is this one.
    """
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PatchOnImport())
    _run_the_one_that_we_hide()
