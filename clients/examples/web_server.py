"""A FastAPI app whose server workers all share one bf16 copy of a model.

pip install fastapi uvicorn
python clients/examples/web_server.py --workers 4 --port 8000
curl 'http://127.0.0.1:8000/complete?prompt=Hello'
"""

import argparse
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Query, Request

import shmtensor

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    """Get the model, as each worker starts.

    The workers all start at once. One of them loads the model into shared memory, and the others
    wait for it and use the same copy.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = shmtensor.hf.from_pretrained(AutoModelForCausalLM, MODEL, dtype="bfloat16")
    yield {"model": model, "tokenizer": AutoTokenizer.from_pretrained(MODEL)}


app = FastAPI(lifespan=lifespan)


@app.get("/complete")
def complete(
    request: Request,
    prompt: Annotated[str, Query(min_length=1, max_length=200)],
    tokens: Annotated[int, Query(ge=1, le=100)] = 12,
) -> dict[str, object]:
    model = request.state.model
    tokenizer = request.state.tokenizer
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=tokens)
    return {
        "text": tokenizer.decode(output[0]),
        "worker": os.getpid(),
        "private_tensors": shmtensor.unshared(model),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    here = Path(__file__)
    uvicorn.run(
        f"{here.stem}:app",
        app_dir=str(here.parent),
        host="127.0.0.1",
        port=arguments.port,
        workers=arguments.workers,
        timeout_worker_healthcheck=120,  # importing torch can outlast the default of 5 s
    )


if __name__ == "__main__":
    main()
