"""Our DataLoader beside torch's, a CachedDataset beside none, and a SharedList beside a list."""

import itertools
import multiprocessing
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets  # type: ignore[import-untyped]
import numpy as np
import psutil
import torch
import torch.utils.data
from PIL import Image, ImageFilter

import shmtensor
from benchmarks.measure import private_daemon, race, report, report_pair
from shmtensor._units import MIB
from shmtensor.data import CachedDataset, DataLoader, SharedList


class Endless(torch.utils.data.Dataset[Any]):
    def __init__(self, sample: Callable[[], Any]) -> None:
        self.sample = sample

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> Any:
        return self.sample()


def decode(compressed: bytes) -> tuple[torch.Tensor, int]:
    """Inflate an image, as a PNG reader does, and normalise it."""
    pixels = np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(224, 224, 3)
    return torch.from_numpy((pixels.transpose(2, 0, 1).astype(np.float32, order="C") - 128) / 64), 0


def compare(
    client: shmtensor.Client,
    what: str,
    sample: Callable[[], Any],
    size: int,
    count: int,
    target: str,
) -> None:
    def take(batches: Iterator[Any]) -> None:
        for _ in itertools.islice(batches, count):
            pass

    # A turn is long beside the 4 batches that a loader prefetches during the other's.
    loaders = {
        "torch": torch.utils.data.DataLoader(Endless(sample), size, num_workers=2),
        "ours": DataLoader(Endless(sample), size, num_workers=2, client=client),
    }
    turns = {name: partial(take, iter(loader)) for name, loader in loaders.items()}
    times = race(turns, rounds=5, between=lambda: time.sleep(0.3))
    report_pair(f"a batch of {what}", times, target, count)
    for name, seconds in times.items():
        report(f"    {name}, batches per second", [count / each for each in seconds])


def run_epoch(loader: Any) -> None:
    for _ in loader:
        pass


def stack_tokens(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """As transformers' default collator does."""
    return {key: torch.as_tensor([row[key] for row in rows]) for key in rows[0]}


def cold_tokens(client: shmtensor.Client, length: int, form: str | None) -> None:
    """Such rows are so cheap to read that a cache can only cost. It must not cost much."""
    ids = np.random.default_rng(0).integers(0, 30_000, (4096, length))
    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids), "label": ids[:, 0] % 2}
    rows = datasets.Dataset.from_dict({key: each.tolist() for key, each in columns.items()})
    rows.set_format(form)
    collate = torch.utils.data.default_collate if form else stack_tokens

    def epoch(dataset: Any) -> None:
        run_epoch(torch.utils.data.DataLoader(dataset, 64, shuffle=True, collate_fn=collate))

    def cold() -> None:
        epoch(CachedDataset(rows, "tokens", max_bytes="1GiB", client=client))

    def forget() -> None:
        if client.list("tokens"):
            client.delete("tokens")

    times = race({"cold": cold, "uncached": partial(epoch, rows)}, rounds=5, between=forget)
    report_pair(f"an epoch of {length} tokens as {form or 'lists'}", times, "<= 2")


class Jpegs(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Files of ImageNet's usual size, 500 by 375, each decoded and resized to 224 by 224."""

    def __init__(self, folder: Path, count: int) -> None:
        self.paths = [folder / f"{number}.jpg" for number in range(count)]
        noise = np.random.default_rng(0)
        for path in self.paths[:64]:
            image = Image.fromarray(noise.integers(0, 256, (375, 500, 3), np.uint8))
            image.filter(ImageFilter.SMOOTH).save(path, quality=90)
        for source, path in zip(self.paths, self.paths[64:], strict=False):
            shutil.copyfile(source, path)  # far quicker than encoding

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index]) as image:
            resized = image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1), index % 10


def warm_jpegs(client: shmtensor.Client) -> None:
    """Each hit checks the file that its sample came from."""
    with tempfile.TemporaryDirectory() as folder:
        jpegs = Jpegs(Path(folder), 2560)
        cached = CachedDataset(jpegs, "jpegs", max_bytes="1GiB", client=client)
        options: Any = {"batch_size": 64, "shuffle": True, "num_workers": 2}
        loaders = {
            "uncached": torch.utils.data.DataLoader(jpegs, **options),
            "warm": DataLoader(cached, **options, client=client),
        }
        times = race({name: partial(run_epoch, each) for name, each in loaders.items()}, 3)
    report_pair("an epoch of JPEGs", times, ">= 10")
    client.delete("jpegs")


def read_three_times(records: Sequence[Any], results: Any) -> None:
    before = psutil.Process().memory_full_info().uss
    for _ in range(3):
        for index in range(len(records)):
            assert records[index]["label"] == index
    results.put(psutil.Process().memory_full_info().uss - before)


def growth(records: Sequence[Any], method: str) -> list[float]:
    """The private MiB that each of 4 workers gains."""
    context: Any = multiprocessing.get_context(method)
    results = context.Queue()
    workers = [context.Process(target=read_three_times, args=(records, results)) for _ in range(4)]
    for worker in workers:
        worker.start()
    gains = [results.get() / MIB for _ in workers]
    for worker in workers:
        worker.join()
    return gains


def main() -> None:
    torch.set_num_threads(1)
    fields = {f"field{n}": torch.rand(16) for n in range(20)}
    image = torch.rand(3, 224, 224)
    tiny = torch.rand(4)
    compressed = zlib.compress(
        np.random.default_rng(0).integers(0, 32, 224 * 224 * 3, np.uint8).data
    )
    with private_daemon() as client:
        compare(client, "64x3x224x224 float32", lambda: (image, 0), 64, 100, ">= 8")
        compare(client, "64 dicts of 20 small tensors", lambda: fields, 64, 200, ">= 10")
        compare(client, "one tensor of 4 floats", lambda: tiny, 1, 2000, ">= 1")
        compare(client, "one string", lambda: "text", 1, 4000, "")
        compare(client, "64 images, each inflated", partial(decode, compressed), 64, 40, "")
        for length, form in itertools.product((128, 512), (None, "torch")):
            cold_tokens(client, length, form)
        warm_jpegs(client)

        records = [{"path": f"images/{n}.jpg", "label": n, "box": [n, 1.5]} for n in range(500_000)]
        report("private MiB per worker, Python list, fork", growth(records, "fork"))
        shared = SharedList(records, client=client)
        del records
        list(shared[:: 4096 // 64])  # pages that one process alone has mapped count as private
        for method in ("fork", "spawn", "forkserver"):
            report(f"private MiB per worker, SharedList, {method}", growth(shared, method), "<= 10")


if __name__ == "__main__":
    main()
