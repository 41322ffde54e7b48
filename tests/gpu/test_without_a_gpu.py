"""The real CUDA calls, where there is no GPU for them."""

import pytest
import torch

from shmtensor import DeviceError
from shmtensor._wire.commands import Allocate, Begin, Export

SOME_GPU = "cuda:GPU-00000000-0000-0000-0000-000000000000"


@pytest.mark.skipif(torch.cuda.device_count(), reason="this machine has a GPU")
def test_a_publisher_is_told_the_cure(client):
    with pytest.raises(DeviceError, match=r"no GPU can be used.*keep the entry on the host"):
        client.put("w", torch.ones(1), device="cuda:0")
    with pytest.raises(DeviceError, match="a device is 'cpu', 'cuda' or 'cuda:N'"):
        client.put("w", torch.ones(1), device="mps")
    with pytest.raises(DeviceError, match=r"no GPU can be used.*without pin="):
        client.get("w", pin=True)
    assert client.list(all=True) == []


@pytest.mark.slow
def test_a_keeper_that_cannot_see_the_gpu_says_so_and_leaves(daemon, client):
    connection = client.connection
    draft = connection.call(Begin("w", strategy="cuda_ipc")).reply.id
    connection.call(Allocate(draft, [1], SOME_GPU))
    with pytest.raises(DeviceError, match="no GPU can be used"):
        connection.call(Export(draft, segment=0), wait=120)
    connection.ledger.releases.add(draft)
    daemon.wait_until_empty()
