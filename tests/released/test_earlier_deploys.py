"""Which of a released daemon's versions count as deployed, once it is upgraded."""

import pytest
import torch

from tests.released.conftest import SECOND
from tests.released.test_upgrade import upgrade

PUBLISH = """
import torch
def layer():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return model
client.put_module("put", layer())
client.get_or_create_module("no fingerprint", layer)
client.get_or_create_module("dtype alone", layer, dtype="bf16")
client.get_or_create_module("fingerprint", layer, fingerprint="v1", dtype="bf16")
"""


def zeros():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


@pytest.mark.slow
def test_a_builder_undoes_no_deploy_of_an_earlier_release(start_release, install, run):
    daemon = start_release(SECOND)
    run(daemon, PUBLISH, prefix=install(SECOND).prefix).finish()
    upgrade(daemon)
    with daemon.connect() as client:
        for name in ("put", "no fingerprint", "dtype alone"):
            assert client.get_or_create_module(name, zeros).weight == 1
            assert (client.info(name).version, client.info(name).origin) == (1, "deployed")

        def start(**options):
            return client.get_or_create_module(
                "fingerprint", pytest.fail, skeleton=zeros, fingerprint="v1", **options
            )

        assert (start(dtype="bf16").weight, client.info("fingerprint").origin) == (1, "built")
        client.put_module("fingerprint", zeros())
        daemon.crash()
        assert start(dtype="bf16").weight == start().weight == 0
