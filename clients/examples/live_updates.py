"""A trainer publishes new weights after every step, while 4 threaded workers answer requests.

    python clients/examples/live_updates.py --steps 100

The trainer tunes two layers and leaves the rest, so each update copies only those. It stamps each
version with its answer to one question, by which a worker can tell a mix of two versions. At the
end it deploys a bad version, waits for the workers to serve it, and rolls it back.
"""

import argparse
import multiprocessing
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Barrier, Event

import torch
from torch import nn

import shmtensor

NAME = "examples/live"
WIDTH = 256
QUESTION = torch.linspace(-1, 1, WIDTH)


def make_model() -> nn.Sequential:
    blocks = [each for _ in range(8) for each in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))]
    return nn.Sequential(*blocks, nn.Linear(WIDTH, 1))


def answer(model: nn.Module) -> float:
    with torch.inference_mode():
        return float(model(QUESTION))


def make_skeleton() -> nn.Sequential:
    with shmtensor.empty_parameters():
        return make_model()


def serve(number: int, ready: Barrier, done: Event) -> None:
    """A worker: answer from two threads, and check each answer against its version's stamp."""
    torch.set_num_threads(1)
    # Only the follower holds the model, so new requests need not wait for those on an old version.
    follower = shmtensor.connect(label=f"worker {number}").follow_module(NAME, make_skeleton())
    versions: set[int] = set()

    def take_requests() -> Counter[str]:
        outcomes: Counter[str] = Counter()
        is_last = False
        while not is_last and outcomes["failed"] < 100:
            is_last = done.is_set()
            try:
                with follower.current() as (model, entry):
                    error = abs(answer(model) - entry.metadata["answer"])
            except Exception:
                outcomes["failed"] += 1
                continue
            outcomes["whole" if error < 1e-5 else "mixed"] += 1
            versions.add(entry.version)
        return outcomes

    ready.wait()
    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(take_requests) for _ in range(2)]
    total = sum((thread.result() for thread in threads), Counter[str]())
    print(
        f"worker {number}: {total.total()} requests on {len(versions)} versions, "
        f"up to {max(versions)}; {total['failed']} failed, {total['mixed']} mixed\n",
        end="",
    )
    raise SystemExit(total["whole"] < total.total())


def train(client: shmtensor.Client, model: nn.Sequential, steps: int) -> None:
    """Tune the first and the last layer, and publish a version after each step."""
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key.startswith(("0.", "16.")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    for _ in range(steps):
        model.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        client.update(NAME, model, metadata={"answer": answer(model)})


def loss_of(model: nn.Module) -> torch.Tensor:
    inputs = torch.randn(64, WIDTH)
    return nn.functional.mse_loss(model(inputs)[:, 0], inputs[:, 0])


def gate() -> None:
    """Returns once every worker serves the current version, and raises if one cannot."""
    command = ["shmtensor_ctl", "wait", NAME, "--followers", "--timeout", "60"]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)


def deploy_a_bad_version(client: shmtensor.Client, model: nn.Sequential) -> None:
    """Publish a broken model, find by its loss that it is bad, and roll it back."""
    good = client.info(NAME).version
    nn.init.constant_(model.get_parameter("16.bias"), 100)  # as if training had diverged
    deployed = client.update(NAME, model, metadata={"answer": answer(model)})
    gate()
    loss = loss_of(client.bind(NAME, make_model())).item()
    if loss > 10:
        print(f"version {deployed.version} is bad, with a loss of {loss:.0f}", flush=True)
        restored = client.rollback(NAME)
        gate()
        print(f"every worker serves version {restored.version}, a rollback to {good}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    client = shmtensor.connect(label="trainer")
    model = make_model()
    client.put_module(NAME, model, keep=1, metadata={"answer": answer(model)})
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    ready = context.Barrier(arguments.workers + 1)
    done = context.Event()
    workers = [
        context.Process(target=serve, args=(number, ready, done), daemon=True)
        for number in range(arguments.workers)
    ]
    try:
        for worker in workers:
            worker.start()
        ready.wait(timeout=300)
        train(client, model, max(arguments.steps, 1))
        deploy_a_bad_version(client, model)
        done.set()
        for worker in workers:
            worker.join()
    finally:
        client.delete(NAME)
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
