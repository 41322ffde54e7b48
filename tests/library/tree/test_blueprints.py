"""One blueprint builds the trees of many gets, which have nothing else in common."""

import collections

import numpy as np
import pytest
import torch


def sample(value):
    state = collections.OrderedDict(w=torch.full((2, 3), value))
    state._metadata = {"": {"version": 1}}
    return {"state": state, "steps": [1, {"lr": 0.5}], "none": torch.empty(0)}


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_changing_one_result_leaves_the_next_as_it_was_put(client, framework):
    client.put("tree", sample(1.0))
    first = client.get("tree", framework=framework)
    first["state"]["w"][:] = 9
    first["state"]._metadata[""]["version"] = 9
    first["state"]["more"] = 9
    first["steps"][1].clear()
    first["steps"].append(9)
    second = client.get("tree", framework=framework)
    assert second["steps"] == [1, {"lr": 0.5}]
    assert list(second["state"]) == ["w"]
    assert second["state"]["w"].tolist() == [[1.0] * 3] * 2
    assert second["state"]._metadata == {"": {"version": 1}}
    assert second["none"] is not first["none"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_versions_with_one_manifest_have_their_own_values_and_shapes(client, dtype):
    client.put("tree", {"a": torch.full((2, 3), 1, dtype=dtype)})
    old = client.get("tree")
    old["a"].t_()
    client.put("tree", {"a": torch.full((2, 3), 2, dtype=dtype)})
    assert client.get("tree")["a"].tolist() == [[2] * 3] * 2
    assert old["a"].tolist() == [[1] * 2] * 3


def test_each_get_has_the_mode_and_the_framework_that_it_asks_for(client):
    client.put("tree", {"empty": np.ones(0), "a": np.ones(3), "also empty": np.ones((0, 2))})
    for mode in ("read_only", None, "read_only"):
        got = client.get("tree", framework="numpy", mode=mode)
        assert [array.shape for array in got.values()] == [(0,), (3,), (0, 2)]
        assert {array.flags.writeable for array in got.values()} == {mode is None}
        assert type(client.get("tree")["a"]) is torch.Tensor
