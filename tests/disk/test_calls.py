"""Each call that takes `strategy="disk"`, what refuses it, and what it counts against."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

from shmtensor import InvalidRequestError, OutOfSpaceError
from shmtensor._os import headroom
from shmtensor.data import SharedList
from shmtensord.backends.registry import kind_for
from shmtensord.state.model import Terms
from tests.harness import MIB, mapped_file, wait_until, with_small_tmpfs


def test_every_way_to_publish_outlives_a_reboot(daemon, client, data, tmp_path):
    weights = {"w": torch.arange(3 * MIB, dtype=torch.float32), "b": torch.ones(3)}
    safetensors.torch.save_file(weights, tmp_path / "m.safetensors")
    client.put_checkpoint("file", tmp_path / "m.safetensors", dtype="float64", strategy="disk")
    client.put("updated", weights, strategy="disk")
    client.update("updated", {"b": torch.zeros(3)})
    client.put_many({"one": torch.ones(2), "plain": {"step": 7}}, strategy="disk")
    with client.create("created", 5, torch.int64, strategy="disk") as tensor:
        tensor[1:] = 4
    records = [bytes([number]) * MIB for number in range(9)]
    SharedList(records, name="list", client=client, strategy="disk")
    daemon.reboot()
    assert torch.equal(client.get("file")["w"], weights["w"].double())
    updated = client.get("updated")
    assert torch.equal(updated["w"], weights["w"])
    assert not updated["b"].any()
    assert mapped_file(updated["w"]).startswith(str(data))
    one, plain = client.get_many(["one", "plain"])
    assert (one.tolist(), plain) == ([1, 1], {"step": 7})
    assert client.get("created").tolist() == [0, 4, 4, 4, 4]
    assert list(SharedList.get_or_create("list", list, client=client, strategy="disk")) == records
    updated["w"].zero_()
    assert torch.equal(client.get("updated")["w"], weights["w"])


def test_a_module_is_built_once_and_followed(daemon, client):
    def build():
        return torch.nn.Linear(4, 4)

    first = client.get_or_create_module("m", build, skeleton=build, strategy="disk").weight.clone()
    daemon.reboot()
    model = client.get_or_create_module("m", build, skeleton=build, strategy="disk")
    assert torch.equal(model.weight, first)
    with client.follow_module("m", build()) as follower:
        entry = client.update("m", {"bias": torch.full((4,), 5.0)})
        assert (entry.version, entry.strategy) == (2, "disk")

        def bias():
            with follower.current() as (followed, _):
                return followed.bias.tolist()

        wait_until(lambda: bias() == [5] * 4)


def test_a_builder_that_asks_for_disk_is_not_served_from_memory(client):
    for strategy in (None, "disk", None):
        client.get_or_create("a", lambda: np.ones(1), fingerprint="f", strategy=strategy)
    assert (client.info("a").version, client.info("a").strategy) == (2, "disk")


def test_a_rollback_to_a_version_in_memory_stays_on_disk(client):
    client.put("a", np.ones(1), keep=1)
    client.put("a", np.zeros(1), strategy="disk")
    assert client.rollback("a").strategy == "disk"


def test_a_training_state_is_saved_in_the_background(daemon, client):
    def trainer():
        model = torch.nn.Linear(8, 8)
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(8)).square().sum().backward()
        optimizer.step()

    model, optimizer = trainer()
    step(model, optimizer)
    client.put("snapshot", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    with ThreadPoolExecutor(1) as saver:
        saving = saver.submit(client.clone, "snapshot", "run", strategy="disk", keep=2)
        step(model, optimizer)
        saving.result()
    daemon.reboot()
    state = client.get("run")
    resumed, resumed_optimizer = trainer()
    resumed.load_state_dict(state["model"])
    resumed_optimizer.load_state_dict(state["optimizer"])
    step(resumed, resumed_optimizer)
    assert torch.equal(resumed.weight, model.weight)


@pytest.mark.slow
def test_a_pretrained_model_is_converted_once_for_good(daemon, client, run, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    load = f"""
        from transformers import GPT2LMHeadModel
        folder = "{tmp_path}/model"
        model = shmtensor.hf.from_pretrained(
            GPT2LMHeadModel, folder, strategy="disk", dtype="bfloat16"
        )
        say(model.lm_head.weight.tolist())
    """
    first = run(daemon, load).finish()
    daemon.reboot()
    assert run(daemon, load).finish() == first
    (entry,) = client.list()
    assert (
        ":bfloat16:" in entry.name
    )  # named for the arguments, so the second caller loaded nothing
    assert (entry.version, entry.idle_ttl, entry.evictable) == (1, None, False)


def test_what_cannot_be_on_disk_is_refused(client):
    with pytest.raises(InvalidRequestError, match=r"not for share\(\), queues, caches"):
        client.share("a", torch.ones(1), strategy="disk")
    with pytest.raises(InvalidRequestError, match="pass device='cpu'"):
        kind_for("cuda:GPU-0", Terms("a", "disk"))
    assert client.list(all=True) == []


def test_as_the_daemons_default_it_leaves_writable_memory_alone(start_daemon):
    with start_daemon("--strategy", "disk").connect() as client:
        assert client.put("a", torch.ones(1)).strategy == "disk"
        assert client.share("b", torch.ones(1)).strategy == "file_descriptor"


def test_it_counts_against_its_own_quota_and_needs_no_free_memory(start_daemon, data, monkeypatch):
    flags = ["--data-dir", str(data), "--max-bytes", "1MiB", "--max-disk-bytes", "8MiB"]
    block = np.ones(4 * MIB, np.uint8)
    monkeypatch.setattr(headroom, "limits", lambda: [headroom.Limit("the machine", MIB, 0)])
    with start_daemon(*flags).connect() as client:
        client.put("cache", block, strategy="disk", evictable=True)
        client.put("a", block, strategy="disk")
        client.clone("a", "twin")
        stats = client.stats()
        assert (stats.used_bytes, stats.pending_bytes, stats.disk_bytes) == (0, 0, 8 * MIB)
        client.put("b", block, strategy="disk")
        with pytest.raises(OutOfSpaceError, match=r"8.0 MiB in use.*--max-disk-bytes"):
            client.put("a", block, strategy="disk")
        assert [entry.name for entry in client.list(all=True)] == ["a", "b", "twin"]
        for name in ("a", "b", "twin"):
            client.delete(name)
        assert client.stats().disk_bytes == 0
        assert [path.name for path in data.iterdir()] == ["numbers"]


def test_a_full_disk_loses_nothing(start_daemon, tmp_path):
    (tmp_path / "small").mkdir()
    prefix = with_small_tmpfs(tmp_path / "small", "4M")
    daemon = start_daemon("--data-dir", str(tmp_path / "small/data"), prefix=prefix)
    with daemon.connect() as client:
        client.put("a", np.ones(2 * MIB, np.uint8), strategy="disk")
        with pytest.raises(OutOfSpaceError, match="the daemon's disk has"):
            client.put("a", np.zeros(3 * MIB, np.uint8), strategy="disk")
        with pytest.raises(OutOfSpaceError), client.create("a", 3 * MIB, np.uint8, strategy="disk"):
            pytest.fail("a write to this tensor would be a SIGBUS")
        with pytest.raises(OutOfSpaceError):  # at last there is no room even for a record
            client.put_many({f"n{n}": bytes([n]) * 30_000 for n in range(99)}, strategy="disk")
        daemon.crash()
        assert [(entry.name, entry.version) for entry in client.list()] == [("a", 1)]
        assert client.get("a").all()
        client.delete("a")
        wait_until(lambda: client.stats().disk_bytes == 0)
        client.put("a", np.zeros(3 * MIB, np.uint8), strategy="disk", evictable=True)
        client.put("b", np.zeros(3 * MIB, np.uint8), strategy="disk")
        assert [entry.name for entry in client.list()] == ["b"]
