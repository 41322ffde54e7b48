"""`SharedList`."""

import collections
import json
import multiprocessing
import pickle
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shmtensor import InvalidRequestError, NotFoundError, OutOfSpaceError
from shmtensor.data import SharedList
from tests.harness import MIB, PATIENCE, START_METHODS, mapped_file, wait_until
from tests.library.data.reader import three_epochs

hashables = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.complex_numbers()
    | st.text(st.characters(exclude_categories=()))
    | st.binary()
    | st.sampled_from([Path("/a/\udcff"), PurePosixPath("b"), np.float32(1.5), np.str_("é")]),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=4,
)
values = st.recursive(
    hashables,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(hashables, inner),
    max_leaves=10,
)


@pytest.mark.slow
@given(st.lists(values, max_size=5))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_records_keep_their_types(client, items):
    assert repr(list(SharedList(iter(items), client=client))) == repr(items)


def test_it_is_an_immutable_sequence(client):
    shared = SharedList(range(5), client=client)
    assert isinstance(shared, collections.abc.Sequence)
    assert (len(shared), shared[-1], shared[np.int8(1)], shared[torch.tensor(2)]) == (5, 4, 1, 2)
    assert (shared[::-2], list(reversed(shared)), shared.index(3)) == (
        [4, 2, 0],
        [4, 3, 2, 1, 0],
        3,
    )
    for index in (5, -6):
        with pytest.raises(IndexError, match="for 5 records"):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = 1


@pytest.mark.both_strategies
def test_ragged_tensors_and_arrays_are_not_copied_on_access(client):
    tensors = [
        torch.arange(6).view(2, 3).t(),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.arange(9)[4::9],
        torch.rand(3 * MIB),
        torch.empty(0, 2),
    ]
    arrays = [np.arange(6).reshape(2, 3).T, np.array(2.5), np.array(["é"]), np.zeros((0, 2))]
    shared = SharedList([{"pad": "x", "value": v} for v in tensors + arrays], client=client)
    for record, expected in zip(shared, tensors + arrays, strict=True):
        got = record["value"]
        assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
        assert (got == expected).all()
        assert 0 in got.shape or "shmtensor" in mapped_file(got)
    assert shared[4]["value"].data_ptr() == shared[4]["value"].data_ptr()


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1}, "set"),
        (bytearray(1), "bytearray"),
        (np.array([None]), "object"),
    ],
)
def test_other_objects_are_refused_by_name_unless_there_is_a_codec(daemon, client, value, cause):
    items = [0, {"a": [1, value]}]
    with pytest.raises(InvalidRequestError, match=rf"items\[1\]\['a'\]\[1\]: .*{cause}.*codec"):
        SharedList(items, client=client)
    daemon.wait_until_empty()
    shared = SharedList(items, name="coded", client=client, codec=pickle)
    assert repr(list(pickle.loads(pickle.dumps(shared)))) == repr(items)
    with pytest.raises(InvalidRequestError, match="needs the codec"):
        SharedList.get_or_create("coded", list, client=client)[1]


def test_a_codec_may_give_text(client):
    assert SharedList([collections.OrderedDict(a=1)], client=client, codec=json)[0] == {"a": 1}


@pytest.mark.slow
def test_an_unnamed_list_goes_with_its_last_holder(daemon, client):
    shared = SharedList((str(n) for n in range(100_000)), client=client)
    packed = pickle.dumps(shared)
    del shared
    assert len(packed) < 1000
    assert (client.list(), [entry.state for entry in client.list(all=True)]) == ([], ["unnamed"])
    assert pickle.loads(packed)[99_999] == "99999"
    daemon.wait_until_empty()


