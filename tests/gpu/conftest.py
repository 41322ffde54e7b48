import ctypes
import os
from functools import partial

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


@pytest.fixture(params=["cuda_vmm", "cuda_ipc"])
def strategy(request):
    return request.param


@pytest.fixture
def under_each_strategy(client, strategy, monkeypatch):
    """Run the test twice. Whatever `client` publishes takes that strategy, unless it names one."""
    for name in ("put", "put_module", "put_checkpoint", "create", "get_or_create"):
        monkeypatch.setattr(client, name, partial(getattr(client, name), strategy=strategy))
