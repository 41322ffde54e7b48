"""What a `get_or_create` builds again, and what it leaves alone."""

import functools
import os
import pickle
import signal

import numpy as np
import pytest
import torch

import shmtensor
from shmtensor import InvalidRequestError, NotFoundError, VersionConflictError, unshared
from shmtensor.data import SharedList
from shmtensord.state.model import Terms
from shmtensord.state.origins import origin_of
from tests.harness import wait_until


def layer(value):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.weight, value)
    torch.nn.init.zeros_(model.bias)
    return model


def worker(client, value=1, **options):
    return client.get_or_create_module("w", lambda: layer(value), keep=2, **options).weight


DEPLOYS = {
    "put": lambda client: client.put("w", layer(2).state_dict()),
    "put_many": lambda client: client.put_many({"w": layer(2).state_dict()}),
    "share": lambda client: client.share("w", layer(2)),
    "update": lambda client: client.update("w", {"weight": torch.full((1, 1), 2.0)}),
    "clone": lambda client: (client.put_module("next", layer(2)), client.clone("next", "w")),
}


@pytest.mark.parametrize("fingerprint", [None, "v1"])
@pytest.mark.parametrize("deploy", DEPLOYS)
def test_a_restarting_worker_takes_the_deploy(client, deploy, fingerprint):
    assert (worker(client, fingerprint=fingerprint), client.info("w").origin) == (1, "built")
    DEPLOYS[deploy](client)
    assert worker(client, fingerprint=fingerprint) == worker(client, 5) == 2
    assert (client.info("w").version, client.info("w").origin) == (2, "deployed")
    assert worker(client, 3, fingerprint="v2") == 3


def test_a_name_remembers_its_fingerprints_through_deletes_and_crashes(daemon, client):
    for number in range(50):
        client.get_or_create("w", list, fingerprint=number)
    client.delete("w")
    client.put("w", "first deploy")
    os.kill(daemon.pid, signal.SIGKILL)
    client.info("w")
    client.put("w", "second deploy")
    served = {client.get_or_create("w", list, fingerprint=number) for number in range(50)}
    assert served == {"second deploy"}
    assert client.get_or_create("w", list, fingerprint=50) == []


def test_a_rollback_holds(client):
    worker(client, 2, fingerprint="good")
    held = worker(client, 1, fingerprint="bad")
    client.rollback("w")
    assert (held, worker(client, 1, fingerprint="bad")) == (1, 2)


def test_an_update_never_passes_for_what_its_base_was_built_from(client):
    client.get_or_create("w", lambda: {"a": 1}, fingerprint="old", keep=3)
    client.update("w", {"a": 2})
    client.get_or_create("w", lambda: {"a": 3}, fingerprint="new")
    assert client.get_or_create("w", pytest.fail, fingerprint="old") == {"a": 1}


def test_a_deploy_during_a_build_wins(client):
    def build():
        client.put("w", "deployed")
        return "built"

    assert client.get_or_create("w", build, fingerprint="new") == "deployed"
    assert client.get_or_create("w", pytest.fail, fingerprint="new") == "deployed"


def test_a_conflict_in_the_users_own_code_is_raised(client):
    with pytest.raises(VersionConflictError):
        client.get_or_create("w", lambda: client.put("v", 1, if_version=7), fingerprint=1)


@pytest.mark.parametrize("fingerprint", [None, "v1"])
def test_another_dtype_gets_one_shared_cast_of_the_deploy(client, fingerprint):
    worker(client, fingerprint=fingerprint)
    for value in (2, 3):
        entry = client.put_module("w", layer(value))
        casts = [worker(client, fingerprint=fingerprint, dtype="bf16") for _ in range(2)]
        assert [(each.item(), each.dtype) for each in casts] == [(value, torch.bfloat16)] * 2
        assert (client.info("w").version, unshared(casts)) == (entry.version, [])
    assert client.info("cast/bfloat16/w").version == 2


def test_min_version_does_not_undo_a_deploy(client):
    client.put("w", 1)
    with pytest.raises(InvalidRequestError, match="short of min_version=2"):
        client.get_or_create("w", list, min_version=2)


@pytest.mark.parametrize(
    ("fingerprint", "origin"),
    [
        (None, "deployed"),
        ("data:[None, 'torch.bfloat16']", "deployed"),
        ("data:['v1', 'torch.bfloat16']", "built"),
        ("v1", "built"),
    ],
)
def test_a_record_with_no_origin_goes_by_its_fingerprint(fingerprint, origin):
    assert origin_of(Terms("w", fingerprint=fingerprint)) == origin


