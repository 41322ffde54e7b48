"""Serve a Hugging Face model in bf16 from 8 workers, in three ways, and compare their costs.

    python clients/examples/inference_workers.py --workers 8

The file on disk is fp32, so the page cache has nothing to share. A worker's imports cost more than
a small model does. The standard library's forkserver shares those, and shmtensor the weights.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import shmtensor

PROMPT = "The best way to learn a language is"
# The name of each way, by how it starts a worker.
WAYS = {"spawn": "private loads", "fork": "fork after load", "forkserver": "shmtensor"}
# The forkserver imports these once, for all of its workers.
WORKERS_IMPORTS = [
    "concurrent.futures.process",
    "shmtensor.client",
    "shmtensor.hf",
    "transformers.models.auto.modeling_auto",
]


def load(model_id: str, shared: bool) -> Any:
    """The model in bf16: the machine's one copy if `shared`, and otherwise a private one."""
    import torch
    import transformers

    torch.set_num_threads(1)
    model_class = transformers.AutoModelForCausalLM
    if shared:
        return shmtensor.hf.from_pretrained(model_class, model_id, dtype=torch.bfloat16)
    return model_class.from_pretrained(model_id, dtype=torch.bfloat16)


def serve(model: Any, model_id: str, shared: bool, pipe: Connection) -> None:
    """A worker, which continues each list of tokens that it is sent."""
    gc.freeze()  # or the garbage collector would write to every inherited object, and so copy it
    import torch

    model = model or load(model_id, shared)
    pipe.send("ready")
    while True:
        tokens = pipe.recv()
        answer = model.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)
        pipe.send(answer[0].tolist())


class Worker(NamedTuple):
    """What was measured of one worker."""

    seconds: float  # until it was ready
    answer: list[int]
    memory: int  # of the whole server, once this worker had answered


def memory_of_family() -> int:
    """Anonymous and shared pages of this process and those below it, each page counted once."""
    total = 0
    us = psutil.Process()
    for process in (us, *us.children(recursive=True)):
        rows = map(str.split, Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
        total += sum(int(row[1]) for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))
    return total * 1024


@contextlib.contextmanager
def own_daemon() -> Iterator[None]:
    """Run a daemon below this process, so that its memory is counted with the workers'."""
    with tempfile.TemporaryDirectory() as address:
        os.environ["SHMTENSOR_ADDRESS"] = address
        command = [sys.executable, "-m", "shmtensord"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                shmtensor.connect(timeout=60).close()
                yield
            finally:
                daemon.terminate()


def run_server(
    method: str, model_id: str, imports: list[str], tokens: list[int], count: int
) -> list[Worker]:
    """Start the workers one at a time, and ask each one question."""
    context: Any = multiprocessing.get_context(method)
    context.set_forkserver_preload(imports)
    shared = method == "forkserver"
    workers = []
    with contextlib.ExitStack() as stack:
        if shared:
            stack.enter_context(own_daemon())
        model = load(model_id, shared) if method == "fork" else None
        for _ in range(count):
            began = time.monotonic()
            (pipe, theirs) = context.Pipe()
            process = context.Process(target=serve, args=(model, model_id, shared, theirs))
            process.start()
            stack.enter_context(pipe)
            stack.callback(process.join)
            stack.callback(process.terminate)
            theirs.close()
            pipe.recv()
            seconds = time.monotonic() - began
            pipe.send(tokens)
            workers.append(Worker(seconds, pipe.recv(), memory_of_family()))
        if shared:
            print("$ shmtensor-ctl list", flush=True)
            subprocess.run([sys.executable, "-m", "shmtensor_ctl", "list"], check=True)
    return workers


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB"


def compare(model_id: str, count: int) -> None:
    """Run the server in each way, in a fresh process, and print what each way cost."""
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model_id)
    # This downloads the files once, so that no worker has to ask the Hub.
    model_module = type(transformers.AutoModelForCausalLM.from_pretrained(model_id)).__module__
    os.environ["HF_HUB_OFFLINE"] = "1"
    imports = [*WORKERS_IMPORTS, model_module]
    results = {}
    for method, way in WAYS.items():
        print(f"Starting {count} workers: {way}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            job = fresh.submit(
                run_server, method, model_id, imports, tokenizer.encode(PROMPT), count
            )
            results[way] = job.result()
    print(f"\n{'':16}{'memory in all':>15}{'a further worker adds':>24}{'and is ready in':>18}")
    for way, (first, *further) in results.items():
        total = further[-1].memory
        added = mebibytes((total - first.memory) // len(further))
        seconds = [worker.seconds for worker in further]
        ready = f"{statistics.median(seconds):>16.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{way:16}{mebibytes(total):>15}{added:>24}{ready}")
    print("\nMemory is anonymous and shared pages, each counted once, with the daemon's.")
    answers = {tuple(worker.answer) for workers in results.values() for worker in workers}
    if len(answers) > 1:
        sys.exit("The workers' outputs differ.")
    print(f"Every worker answered: {tokenizer.decode(list(answers.pop()))!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--workers", type=int, default=8, help="at least 2")
    arguments = parser.parse_args()
    compare(arguments.model, max(arguments.workers, 2))


if __name__ == "__main__":
    main()
