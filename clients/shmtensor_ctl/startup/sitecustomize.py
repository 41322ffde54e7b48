"""Python imports this at the start of each process below `shmtensor-ctl run`.

That may be any Python, with or without shmtensor. So this imports nothing until the program has
imported torch.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every program
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# For each module, the function of `shmtensor._run` to call once the program has imported it.
_STEPS = {
    "torch": ("noticing", "install"),
    "torch._dynamo": ("noticing", "on_compiler_imported"),
    "transformers.modeling_utils": ("loads", "install"),
    "diffusers.models.modeling_utils": ("loads", "install"),
}


class _AfterImport:
    """An import hook that takes each of the steps."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        self._steps = dict(_STEPS)

    def find_spec(self, name: str, *_: object, **__: object) -> "ModuleSpec | None":
        if name not in self._steps or name in self._finding:
            return None
        self._finding.add(name)  # so that the search below goes on to the other finders
        try:
            spec: ModuleSpec | None = __import__("importlib.util").util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_step(module: "ModuleType") -> None:
                execute(module)
                self._step(module.__name__)

            spec.loader.exec_module = execute_and_step  # type: ignore[method-assign]
        return spec

    def _step(self, name: str) -> None:
        if name not in self._steps:  # a zip file has one loader for all of its modules
            return
        module, function = self._steps.pop(name)
        try:
            step = getattr(__import__(f"shmtensor._run.{module}", fromlist=[function]), function)
        except Exception as error:
            self._steps.clear()
            why = f"{sys.executable} cannot import shmtensor ({error}); install it there"
            if "SHMTENSOR_RUN_REQUIRE" in os.environ:
                raise SystemExit(f"shmtensor: --require was given, but {why}") from error
            sys.stderr.write(f"shmtensor: this process shares no weights: {why}\n")
        else:
            step()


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
    _hook = _AfterImport()
    sys.meta_path.insert(0, _hook)
    _run_the_one_that_we_hide()
    # That one may have put a hook of its own first, which would find torch without asking ours.
    sys.meta_path.sort(key=lambda finder: finder is not _hook)
