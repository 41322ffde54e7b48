"""A build that draws from the global generators gives what it would with no cache."""

import random
import types

import numpy as np
import pytest
import torch

from shmtensor import unshared

GENERATORS = {
    "random": (random.seed, lambda: random.random()),
    "numpy": (np.random.seed, lambda: float(np.random.rand())),
    "torch": (torch.manual_seed, lambda: torch.rand(1).item()),
}


@pytest.fixture(autouse=True)
def _restore_generators():
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(state)


@pytest.mark.parametrize("library", GENERATORS)
def test_a_seed_gives_its_own_numbers_in_the_build_and_after_it(client, library):
    seed, draw = GENERATORS[library]
    for number, version in [(0, 1), (0, 1), (1, 2), (1, 2)]:
        seed(number)
        expected = [draw(), draw(), draw()]
        seed(number)
        assert [
            client.get_or_create("a", draw),
            client.get_or_create("b", draw),
            draw(),
        ] == expected
        assert client.info("a").version == client.info("b").version == version


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, None])
@pytest.mark.parametrize("library", GENERATORS)
def test_asking_again_gives_the_same_until_there_is_another_seed(client, library, number):
    seed, draw = GENERATORS[library]
    if library == "torch" and number is None:
        torch.seed()
    else:
        seed(number)
    first = client.get_or_create("w", draw)
    for _ in range(2):
        for _ in range(1000):
            draw()
        assert client.get_or_create("w", draw) == first
    seed(1)
    draw()
    assert client.get_or_create("w", draw) != first


@pytest.mark.slow
def test_jobs_with_no_seed_share_the_first_draw(daemon, run):
    code = """
        import random, numpy, torch
        def draw():
            return [random.random(), float(numpy.random.rand()), torch.rand(1).item()]
        say(shmtensor.connect().get_or_create("w", draw), "|", draw())
    """
    first, second = (run(daemon, code).finish().split("|") for _ in range(2))
    assert first[0] == second[0]
    assert set(first[1].split()).isdisjoint(second[1].split())


def test_a_seed_does_not_count_for_a_build_that_draws_nothing(client):
    for number in range(2):
        torch.manual_seed(number)
        client.get_or_create("w", lambda: torch.ones(1))
    assert client.info("w").version == 1


def fresh():
    return torch.nn.Linear(4, 4)


def loaded():
    model = fresh()
    model.load_state_dict({"weight": torch.ones(4, 4), "bias": torch.ones(4)})
    return model


@pytest.mark.slow
@pytest.mark.parametrize("skeleton", [None, fresh])
@pytest.mark.parametrize(("build", "versions"), [(fresh, 2), (loaded, 1)])
def test_models_of_other_seeds_are_shared_only_if_equal(client, build, versions, skeleton):
    for number in (0, 0, 1, 1):
        torch.manual_seed(number)
        expected = (build().weight.tolist(), torch.rand(1))
        torch.manual_seed(number)
        model = client.get_or_create_module("w", build, skeleton=skeleton)
        assert (model.weight.tolist(), torch.rand(1)) == expected
        assert unshared(model) == []
    assert client.info("w").version == versions


@pytest.mark.slow
@pytest.mark.parametrize("number", [2**52, 2**63 + 5, -1])
def test_a_large_seed_is_a_seed(client, number):
    seed, draw = GENERATORS["torch"]
    for each, version in [(number, 1), (number, 1), (number + 1, 2)]:
        seed(each)
        expected = [draw(), draw()]
        seed(each)
        assert [client.get_or_create("w", draw), draw()] == expected
        assert client.info("w").version == version


def test_a_build_that_draws_on_a_seeded_gpu_is_run_each_time(client, monkeypatch):
    gpu = types.SimpleNamespace(offset=0, get_offset=lambda: gpu.offset, initial_seed=lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (gpu,))

    def draw():
        torch.cuda.default_generators[0].offset += 4
        return torch.cuda.default_generators[0].offset

    for version in (1, 2):
        gpu.offset = 0
        assert client.get_or_create("w", draw) == gpu.offset == 4
        assert client.get_or_create("fixed", lambda: 7) == 7
        assert (client.info("w").version, client.info("fixed").version) == (version, 1)


def test_autocast_counts(client):
    def build():
        return torch.ones(2, 2) @ torch.ones(2, 2)

    assert client.get_or_create("w", build).dtype == torch.float32
    with torch.autocast("cpu"):
        assert client.get_or_create("w", build).dtype == torch.bfloat16
