"""Hugging Face folders, indexes, variants and model ids."""

import contextlib
import hashlib
import http.server
import io
import json
import socket
import sys
import threading
from functools import partial
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

from shmtensor._checkpoints import shards
from shmtensor._checkpoints.files import DiskFile
from tests.library.checkpoints.samples import assert_same, weights

INDEX = "model.safetensors.index.json"
SHARD = "model-{}-of-00002.safetensors"


def save(path, state):
    path.parent.mkdir(parents=True, exist_ok=True)
    (safetensors.torch.save_file if ".safetensors" in path.name else torch.save)(state, path)


def save_sharded(folder, state, shard=SHARD, index=INDEX):
    homes = {key: shard.format(f"{n % 2 + 1:05}") for n, key in enumerate(state)}
    for name in set(homes.values()):
        save(folder / name, {key: state[key] for key in state if homes[key] == name})
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return homes


@pytest.mark.parametrize(
    ("shard", "index", "variant"),
    [
        (SHARD, INDEX, None),
        (SHARD, None, None),
        ("pytorch_model-{}-of-00002.bin", "pytorch_model.bin.index.json", None),
        ("model.safetensors-{}-of-00002.safetensors", INDEX, None),
        ("weights.{}.safetensors", INDEX, None),
        ("model.fp16-{}-of-00002.safetensors", "model.safetensors.index.fp16.json", "fp16"),
        ("model-{}-of-00002.fp16.safetensors", "model.safetensors.fp16.index.json", "fp16"),
    ],
)
def test_shards(load, tmp_path, shard, index, variant):
    save_sharded(tmp_path, weights(), shard, index)
    assert_same(load(tmp_path, variant=variant), weights())
    if index:
        assert_same(load(tmp_path / index), weights())


def test_variants_are_never_mixed(load, refusal, tmp_path):
    save(tmp_path / "model.fp16.safetensors", weights(1))
    assert "only variants; set variant to one of 'fp16'" in refusal(tmp_path)
    save_sharded(tmp_path, weights(0))
    save(tmp_path / "pytorch_model.bin", weights(2))
    save(tmp_path / "training_args.bin", {})
    assert_same(load(tmp_path), weights(0))
    assert_same(load(tmp_path, variant="fp16"), weights(1))
    assert "no variant 'bf16'" in refusal(tmp_path, variant="bf16")
    assert "variant does not apply" in refusal(tmp_path / INDEX, variant="fp16")


def test_a_folder_of_other_names_needs_a_single_candidate(load, refusal, tmp_path):
    assert "holds no" in refusal(tmp_path)
    save(tmp_path / "run" / "sd-v1.5.safetensors", weights())
    assert "subfolders: 'run'" in refusal(tmp_path)
    assert_same(load(tmp_path / "run"), weights())
    save(tmp_path / "run" / "last.ckpt", weights(1))
    assert "several checkpoints" in refusal(tmp_path / "run")
    save(tmp_path / "run" / "adapter_model.safetensors", weights(2))
    assert_same(load(tmp_path / "run"), weights(2))


def test_a_pipeline_is_a_dict_of_its_components(load, tmp_path, caplog):
    save(tmp_path / "unet/diffusion_pytorch_model.safetensors", weights(0))
    save(tmp_path / "unet/diffusion_pytorch_model.fp16.safetensors", weights(1))
    save(tmp_path / "text_encoder/model.safetensors", weights(2))
    save(tmp_path / "all-in-one.safetensors", weights(3))
    (tmp_path / "model_index.json").write_text(
        '{"unet": ["a", "UNet"], "vae": ["a", "Autoencoder"], "scheduler": ["a", "DDIMScheduler"]}'
    )
    assert_same(load(tmp_path), {"unet": weights(0), "text_encoder": weights(2)})
    assert_same(load(tmp_path, variant="fp16"), {"unet": weights(1), "text_encoder": weights(2)})
    assert_same(load(tmp_path, subtree="unet"), weights(0))
    assert_same(load(tmp_path, subtree="text_encoder", variant="fp16"), weights(2))
    assert caplog.messages == [f"{tmp_path} has no weights for 'vae'"] * 2


def test_the_other_modules_of_a_sentence_transformer_are_pointed_out(load, tmp_path, caplog):
    save(tmp_path / "model.safetensors", weights(0))
    save(tmp_path / "2_Dense/model.safetensors", weights(1))
    assert_same(load(tmp_path), weights(0))
    assert "more weights in '2_Dense'" in caplog.text


def test_shards_may_be_links_to_blobs_elsewhere(load, tmp_path):
    save_sharded(tmp_path / "snapshot", weights())
    for number, path in enumerate(list((tmp_path / "snapshot").iterdir())):
        path.rename(tmp_path / str(number))
        path.symlink_to(f"../{number}")
    assert_same(load(tmp_path / "snapshot"), weights())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(load, tmp_path, encoding):
    text = json.dumps({"weight_map": save_sharded(tmp_path, weights())}, indent=2)
    (tmp_path / INDEX).write_text("\n" + text, encoding, newline="\r\n")
    assert_same(load(tmp_path), weights())
    assert_same(load((tmp_path / INDEX).rename(tmp_path / "any name")), weights())


