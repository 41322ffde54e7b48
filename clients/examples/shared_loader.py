"""One DataLoader feeds three training jobs through a stream, so each batch is prepared only once.

    python clients/examples/shared_loader.py --epochs 3

The jobs try three learning rates on the same task: to name which of four numbers is the largest.
They are unrelated processes, which know only the stream's name. The slowest sets the pace, and one
that dies holds up nobody.
"""

import argparse
import os
import subprocess
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shmtensor

RATES = (0.01, 0.03, 0.1)
CHOICES = 4

Batches = shmtensor.Stream[list[torch.Tensor] | None]  # None says that there are no more


def train(name: str, rate: float) -> None:
    """A job: learn from every batch in the stream."""
    model = nn.Linear(CHOICES, CHOICES)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    scores = []
    with Batches(name).subscribe() as batches:
        for inputs, labels in iter(lambda: batches.get(timeout=120), None):
            logits = model(inputs)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            scores.append((logits.argmax(1) == labels).float().mean().item())
    sys.stdout.write(f"rate {rate}: {len(scores)} batches, accuracy {scores[-1]:.2f}\n")


def feed(epochs: int) -> None:
    """Start the jobs, and put each of the loader's batches once."""
    inputs = torch.randn(8192, CHOICES)
    loader = DataLoader(TensorDataset(inputs, inputs.argmax(1)), batch_size=256, shuffle=True)
    client = shmtensor.connect(label="loader")
    name = f"examples/batches-{os.getpid()}"
    stream = Batches(name, maxsize=4, client=client)
    command = [sys.executable, __file__, "--stream", name, "--rate"]
    jobs = [subprocess.Popen([*command, str(rate)]) for rate in RATES]
    try:
        # A subscriber gets only what is put after it has come, so wait for the jobs.
        while len(client.info(name).subscribers or ()) < sum(job.poll() is None for job in jobs):
            time.sleep(0.05)
        for _ in range(epochs):
            for batch in loader:
                stream.put(batch)
        stream.put(None)
        statuses = [job.wait() for job in jobs]
        if any(statuses):
            sys.exit("a job has failed")
    finally:
        for job in jobs:
            job.kill()
            job.wait()
        client.delete(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stream", help="be one job that reads this stream, and not the loader")
    parser.add_argument("--rate", type=float, default=RATES[0], help="that job's learning rate")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.stream:
        train(arguments.stream, arguments.rate)
    else:
        feed(arguments.epochs)


if __name__ == "__main__":
    main()
