"""A program below `shmtensor-ctl run` sees the same bits as it does without."""

import json

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.harness import ROOT
from tests.library.run.sequences import SHAPES

EXAMPLES = 40
PROGRAM = f"""
    sys.path.append({str(ROOT)!r})
    from tests.library.run import sequences
    sequences.main()
"""
MODELS = st.integers(0, 1)


def step(name, *ways):
    return st.tuples(st.just(name), MODELS, st.sampled_from(ways))


SERVING = step("serve", "no_grad", "inference_mode", "enable_grad")
STEPS = st.one_of(
    SERVING,
    step("switch", "eval", "train", "freeze", "thaw"),
    step("train", "sgd", "foreach", "fused", "forward", "backward"),
    step("cast", "float", "double", "bfloat16", "cpu", "share_memory"),
    step("copy", "deep", "shallow", "pickle", "layer", "values", "assign"),
    step("edit", "all", "element", "init", "data", "parameter", "numpy", "address", "grow"),
    step("alias", "row", "state", "numpy", "dlpack", "storage"),
    st.tuples(st.sampled_from(["write_to_aliases", "freeze_objects"]), MODELS),
    step("save", "state", "whole", "safetensors"),
    step("load", "copied", "assigned", "mapped", "whole"),
    step("replace", 0, 1),
)
FORKS = st.tuples(st.just("fork"), MODELS, st.lists(STEPS, max_size=2), st.lists(STEPS, max_size=4))
FEW_STEPS = st.lists(STEPS, max_size=4)
# Serving is what gets a model shared, so every round has some.
ROUNDS = st.tuples(FEW_STEPS, SERVING, FEW_STEPS, st.lists(FORKS, max_size=1))
SEQUENCES = st.lists(ROUNDS, min_size=1, max_size=3).map(
    lambda rounds: [
        each for before, serve, after, forks in rounds for each in (*before, serve, *after, *forks)
    ]
)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_any_sequence_of_steps_gives_the_same_bits(daemon, unedited, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # so that both list a set in the same order
    plain = unedited(PROGRAM, flags=None)
    below_run = unedited(PROGRAM)
    was_shared = []

    # Shrinking would take minutes.
    @settings(max_examples=EXAMPLES, phases=[Phase.explicit, Phase.generate])
    @given(st.sampled_from(SHAPES), SEQUENCES)
    @example("tied", [("serve", 0, "no_grad"), ("save", 0, "safetensors")])  # refused, with a set
    def compare(shape, steps):
        for program in (plain, below_run):
            print(json.dumps([shape, steps]), file=program.process.stdin, flush=True)
        expected, _ = plain.hear()
        seen, shared_steps = below_run.hear()
        for ours, theirs in zip(seen, expected, strict=True):
            assert ours["result"] == theirs["result"], ours["step"]
            assert ours["state"] == theirs["state"], ours["step"]
        was_shared.append(shared_steps > 0)

    compare()
    assert sum(was_shared) > len(was_shared) / 2
    plain.finish()
    below_run.finish()
    daemon.wait_until_empty()


@pytest.mark.slow
def test_a_recurrent_layer_is_pickled_with_plain_tables(unedited):
    program = unedited("""
        say([type(each.__getstate__()["_parameters"]).__name__ for each in (net(), nn.GRU(2, 2))])
    """)
    plain, recurrent = program.hear()
    assert recurrent == plain
