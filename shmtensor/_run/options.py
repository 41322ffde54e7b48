"""The options of `shmtensor-ctl run`, which reach each process below it through the environment."""

import os
from typing import NamedTuple, Self

_GPU = "SHMTENSOR_RUN_ON_GPU"
_REQUIRE = "SHMTENSOR_RUN_REQUIRE"  # our sitecustomize reads this too
_WAIT = "SHMTENSOR_RUN_WAIT"


class RunOptions(NamedTuple):
    gpu: bool = False
    require: bool = False
    wait: float = 0.0

    @classmethod
    def inherited(cls) -> Self:
        return cls(_GPU in os.environ, _REQUIRE in os.environ, float(os.environ.get(_WAIT, 0)))

    def pass_on(self) -> None:
        """Set the variables. Those of an outer `run` stay in force."""
        for variable, value in ((_GPU, self.gpu), (_REQUIRE, self.require), (_WAIT, self.wait)):
            if value:
                os.environ[variable] = str(value)


OPTIONS = RunOptions.inherited()
