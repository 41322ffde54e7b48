"""Serve one bf16 copy of a Hugging Face model from several unrelated processes.

    python clients/examples/inference_workers.py --workers 4

Converting to bf16 is what makes each worker's weights private: the file on disk is fp32, so the
page cache has nothing to share. Here one worker converts, and all of them use its result.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import shmtensor
from shmtensor.sizes import format_size

PROMPTS = [
    "The best way to learn a language is",
    "Once upon a time, in a small village,",
    "The weather tomorrow will be",
    "Scientists have discovered that",
]


def serve(model_id: str, address: str | None) -> None:
    """A worker: answer each line of standard input with a line of JSON."""
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_class = transformers.AutoModelForCausalLM
    if address:
        client = shmtensor.connect(address)
        model = shmtensor.hf.from_pretrained(
            model_class, model_id, client=client, dtype=torch.bfloat16
        )
    else:
        model = model_class.from_pretrained(model_id, dtype=torch.bfloat16)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model_id)
    for line in sys.stdin:
        prompt = tokenizer(line.strip(), return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        print(json.dumps(tokenizer.decode(tokens[0])), flush=True)


@dataclass
class WorkerPool:
    pids: list[int]
    answers: list[str]

    def memory(self) -> int:
        """Anonymous and shared memory, with each shared page counted once."""
        total = 0
        for pid in self.pids:
            with open(f"/proc/{pid}/smaps_rollup") as rollup:
                fields = (line.split() for line in rollup)
                total += sum(int(f[1]) for f in fields if f[0] in ("Pss_Anon:", "Pss_Shmem:"))
        return total * 1024


@contextlib.contextmanager
def started(*arguments: str, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen([sys.executable, *arguments], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def pool(count: int, *flags: str) -> Iterator[WorkerPool]:
    """Workers that have each answered one prompt, and are waiting for the next."""
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [
            stack.enter_context(started(__file__, "--serve", *flags, **pipes)) for _ in range(count)
        ]
        answers = []
        for number, worker in enumerate(workers):
            assert worker.stdin
            assert worker.stdout
            print(PROMPTS[number % len(PROMPTS)], file=worker.stdin, flush=True)
            if not (line := worker.stdout.readline()):
                sys.exit(f"worker {worker.pid} failed")
            answers.append(json.loads(line))
        yield WorkerPool([worker.pid for worker in workers], answers)


def compare(model_id: str, count: int) -> None:
    with (
        tempfile.TemporaryDirectory() as address,
        started("-m", "shmtensord", "--address", address, stderr=subprocess.DEVNULL) as daemon,
        shmtensor.connect(address, timeout=60),
        pool(count, "--model", model_id, "--address", address) as shared,
    ):
        for pid, answer in zip(shared.pids, shared.answers, strict=True):
            print(f"worker {pid}: {answer!r}")
        print("\n$ shmtensor-ctl list", flush=True)
        ctl = [sys.executable, "-m", "shmtensor_ctl", "--address", address, "list"]
        subprocess.run(ctl, check=True)
        with_daemon = shared.memory() + WorkerPool([daemon.pid], []).memory()
    with pool(count, "--model", model_id) as private:
        alone = private.memory()
    print(f"\nMemory of {count} workers (anonymous and shared pages, each counted once):")
    print(f"  private loads   {format_size(alone):>10}")
    print(f"  with shmtensor  {format_size(with_daemon):>10}  (the daemon included)")
    print(f"  saved           {format_size(alone - with_daemon):>10}")
    if shared.answers != private.answers:
        sys.exit("The outputs differ from those of the private loads.")
    print("The outputs equal those of the private loads.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--serve", action="store_true", help="be one worker")
    parser.add_argument("--address", help="a worker's daemon; without one it loads privately")
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.model, arguments.address)
    else:
        compare(arguments.model, arguments.workers)


if __name__ == "__main__":
    main()
