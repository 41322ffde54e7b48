"""Train a classifier on data that every worker, and every job on the machine, shares.

    python clients/examples/training.py --rows 50000 --workers 2

The records are a SharedList, and the feature matrix is one NumPy array held through a Lease.
A CachedDataset keeps each sample once it has been decoded, so only the first epoch decodes. A
second run finds everything in place. `shmtensor-ctl list` shows the three entries.
The data is synthetic.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

import shmtensor
from shmtensor.data import CachedDataset, DataLoader, SharedList

WIDTH = 256
CLASSES = 10
AN_HOUR = 3600  # the daemon deletes the data once no job has held it for this long


def make_features(rows: int) -> Any:
    print("building the features")
    random = np.random.default_rng(0)
    centres = random.standard_normal((CLASSES, WIDTH), np.float32) / 4
    features = random.standard_normal((rows, WIDTH), np.float32)
    for label, centre in enumerate(centres):
        features[label::CLASSES] += centre
    return features


def make_records(rows: int) -> Iterator[dict[str, Any]]:
    print("building the records")
    return ({"id": f"sample-{row}", "row": row, "label": row % CLASSES} for row in range(rows))


def decode(row: Any) -> Any:
    """The costly step, which in a real dataset decodes a JPEG. Here it clips a row's outliers."""
    return np.clip(row, *np.percentile(row, [1, 99])).astype(np.float32)


class Rows(Dataset[tuple[Any, int]]):
    """A dataset whose records and features are in shared memory.

    Its pickle only refers to that memory and takes a few hundred bytes, so starting a worker costs
    as little under spawn and forkserver as under fork.
    """

    def __init__(self, client: shmtensor.Client, rows: int) -> None:
        self.records = SharedList.get_or_create(
            f"example/records/{rows}", lambda: make_records(rows), client=client, idle_ttl=AN_HOUR
        )
        name = f"example/features/{rows}"
        client.get_or_create(name, lambda: make_features(rows), idle_ttl=AN_HOUR)
        # Keep the lease and not the array: pickling an array for a worker would copy all its bytes.
        self.features = client.lease(name, framework="numpy")

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        record = self.records[index]
        return decode(self.features.tensors[record["row"]]), record["label"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start-method", choices=["fork", "spawn", "forkserver"])
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    client = shmtensor.connect(label="training example")
    name = f"example/decoded/{arguments.rows}"
    samples = Rows(client, arguments.rows)
    dataset = CachedDataset(samples, name, max_bytes="1GiB", idle_ttl=AN_HOUR, client=client)
    loader: DataLoader[Any] = DataLoader(
        dataset,
        batch_size=256,
        shuffle=True,
        num_workers=arguments.workers,
        persistent_workers=arguments.workers > 0,
        multiprocessing_context=arguments.start_method,
        client=client,
    )
    model = torch.nn.Linear(WIDTH, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(1, arguments.epochs + 1):
        correct = 0
        began = time.monotonic()
        before = client.info(name).misses or 0
        for features, labels in loader:
            logits = model(features)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            correct += int((logits.argmax(1) == labels).sum())
        seconds = time.monotonic() - began
        decoded = (client.info(name).misses or 0) - before
        accuracy = correct / arguments.rows
        print(f"epoch {epoch}: {seconds:.1f} s, {decoded} decoded, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
