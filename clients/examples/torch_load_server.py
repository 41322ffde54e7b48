"""A web app that loads its model with `torch.load`, and knows nothing of shmtensor.

    pip install gunicorn
    python clients/examples/torch_load_server.py model.pt
    MODEL=model.pt shmtensor-ctl run -- \\
        gunicorn --pythonpath clients/examples --workers 4 'torch_load_server:make_app()'
    curl 'http://127.0.0.1:8000/?text=Hello'
    shmtensor-ctl top

The second command saves a model with random weights. Each worker loads a copy of its own, and
trades it for the machine's one copy at its first call.
"""

import argparse
import json
import os
import urllib.parse
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import torch
from torch import nn

WIDTH = 1024


def classifier(layers: int) -> nn.Sequential:
    """It scores the bytes of a text for each of four classes."""
    hidden = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(layers)]
    return nn.Sequential(nn.EmbeddingBag(256, WIDTH), *hidden, nn.Linear(WIDTH, 4))


def load(path: str) -> nn.Module:
    checkpoint = torch.load(path)
    model = classifier(checkpoint["layers"])
    model.load_state_dict(checkpoint["weights"])
    return model.eval()


def make_app() -> WSGIApplication:
    torch.set_num_threads(1)
    model = load(os.environ["MODEL"])

    @torch.inference_mode()
    def scores(text: str) -> list[float]:
        return list(model(torch.tensor([list(text.encode())]))[0].tolist())

    scores("A first call, so that no request has to wait for one.")

    def app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        text = urllib.parse.parse_qs(request["QUERY_STRING"]).get("text", [" "])[0]
        start_response("200 OK", [("Content-Type", "application/json")])
        return [json.dumps({"scores": scores(text), "worker": os.getpid()}).encode()]

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="Save a model for the app to load.")
    parser.add_argument("path")
    parser.add_argument("--layers", type=int, default=64, help="of 4 MiB each")
    arguments = parser.parse_args()
    weights = classifier(arguments.layers).state_dict()
    torch.save({"layers": arguments.layers, "weights": weights}, arguments.path)


if __name__ == "__main__":
    main()
