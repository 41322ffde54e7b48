"""Loads from a hub of our own, whose branches move and which can be made to refuse."""

import functools
import hashlib
import http.server
import json
import sys
import threading
import urllib.parse

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save

import shmtensor
from shmtensor import CheckpointError

OLD = "a" * 40
NEW = "b" * 40
FILE = "model.safetensors"
CODE = """import transformers
class Net(transformers.GPT2Model):
    commit = {!r}
"""


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.tokens.add(self.headers["Authorization"])
        _, is_file, rest = path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        if not is_file:
            revision = path.partition("/revision/")[2] or path.partition("/tree/")[2] or "main"
        revision = urllib.parse.unquote(revision)
        commit = hub.branches.get(revision, revision)
        files = hub.commits.get(commit, {})
        info = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        if "/tree/" in path:
            info = [{"type": "file", "path": n, "size": len(files[n]), "oid": OLD} for n in files]
        body = files.get(name) if is_file else json.dumps(info).encode()
        status, code = (200, "") if body else (404, "EntryNotFound")
        if commit not in hub.commits:
            status = 404
            code = "RevisionNotFound"
        status, code = hub.answer(name) or (status, code)
        body = body if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"X-Error-Code": code, "Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Every repository has the same commits. `answer` sees each file's name, and may refuse."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.commits = {}
        hub.branches = {"main": OLD}
        hub.tokens = set()
        hub.answer = lambda name: None
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
        monkeypatch.setattr(hf.utils.hub, "hf_api", huggingface_hub.HfApi, raising=False)
        monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code"))
        monkeypatch.setattr(sys, "path", list(sys.path))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def add_remote_code(hub, reference="net.Net"):
    """Returns the weights of each commit."""
    config = hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8, n_positions=8)
    config.auto_map = {"AutoModel": reference}
    weights = {commit: hf.GPT2Model(config).state_dict() for commit in (OLD, NEW)}
    for commit, state in weights.items():
        hub.commits[commit] = {
            "config.json": config.to_json_string().encode(),
            "model.safetensors": save(state, {"format": "pt"}),
            "net.py": CODE.format(commit).encode(),
        }
    return {commit: state["wte.weight"] for commit, state in weights.items()}


def move_main_on(hub, trigger):
    hub.answer = lambda name: hub.branches.update(main=NEW) if name == trigger else None


def load(client, **options):
    options = {"trust_remote_code": True, "client": client} | options
    return shmtensor.hf.from_pretrained(hf.AutoModel, "owner/name", **options)


def test_remote_code_gets_the_revision_the_cache_and_the_token(client, hub, tmp_path):
    weights = add_remote_code(hub)
    hub.branches = {"main": NEW, "stable": OLD}
    for cache in ("the caller that loads", "one that attaches"):
        model = load(client, revision="stable", cache_dir=tmp_path / cache, token="made-up")
        assert (model.commit, torch.equal(model.wte.weight, weights[OLD])) == (OLD, True)
    assert hub.tokens == {"Bearer made-up"}
    assert not list(tmp_path.glob("default/*/snapshots/*/*"))
    hub.tokens.clear()
    model = load(client, revision="stable", cache_dir=tmp_path / cache, local_files_only=True)
    assert (model.commit, hub.tokens) == (OLD, set())
    assert type(load(client, trust_remote_code=False)) is hf.GPT2Model


@pytest.mark.parametrize(
    ("reference", "options"),
    [("net.Net", {}), ("net.Net", {"code_revision": "main"}), ("other/code--net.Net", {})],
)
def test_a_branch_that_moves_during_a_load_reaches_only_the_next(client, hub, reference, options):
    weights = add_remote_code(hub, reference)
    move_main_on(hub, "model.safetensors")
    for commit in (OLD, NEW):
        model = load(client, **options)
        assert (model.commit, torch.equal(model.wte.weight, weights[commit])) == (commit, True)
    assert [entry.version for entry in client.list()] == [2]