def test_weights_are_not_read_whole_to_tell_them_from_an_index(tmp_path, monkeypatch):
    save(tmp_path / "a.safetensors", weights())
    save(tmp_path / "a.pt", weights())
    with open(tmp_path / "huge.onnx", "wb") as sparse:
        sparse.truncate(2**30)
    monkeypatch.delattr(shards, "read_range")
    assert not any(shards.is_json(DiskFile(path)) for path in tmp_path.iterdir())


@pytest.mark.parametrize("index", [INDEX, None])
def test_a_missing_shard_is_named(refusal, tmp_path, index):
    save_sharded(tmp_path, weights(), index=index)
    (tmp_path / SHARD.format("00002")).unlink()
    assert "missing: 'model-00002-of-00002.safetensors'" in refusal(tmp_path)


def test_a_wrong_index_is_refused(refusal, tmp_path):
    homes = save_sharded(tmp_path, weights())
    for change, cause in [
        ({"ghost": SHARD.format("00001")}, "lacks 'ghost'"),
        ({"steps": "../other.safetensors"}, "not a file in its folder"),
        ({"steps": str(tmp_path / SHARD.format("00002"))}, "not a file in its folder"),
    ]:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes | change}))
        assert cause in refusal(tmp_path)
    (tmp_path / INDEX).write_text('{"weight_map": {')
    assert f"{INDEX}: it is a broken index: it is not valid JSON" in refusal(tmp_path)
    (tmp_path / INDEX).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{INDEX}: it is a Git LFS pointer" in refusal(tmp_path)


@pytest.mark.timeout(900)  # the first run downloads the model
def test_a_model_id(load):
    model_id = "distilbert/distilgpt2"
    found = load(model_id)
    file = huggingface_hub.hf_hub_download(model_id, "model.safetensors")
    assert_same(found, safetensors.torch.load_file(file))


@pytest.fixture
def silent_hub(monkeypatch, tmp_path):
    """A hub that takes connections and never answers, and an empty cache."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("shmtensor._checkpoints.hub._PATIENCE", 0.2)
        monkeypatch.chdir(tmp_path)
        yield server


def requests_to(server):
    """The first line of each request that is waiting at a server which accepts none."""
    lines = []
    with contextlib.suppress(BlockingIOError):
        while True:
            connection, _ = server.accept()
            with connection, connection.makefile() as request:
                lines.append(request.readline())
    return lines


def test_a_mistyped_path_does_not_wait_for_the_network(refusal, silent_hub, tmp_path):
    (tmp_path / "runs").mkdir()
    for path in ("./model", "/models/a", "model.safetensors", "a/b.pt", "runs/best", "a/b/c"):
        assert "no such file or folder" in refusal(path)
    assert requests_to(silent_hub) == []


def test_a_path_that_may_be_a_model_id_asks_a_silent_hub_only_once(refusal, silent_hub):
    message = refusal("rnus/best")
    assert "no such file or folder, and as a model id" in message
    assert "Timeout" in message
    assert sum("rnus/best" in line for line in requests_to(silent_hub)) == 1


@pytest.mark.parametrize("revision", [None, "main", "a" * 40])
def test_a_partly_cached_model_loads_while_the_hub_is_down(
    load, refusal, silent_hub, tmp_path, caplog, revision
):
    home, commit = tmp_path / "cache/models--owner--name", "a" * 40
    save(home / f"snapshots/{commit}/model.safetensors", weights())
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    # huggingface_hub's record of all the model's files, by which it sees that one is missing.
    files = {name: {"size": 1, "blob_id": commit} for name in ("model.safetensors", "tf_model.h5")}
    (home / "trees").mkdir()
    (home / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert_same(load("owner/name", revision=revision), weights())
    assert "using the cached copy of owner/name" in caplog.text
    assert "as a model id" in refusal("owner/name", revision="other")
    assert "as a model id" in refusal("hf://not/an/id")


class Hub(http.server.SimpleHTTPRequestHandler):
    """Serves its folder as the model owner/name."""

    def send_head(self):
        folder, commit = Path(self.directory), "a" * 40
        _, is_file, name = self.path.partition("/resolve/")
        if is_file:
            body = (folder / name.partition("/")[2]).read_bytes()
        else:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
            siblings = [{"rfilename": name} for name in names]
            body = json.dumps({"id": "owner/name", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return io.BytesIO(body)


def test_only_the_chosen_files_are_downloaded(daemon, client, run, tmp_path):
    model, stem = tmp_path / "model", "diffusion_pytorch_model"
    shard, index = f"{stem}.fp16-{{}}-of-00002.safetensors", f"{stem}.safetensors.index.fp16.json"
    save_sharded(model / "unet", weights(1), shard, index)
    save(model / f"unet/{stem}.safetensors", weights(2))
    save(model / f"vae/{stem}.safetensors", weights(3))
    (model / "model_index.json").write_text("{}")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=model)) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": tmp_path / "c"}
        code = "client.put_checkpoint('m', 'hf://owner/name', subtree='unet', variant='fp16')"
        run(daemon, code, env).finish()
        hub.shutdown()
    assert_same(client.get("m"), weights(1))
    fetched = {path.name for path in tmp_path.glob("c/*/snapshots/*/**/*.*")}
    assert fetched == {"model_index.json", index, shard.format("00001"), shard.format("00002")}


def test_a_model_id_needs_the_extra(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'shmtensor[hf]'" in refusal("owner/name")
