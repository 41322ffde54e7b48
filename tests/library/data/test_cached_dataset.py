"""What a CachedDataset gives. Which cache it finds is in test_cached_dataset_identity.py."""

import datetime
import gc
import os
import pickle
import random
import warnings

import datasets
import numpy as np
import pytest
import torch
import torch.utils.data
from PIL import Image, ImageSequence, PngImagePlugin
from torch.utils.data import ConcatDataset, Subset

from shmtensor import InvalidRequestError
from shmtensor._units import KIB, MIB
from shmtensor.data import CachedDataset, DataLoader
from tests.harness import START_METHODS

CHECKS = 12  # the most samples that a job reads only to check them


@pytest.fixture
def wrap(client):
    def wrap(dataset, **options):
        return CachedDataset(dataset, "d", **{"max_bytes": "16MiB"} | options, client=client)

    return wrap


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """How often a `Logged` has been read, by any process."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reads.log").touch()
    return lambda: len((tmp_path / "reads.log").read_text())


class Logged(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __init__(self, count=200, nbytes=64):
        self.count = count
        self.nbytes = nbytes
        self.epoch = 0
        self.stem = os.path.abspath("reads")

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.stem + ".log", "a") as file:
            file.write(".")
        number = range(self.count)[index]
        return torch.full((self.nbytes,), number % 100, dtype=torch.uint8), number + self.epoch


class Computed:
    def __init__(self, function, count=100):
        self.function = function
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(range(self.count)[index])


def double_in_place(sample):
    return sample[0].mul_(2), sample[1]


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in START_METHODS[1:])]
)
def test_workers_read_each_sample_once_and_follow_the_epoch(client, wrap, reads, method):
    workers = {"num_workers": 1, "multiprocessing_context": method}
    dataset = wrap(Logged(), transform=double_in_place)
    for loader, options in ((torch.utils.data.DataLoader, {}), (DataLoader, {"client": client})):
        batches = [*loader(dataset, 20, shuffle=True, **workers, **options)]
        assert len(batches) == 10
        assert all(torch.equal(x[:, 0], 2 * (y % 100)) for x, y in batches)
        assert 200 <= reads() <= 200 + CHECKS + 3
    assert (dataset[-1][1], dataset.classes, len(dataset.cache)) == (199, ("cat", "dog"), 201)
    dataset.dataset.set_epoch(1)
    labels = torch.cat([y for _, y in torch.utils.data.DataLoader(dataset, 50, **workers)])
    assert labels.tolist() == [*range(1, 201)]


def test_later_workers_do_not_repeat_the_checks(wrap, reads):
    list(wrap(Logged()))
    loader = torch.utils.data.DataLoader(wrap(Logged()), 20, num_workers=1)
    counts = [reads()]
    for _ in range(2):
        list(loader)
        counts.append(reads())
    assert counts[0] < counts[1] == counts[2] <= counts[0] + CHECKS


def test_a_stream_is_refused(wrap):
    with pytest.raises(InvalidRequestError, match="map-style"):
        wrap(iter([3]))


def with_generator(generator, method):
    return lambda index: float(getattr(generator, method)()) if index == 77 else index


def torch_draws(generator):
    return lambda index: float(torch.rand((), generator=generator)) if index == 77 else index


def reads_on():
    numbers = iter(range(1000))
    return lambda index: next(numbers)


RANDOM = {
    "random": lambda index: random.random() < 1e-9 if index == 77 else index,
    "numpy": lambda index: np.random.rand() if index == 77 else index,
    "torch": torch_draws(None),
    "own random": with_generator(random.Random(0), "random"),
    "own numpy": with_generator(np.random.default_rng(0), "random"),
    "own legacy numpy": with_generator(np.random.RandomState(0), "rand"),
    "own torch": torch_draws(torch.Generator()),
    "system": with_generator(random.SystemRandom(), "random"),
    "unseeded": lambda index: np.random.default_rng().random() if index == 77 else index,
    "urandom": lambda index: os.urandom(8) if index == 77 else index,
    "stateful": reads_on(),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_random_samples_are_refused(wrap, kind):
    dataset = wrap(Computed(RANDOM[kind]), fingerprint="v1")
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="transform="):
            list(dataset)
    assert 77 not in dataset.cache


def reseeds(index):
    np.random.seed(index)
    return np.random.rand()


@pytest.mark.parametrize("function", [lambda n: np.random.default_rng(n).random(), reseeds])
def test_a_generator_that_is_seeded_from_the_index_is_fine(wrap, function):
    dataset = wrap(Computed(function), transform=lambda sample: (sample, random.random()))
    for _ in range(2):
        assert [sample for sample, _ in dataset] == [*map(function, range(100))]
    assert len(dataset.cache) == 100


class Step:
    __slots__ = ("size",)


SHIFT = 0


class Tunable:
    offset = 0

    def __init__(self, count=50):
        self.steps = [Step()]
        self.steps[0].size = 1
        self.options = {"scale": 1}
        self.order = list(range(count))
        self.array = np.zeros(count)
        self.tensor = torch.zeros(count)

    def reverse(self):
        self.order.reverse()

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        number = self.order[index] * self.options["scale"] * self.steps[0].size
        return number + self.offset + SHIFT + self.array[index] + float(self.tensor[index])


CHANGES = [
    "cached.offset = 5",
    "inner.offset = 5",
    "Tunable.offset = 5",
    "globals()['SHIFT'] = 5",
    "cached.steps[0].size = 2",
    "inner.options['scale'] = 3",
    "inner.order[31] = 0",
    "inner.order.pop()",
    "cached.reverse()",
    "inner.array[31] = 9",
    "inner.tensor[31] = 9",
    "inner.array = np.ones(50)",
    "cached.dataset = inner = Tunable(7)",
]


@pytest.mark.parametrize("fingerprint", [None, "v1"])
def test_a_change_takes_effect(wrap, monkeypatch, fingerprint):
    for change in CHANGES:
        monkeypatch.setattr(Tunable, "offset", 0)
        monkeypatch.setitem(globals(), "SHIFT", 0)
        cached = wrap(Tunable(), fingerprint=fingerprint)
        before = list(cached)
        exec(change, globals(), {"cached": cached, "inner": cached.dataset})
        assert before != list(cached) == list(cached.dataset), change


def test_a_change_to_a_long_list_takes_effect(wrap):
    cached = wrap(Tunable(300_000), fingerprint="v1")
    assert [cached[7], cached[8]] == [7, 8]
    cached.dataset.reverse()
    assert cached[7] == 299_992
    cached.dataset.order[7] = -1
    assert cached[7] == -1


def test_a_corrected_record_takes_effect(wrap):
    records = [{"label": 0, "boxes": [1, 2]} for _ in range(1000)]
    cached = wrap(records)
    for index in (700, 900):
        assert cached[index]["label"] == 0
        records[index]["label"] = 1
        assert cached[index]["label"] == 1
        records[index]["boxes"].pop()
        assert cached[index]["boxes"] == [1]


def test_going_back_to_an_epoch_finds_it_warm(wrap, reads):
    dataset = wrap(Logged())
    for epoch in (0, 1):
        dataset.set_epoch(epoch)
        assert [label for _, label in dataset] == [*range(epoch, 200 + epoch)]
    for epoch in (0, 1):
        before = reads()
        dataset.set_epoch(epoch)
        assert [label for _, label in dataset] == [*range(epoch, 200 + epoch)]
        assert reads() - before <= CHECKS


def test_it_takes_the_indices_that_the_dataset_takes(wrap):
    table = torch.arange(24).reshape(6, 4)
    cached = wrap(table, transform=lambda sample: sample.add_(0))
    indices = [-1, np.int8(2), torch.tensor(3), slice(1, 4), [4, 0], (1, 2), (1, slice(2)), None]
    for index in 2 * [*indices, torch.tensor([3]), np.array([1, 1]), True]:
        assert torch.equal(cached[index], table[index]), index
    for index in (6, -7):
        with pytest.raises(IndexError):
            cached[index]
    keyed = {"a": 1, -1: 2, (1, "b"): 3, b"a": 4, 0: 5, "(1, 'b')": 6}
    cached = wrap(keyed)
    assert [cached[key] for key in 2 * [*keyed]] == 2 * [*keyed.values()]
    with pytest.raises(KeyError):
        cached["z"]
    assert wrap([1, 2, 3], transform=str)[1:] == ["2", "3"]


def test_views_give_their_own_samples(wrap):
    letters = list("abcdef")
    both = ConcatDataset([Subset(letters, torch.tensor([5, 1])), range(3), letters])
    for view in (both, Subset(both, np.array([10, 0, 3, -1]))):
        cached = wrap(view)
        for _ in range(2):
            assert [cached[index] for index in range(-len(view), len(view))] == 2 * [*view]
            assert cached.__getitems__([3, 0, 3]) == [view[3], view[0], view[3]]
        with pytest.raises(IndexError):
            cached[len(view)]
    view.indices = [1]
    assert list(cached) == ["b"]
    view.dataset = [7, 8]
    assert list(cached) == [8]


class Queried(Computed):
    def __init__(self, function, together=list):
        super().__init__(function, 256)
        self.together = together
        self.queries = []

    def __getitems__(self, indices):
        self.queries.append(indices)
        return self.together([self.function(index) for index in indices])


def test_only_the_misses_of_a_batch_are_read_and_in_one_call(wrap):
    source = Queried(str)
    cached = wrap(Subset(source, range(256)))
    assert cached.__getitems__(range(0, 256, 2)) == [*map(str, range(0, 256, 2))]
    assert cached.__getitems__(range(256)) == [*map(str, range(256))]
    assert [query for query in source.queries if len(query) > CHECKS] == [
        [*range(2, 256, 2)],
        [*range(1, 256, 2)],
    ]


@pytest.mark.parametrize("together", [lambda rows: {"x": rows}, lambda rows: [0] * len(rows)])
def test_a_batch_that_is_not_its_samples_is_refused(wrap, together):
    with pytest.raises(InvalidRequestError, match="collate_fn"):
        wrap(Queried(str, together)).__getitems__([1, 2, 3])


def tokens():
    rows = [list(range(n, n + 20)) for n in range(100)]
    return datasets.Dataset.from_dict({"ids": rows, "label": [n / 2 for n in range(100)]})


def first_id(row):
    return int(row["ids"][0])


def test_a_hugging_face_dataset_gives_its_rows_columns_and_formats(wrap):
    rows = tokens()
    cached = wrap(rows)
    for _ in range(2):
        assert cached.__getitems__(range(100)) == list(rows)
        assert (cached[-1], cached[2:4], cached[[7, 1]]) == (rows[-1], rows[2:4], rows[[7, 1]])
    assert list(cached["label"]) == list(rows["label"])
    cached.set_format("numpy")
    assert type(cached[3]["ids"]) is np.ndarray
    again = wrap(tokens())
    misses = again.cache.stats().misses
    assert list(again) == list(tokens())
    assert again.cache.stats().misses == misses + 1  # the index past the end


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_rows_that_are_stored_by_the_batch_come_back_as_they_were(wrap, form):
    columns = {
        "ids": [list(range(n % 7)) for n in range(200)],
        "grid": [[[n, 0.5], [float("nan"), -0.0]] for n in range(200)],
        "label": [n / 3 for n in range(200)],
        "text": [f"é{n}" for n in range(200)],
    }
    rows = datasets.Dataset.from_dict(columns).with_format(form)
    dataset = wrap(rows)
    list(torch.utils.data.DataLoader(dataset, 20, shuffle=True, num_workers=2, collate_fn=len))
    for _ in range(2):
        assert (len(dataset.cache), 7 in dataset.cache) == (200, True)
        again = wrap(rows)
        assert repr(again.__getitems__(range(200))) == repr(rows.__getitems__(range(200)))
        assert repr(again[7]) == repr(rows[7])
        assert again.cache.stats().hits > 200
        dataset.clear()
        assert len(again.cache) == 0
        again.__getitems__(range(199, -1, -1))


def test_rows_that_are_not_plain_or_do_not_fit_are_still_right(wrap):
    dated = tokens().add_column("when", [datetime.date(2020, 1, 1)] * 100)
    long = datasets.Dataset.from_dict({"ids": [[n] * 2000 for n in range(100)]})
    for rows in (dated, long):
        dataset = wrap(rows, max_bytes="128KiB", codec=pickle)
        for _ in range(2):
            batches = torch.utils.data.DataLoader(dataset, 10, collate_fn=list)
            assert [row for batch in batches for row in batch] == list(rows)
        assert len(dataset.cache) > 0


def test_a_method_that_returns_datasets_keeps_the_transform(wrap):
    cached = wrap(tokens(), transform=first_id, fingerprint="v1")
    assert list(cached.select([5, 3])) == [5, 3]
    assert list(cached.shuffle(seed=1)) == [*map(first_id, tokens().shuffle(seed=1))]
    splits = cached.train_test_split(0.2, shuffle=False)
    assert (list(splits["train"]), list(splits["test"])) == ([*range(80)], [*range(80, 100)])
    with pytest.raises(InvalidRequestError, match="map-style"):
        cached.to_iterable_dataset()
    with pytest.raises(InvalidRequestError, match="is a column"):
        cached["label"]


def frames_of(image):
    frames = ImageSequence.Iterator(image)
    return [
        (each.mode, each.size, each.tobytes(), each.getpalette(), each.info.copy())
        for each in frames
    ]


@pytest.mark.parametrize("codec", [None, pickle])
@pytest.mark.parametrize("suffix", ["tiff", "gif", "png", "webp"])
def test_an_image_keeps_its_frames(wrap, tmp_path, suffix, codec):
    path = tmp_path / f"stack.{suffix}"
    first, *others = [Image.new("RGB", (4, 4), (40 * n, 0, 9)) for n in range(5)]
    first.save(path, save_all=True, append_images=others, duration=[10, 20, 30, 40, 50])
    cached = wrap(Computed(lambda _: Image.open(path), 1), codec=codec)
    real = [frame[:4] for frame in frames_of(Image.open(path))]
    for image in (cached[0], cached[0], pickle.loads(pickle.dumps(cached[0]))):
        assert (image.n_frames, image.tell()) == (5, 0)
        assert [frame[:4] for frame in frames_of(image)] == real
    if suffix == "gif":
        assert [frame[4]["duration"] for frame in frames_of(cached[0])] == [10, 20, 30, 40, 50]


def test_a_frame_that_cannot_be_read_fails_only_where_it_is_sought(wrap, tmp_path):
    first, second = [Image.new("L", (4, 4), shade) for shade in (7, 9)]
    first.save(tmp_path / "a.tiff", save_all=True, append_images=[second])

    def closed(_):
        with Image.open(tmp_path / "a.tiff") as image:
            assert image.n_frames == 2
            image.load()
        return image

    image = wrap(Computed(closed, 1))[0]
    assert image.getpixel((0, 0)) == 7
    image.save(tmp_path / "b.tiff")
    with pytest.raises(OSError, match="frame 1"):
        image.seek(1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_an_image_keeps_its_metadata(wrap, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[0x010F] = "a camera"
    text = PngImagePlugin.PngInfo()
    text.add_itxt("title", "été", "fr")
    Image.new("RGB", (4, 4)).save(path, exif=exif, dpi=(72, 96), pnginfo=text)
    cached = wrap(Computed(lambda _: Image.open(path), 1))
    with Image.open(path) as real:
        real.load()
        for image in (cached[0], cached[0]):
            assert (image.info, image.format, image.filename) == (real.info, real.format, str(path))
            assert image.getexif()[0x010F] == "a camera"


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "P", "RGBA", "I;16"])
def test_a_decoded_image_is_cached(wrap, tmp_path, mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8))
    (noise.convert("L") if mode == "I;16" else noise).convert(mode).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        dataset = wrap([(image, 3)], fingerprint="v1")
        for got, _ in (dataset[0], dataset[0]):
            assert (got.mode, got.tobytes()) == (mode, image.tobytes())
            assert got.getpalette() == image.getpalette()


def test_what_cannot_be_stored_is_refused_by_its_place(wrap):
    image = Image.new("L", (1, 1))
    image.info["odd"] = {1}
    for sample in ({1}, image):
        with pytest.raises(InvalidRequestError, match=r"value\['x'\].*codec"):
            wrap([{"x": sample}])[0]


def test_clear_and_the_options_of_its_life(client, wrap):
    dataset = wrap(range(50), idle_ttl=60, evictable=False)
    assert (list(dataset), len(dataset.cache)) == ([*range(50)], 50)
    assert (client.info("d").idle_ttl, client.info("d").evictable) == (60, False)
    dataset.clear()
    assert (len(dataset.cache), list(dataset)) == (0, [*range(50)])


def test_a_dropped_dataset_lets_go_of_its_cache(daemon, client, wrap):
    gc.disable()
    try:
        assert wrap(Tunable())[1] == 1
        client.delete("d")
        daemon.wait_until_empty()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "loss", [pytest.param("no daemon", marks=pytest.mark.slow), "killed", "quota"]
)
def test_without_the_daemon_or_memory_it_warns_once_and_reads(
    start_daemon, tmp_path, monkeypatch, reads, loss
):
    monkeypatch.setenv("SHMTENSOR_ADDRESS", str(tmp_path / "nothing"))
    daemon = start_daemon("--max-bytes", "8MiB")
    with daemon.connect() as client, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        dataset = CachedDataset(
            Logged(24, MIB), "d", max_bytes="1GiB", client=None if loss == "no daemon" else client
        )
        if loss == "killed":
            daemon.kill()
        for _ in range(2):
            assert [int(dataset[index][0][0]) for index in range(24)] == [*range(24)]
    assert ["cannot fill the cache 'd'" in str(each.message) for each in said] == [True]
    assert reads() <= 48 + 2
    assert loss != "quota" or len(dataset.cache) > 0


@pytest.mark.slow
def test_a_cache_larger_than_the_quota_leaves_room_for_batches(start_daemon):
    with start_daemon("--max-bytes", "32MiB").connect() as client:
        source = torch.utils.data.TensorDataset(torch.ones(200, 256 * KIB, dtype=torch.uint8))
        dataset = CachedDataset(
            source, "d", max_bytes="8GiB", transform=lambda each: each[0].add_(1), client=client
        )
        with pytest.warns(RuntimeWarning, match="nearly used up"):
            assert all((sample == 2).all() for _ in range(2) for sample in dataset)
        assert sum(map(len, DataLoader(dataset, 2, num_workers=1, client=client))) == 200
