"""A bound model is never copied in silence."""

import builtins
import warnings

import pytest
import torch
from torch import nn

from shmtensor import unshared

PAGE = 1024  # floats


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_unshared_names_the_tensors_whose_pages_a_write_has_copied(client, framework):
    client.put("t", {name: torch.zeros(4 * PAGE) for name in "abc"})
    tree = client.get("t", framework=framework)
    assert (sum(each.sum() for each in tree.values()), unshared(tree)) == (0, [])
    tree["b"][2 * PAGE] = 1
    assert unshared(tree) == ["b"]
    assert unshared([tree["b"][:PAGE], tree["b"][PAGE:]]) == ["1"]
    assert unshared(client.get("t", framework=framework)) == []


def test_a_write_to_a_writable_entry_copies_nothing(client):
    client.share("t", tensor := torch.zeros(PAGE))
    assert unshared([tensor.add_(1), client.get("t").add_(1)]) == []


def test_without_the_page_map_only_a_written_segment_counts_as_private(client, monkeypatch):
    def open_but_not_the_page_map(path, *arguments, real=open, **options):
        if path == "/proc/self/pagemap":
            raise PermissionError(path)
        return real(path, *arguments, **options)

    client.put("t", {name: torch.zeros(4 * PAGE) for name in "ab"})
    tree = client.get("t")
    monkeypatch.setattr(builtins, "open", open_but_not_the_page_map)
    assert (tree["a"].sum(), unshared(tree)) == (0, [])
    tree["b"][PAGE] = 1
    assert unshared(tree) == ["a", "b"]


def test_share_memory_warns_before_it_copies(client):
    model = client.get_or_create_module("m", lambda: nn.Linear(2, 2))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(RuntimeWarning, match=r"share_memory\(\) copies.*Client.share\(\)"):
            model.share_memory()
        assert unshared(model) == []
        assert nn.Linear(2, 2).share_memory().weight.is_shared()
        client.share("writable", writable := nn.Linear(2, 2))
        assert unshared(writable.share_memory()) == []
    with pytest.warns(RuntimeWarning, match="share_memory"):
        model.share_memory()
    assert (model.weight.is_shared(), unshared(model)) == (True, ["weight", "bias"])


@pytest.mark.slow
def test_distributed_data_parallel_writes_only_what_differs_from_rank_0(daemon, run, tmp_path):
    code = f"""
        import torch
        from torch import distributed, nn

        def build(seed):
            torch.manual_seed(seed)
            net = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False)
            net.register_buffer("table", torch.full([4096], torch.nan, dtype=torch.float16))
            net[1].requires_grad_()
            return net

        client.put_module("first", build(0))
        client.put_module("other", build(1))
        rank = 0 if os.fork() else 1 if os.fork() else 2
        distributed.init_process_group("gloo", "file://{tmp_path}/group", rank=rank, world_size=3)
        for name in ("first", "other" if rank == 1 else "first"):
            net = build(2) if rank == 2 else client.bind(name, build(2))  # rank 2's is private
            wrapped = nn.parallel.DistributedDataParallel(net)
            answer = wrapped(torch.ones(64))
            answer.sum().backward()
            copied = "0.weight" in shmtensor.unshared(net), len(shmtensor.unshared(net)) > 0
            say(rank, name, torch.equal(answer, build(0)(torch.ones(64))), *copied)
        distributed.barrier()
        if rank < 2:
            os.wait()
        os._exit(0)
    """
    ranks = run(daemon, code, {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1})
    assert sorted(ranks.finish().splitlines()) == [
        *["0 first True False False"] * 2,
        "1 first True False False",
        "1 other True True True",
        *["2 first True True True"] * 2,
    ]
