import ctypes
import os

import pytest
import torch

from shmtensor._segments import cuda


@pytest.fixture
def gpu():
    """The name of cuda:0."""
    if not torch.cuda.device_count():
        pytest.skip("no CUDA GPU; scripts/gpu-check --simulated needs none")
    return cuda.name_of(0)


@pytest.fixture
def simulator(gpu):
    if "CUDA_SIM_FOLDER" not in os.environ:
        pytest.skip("only the simulator can show it")
    return ctypes.CDLL(None)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()