def test_other_code_or_arguments_build_again(client):
    def get(value):
        return client.get_or_create("w", lambda: value), client.info("w").version

    assert [get(1), get(1), get(2)] == [(1, 1), (1, 1), (2, 2)]
    assert client.get_or_create("w", None) == 2
    with pytest.raises(NotFoundError, match="build is None"):
        client.get_or_create("absent", None)


def test_of_many_jobs_that_find_a_file_changed_one_builds(daemon, client, run, tmp_path):
    code = f"""
        from shmtensor.data import SharedList
        def rows():
            print("built", flush=True)
            yield from open("/".join({tmp_path.parts[1:]!r}).join(["/", "/rows"])).read().split()
        shmtensor.connect().info("go", wait=None)
        say(*SharedList.get_or_create("rows", rows))
    """
    client.put("go", None)
    (tmp_path / "rows").write_text("a b")
    assert [run(daemon, code).finish() for _ in range(2)] == ["built\na b", "a b"]
    client.delete("go")
    (tmp_path / "rows").write_text("c d e")
    wait_until(lambda: client.stats().num_connections == 1)
    jobs = [run(daemon, code) for _ in range(3)]
    wait_until(lambda: client.stats().num_connections >= 4)
    client.put("go", None)
    assert sorted(job.finish() for job in jobs) == ["built\nc d e", "c d e", "c d e"]


def test_a_held_version_comes_back_only_while_its_files_are_unchanged(client, tmp_path):
    def get(stem):
        folder = tmp_path.as_posix()[::-1]  # so that only the read shows which file it is
        build = lambda: np.load(f"{folder[::-1]}/{stem}.npy")  # noqa: E731
        return client.get_or_create("w", build, framework="numpy")

    for stem, value in [("a", 1), ("b", 2)]:
        np.save(tmp_path / f"{stem}.npy", [value])
    held = [get("a")]
    segments = client.info("w").segments
    held += [get("b"), get("a")]
    assert client.info("w").segments == segments
    held.append(get("b"))
    np.save(tmp_path / "a.npy", [7, 8])
    assert (get("a").tolist(), client.info("w").version) == ([7, 8], 5)


def test_with_no_identity_each_caller_builds_and_is_warned(client):
    stream = (number for number in range(9))
    for expected in (0, 1):
        with pytest.warns(RuntimeWarning, match="pass fingerprint=") as caught:
            assert client.get_or_create("w", lambda: next(stream)) == expected
        assert (len(caught), client.get("w")) == (1, expected)
    client.put("w", "deployed")
    assert client.get_or_create("w", lambda: next(stream)) == "deployed"


def test_a_list_with_another_codec_is_another_list(client):
    versions = [
        SharedList.get_or_create("w", list, client=client, codec=codec).entry.version
        for codec in (None, None, pickle)
    ]
    assert versions == [1, 1, 2]


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_loaded_weights_are_never_swapped_for_an_earlier_builders(client, dtype):
    def load(value):
        return torch.nn.Sequential(layer(value), torch.nn.Linear(8, 8))  # with a random head

    def start(value):
        build = functools.partial(load, value)
        return client.get_or_create_module("w", build, fingerprint="same", dtype=dtype)

    models = [start(value) for value in (1, 1, 2, 2)]
    assert [model[0].weight.item() for model in models] == [1, 1, 2, 2]
    assert torch.equal(models[0][1].weight, models[1][1].weight)
    assert (client.info("w").version, unshared(models)) == (2, [])


def test_equal_weights_are_loaded_once_by_each_caller(client):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    calls = []

    def build():
        calls.append(None)
        model = torch.nn.Sequential(layer(1), layer(float("nan")))
        quantize_(model[0], Int8WeightOnlyConfig())
        return model

    for _ in range(2):
        client.get_or_create_module("w", build, fingerprint=1)
    assert (len(calls), client.info("w").version) == (2, 1)


def test_from_pretrained_takes_a_deploy_and_never_undoes_it(client, tmp_path):
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    GPT2Model(config).save_pretrained(tmp_path)

    def load(**options):
        return shmtensor.hf.from_pretrained(
            GPT2Model, tmp_path, client=client, entry="w", **options
        )

    load()
    trainer = GPT2Model(config)
    client.put_module("w", trainer)
    GPT2Model(config).save_pretrained(tmp_path)
    model = load()
    assert torch.equal(model.wte.weight, trainer.wte.weight)
    assert not model.training
    with pytest.raises(InvalidRequestError, match="is in float32"):
        load(dtype="bfloat16")
    assert client.info("w").version == 2
