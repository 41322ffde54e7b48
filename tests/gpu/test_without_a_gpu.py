"""The real CUDA calls, where there is no GPU for them."""

import pytest
import torch

from shmtensor import DeviceError

SOME_GPU = "cuda:GPU-00000000-0000-0000-0000-000000000000"


@pytest.mark.skipif(torch.cuda.device_count(), reason="this machine has a GPU")
def test_a_publisher_is_told_the_cure(client):
    with pytest.raises(DeviceError, match=r"no GPU can be used.*keep the entry on the host"):
        client.put("w", torch.ones(1), device="cuda:0")
    with pytest.raises(DeviceError, match="a device is 'cpu', 'cuda' or 'cuda:N'"):
        client.put("w", torch.ones(1), device="mps")
    assert client.list(all=True) == []


def test_a_keeper_that_cannot_see_the_gpu_says_so_and_leaves(daemon, client):
    connection = client.connection
    draft = connection.call("begin", {"name": "w"}).reply["id"]
    connection.call("allocate", {"version_id": draft, "sizes": [1], "device": SOME_GPU})
    with pytest.raises(DeviceError, match="no GPU can be used"):
        connection.call("export", {"lease": draft, "segment": 0}, wait=120)
    connection.releases.add(draft)
    daemon.wait_until_empty()