def test_a_failed_build_leaves_nothing(start_daemon):
    daemon = start_daemon("--max-bytes", "10MiB")
    with pytest.raises(OutOfSpaceError, match="of 10.0 MiB in use"):  # noqa: RUF043
        SharedList((bytes(MIB) for _ in range(20)), client=daemon.connect())
    with pytest.raises(ZeroDivisionError):
        SharedList((bytes(MIB // n) for n in (1, 1, 1, 1, 1, 0)), client=daemon.connect())
    daemon.wait_until_empty()


def test_unrelated_jobs_build_it_once_per_fingerprint_without_holding_it(daemon, client, run):
    code = """
        import tracemalloc
        def build():
            tracemalloc.start()
            yield from (bytes(1 << 16) for _ in range(1000))
            say("built", tracemalloc.get_traced_memory()[1] < 12 << 20)
        client.info("go", wait=None)
        shared = shmtensor.data.SharedList.get_or_create("list", build, fingerprint="v1")
        say(len(shared), "torch" in sys.modules)
    """
    jobs = [run(daemon, code) for _ in range(3)]
    wait_until(lambda: client.stats().num_connections == 4)
    client.put("go", None)
    assert sorted(job.finish() for job in jobs) == ["1000 False"] * 2 + ["built True\n1000 False"]
    rebuilt = SharedList.get_or_create("list", lambda: "ab", fingerprint="v2", client=client)
    assert (list(rebuilt), rebuilt.entry.version) == (["a", "b"], 2)
    with pytest.raises(InvalidRequestError, match="not a SharedList"):
        SharedList.get_or_create("go", list, client=client)


@pytest.mark.slow
def test_workers_reading_500_000_dicts_do_not_grow(client):
    count = 500_000
    shared = SharedList(({"path": f"{n}.jpg", "label": n} for n in range(count)), client=client)
    for context in map(multiprocessing.get_context, START_METHODS):
        results = context.Queue()
        workers = [
            context.Process(target=three_epochs, args=(shared, n, results)) for n in range(4)
        ]
        for worker in workers:
            worker.start()
        growth, totals = zip(*(results.get(timeout=PATIENCE) for _ in workers), strict=True)
        for worker in workers:
            worker.join()
        assert sum(totals) == 3 * sum(range(count))
        assert max(growth) < 10 * 1024


def test_named_tuples_encodings_and_tensordicts_need_no_codec(client):
    from tensordict import TensorDict
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    encoding = PreTrainedTokenizerFast(tokenizer_object=words)("b a b", return_tensors="pt")
    steps = TensorDict({"x": torch.ones(2, 3), "inner": {"y": torch.zeros(2)}}, [2])
    point, got_encoding, got_steps = SharedList([Point(1, 2), encoding, steps], client=client)
    assert (point._fields, point) == (Point._fields, (1, 2))
    assert type(got_encoding) is type(encoding)
    assert got_encoding.word_ids() == [0, 1, 2]
    assert got_encoding.input_ids.tolist() == [[1, 0, 1]]
    assert got_steps.batch_size == (2,)
    assert (got_steps == steps).all()


def test_a_codec_takes_only_a_views_own_values(client):
    rows = torch.randn(200, 1024)
    shared = SharedList([Point(row, 1) for row in rows], codec=pickle, client=client)
    assert shared.entry.nbytes < 1.2 * rows.nbytes
    assert type(shared[7]) is Point
    assert torch.equal(shared[7][0], rows[7])
    assert pickle.loads(pickle.dumps(rows[1])).storage_offset() == 1024


@pytest.mark.slow
def test_a_plain_pickle_keeps_the_list_only_for_a_moment(daemon, client):
    pickled = pickle.dumps(SharedList([1, 2], client=client))
    assert [*pickle.loads(pickled)] == [1, 2]
    daemon.wait_until_empty()
    with pytest.raises(NotFoundError, match="only a handle"):
        pickle.loads(pickled)


@pytest.mark.parametrize("protocol", [2, pickle.DEFAULT_PROTOCOL])
def test_torch_save_writes_the_records(daemon, client, tmp_path, protocol):
    saved = {"data": SharedList([torch.arange(3), "a"], client=client)}
    torch.save(saved, tmp_path / "list.pt", pickle_protocol=protocol)
    del saved
    daemon.wait_until_empty()
    first, second = torch.load(tmp_path / "list.pt", weights_only=False)["data"]
    assert (first.tolist(), second) == ([0, 1, 2], "a")