def test_the_hubs_refusal_of_a_model_is_passed_on(client, hub):
    add_remote_code(hub)
    hub.answer = lambda name: (403, "GatedRepo")
    with pytest.raises(OSError, match="gated repo") as caught:
        load(client)
    assert isinstance(caught.value.__cause__, huggingface_hub.errors.GatedRepoError)
    assert client.list(all=True) == []


@pytest.fixture
def shards(hub):
    index = "model.safetensors.index.json"
    shard = "model-00001-of-00001.safetensors"
    for value, commit in enumerate((OLD, NEW)):
        listing = json.dumps({"weight_map": {"w": shard}}).encode()
        hub.commits[commit] = {index: listing, shard: save({"w": torch.tensor([value])})}
    return index


def test_a_checkpoint_is_of_one_commit_and_is_found_again_offline(client, hub, shards, monkeypatch):
    move_main_on(hub, "")
    client.put_checkpoint("m", "hf://owner/name")
    assert client.get("m")["w"].item() == 0
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    client.put_checkpoint("offline", "hf://owner/name")
    assert client.get("offline")["w"].item() == 0


def test_a_busy_hub_is_asked_again(client, hub, shards):
    refusals = [(429, "")]
    hub.answer = lambda name: refusals.pop() if refusals else None
    client.put_checkpoint("m", "hf://owner/name")
    assert (client.get("m")["w"].item(), refusals) == (0, [])


def test_a_checkpoints_error_has_the_hubs_as_its_cause(client, hub, shards):
    def refusal(**options):
        with pytest.raises(CheckpointError) as caught:
            client.put_checkpoint("m", "hf://owner/name", **options)
        assert type(caught.value.__cause__).__name__ in str(caught.value)
        return type(caught.value.__cause__)

    hub.answer = lambda name: (403, "GatedRepo") if name else None
    assert refusal() is huggingface_hub.errors.GatedRepoError
    hub.answer = lambda name: None
    hub.branches = {"removed": OLD}
    client.put_checkpoint("m", "hf://owner/name", revision="removed")
    hub.branches.clear()
    assert refusal(revision="removed") is huggingface_hub.errors.RevisionNotFoundError


BUILDS = {
    "from_pretrained": lambda **options: hf.GPT2Model.from_pretrained("a/b", **options).wte.weight,
    "a file": lambda **options: weight_in(huggingface_hub.hf_hub_download("a/b", FILE, **options)),
    "a snapshot": lambda **options: weight_in(
        f"{huggingface_hub.snapshot_download('a/b', **options)}/{FILE}"
    ),
}


def weight_in(path):
    return load_file(path)["wte.weight"]


@pytest.mark.parametrize("branch", ["main", "refs/pr/1"])
@pytest.mark.parametrize("way", BUILDS)
def test_a_build_follows_the_branch_that_it_downloads(client, hub, way, branch):
    weights = add_remote_code(hub)
    build = functools.partial(BUILDS[way], revision=branch)
    for version, commit in enumerate((OLD, NEW), 1):
        hub.branches = {branch: commit}
        for _ in range(2):
            assert torch.equal(client.get_or_create("w", build), weights[commit])
        assert client.info("w").version == version
    hub.answer = lambda name: (503, "")
    assert torch.equal(client.get_or_create("w", build), weights[NEW])
    assert client.info("w").version == version


@pytest.mark.parametrize("options", [{"local_files_only": True}, {"revision": OLD}])
def test_a_build_that_follows_no_branch_does_not_ask_the_hub(client, hub, options):
    weights = add_remote_code(hub)
    BUILDS["a file"]()
    build = functools.partial(BUILDS["a file"], **options)
    client.get_or_create("w", build)
    hub.branches["main"] = NEW
    asked = []
    hub.answer = asked.append
    assert torch.equal(client.get_or_create("w", build), weights[OLD])
    assert asked == []
