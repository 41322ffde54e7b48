"""Which of a folder's files are read, checked against transformers itself."""

import json

import pytest
import torch
import transformers

from tests.library.checkpoints.samples import assert_same, weights
from tests.library.checkpoints.test_folders import INDEX, SHARD, save, save_sharded

BIN_SHARD, BIN_INDEX = "pytorch_model-{}-of-00002.bin", "pytorch_model.bin.index.json"
FIRST, SECOND = SHARD.format("00001"), SHARD.format("00002")
KEYS = ("a", "b", "c")


class Config(transformers.PretrainedConfig):
    model_type = "three-vectors"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        for key in KEYS:
            setattr(self, key, torch.nn.Parameter(torch.zeros(2)))
        self.post_init()


def fill(folder, files):
    """Write each file with values of its own, so that the result shows which files were read.

    A file is given as its name, or as its name and keys. An index is given as its name and a shard
    for each key.
    """
    for number, (name, *rest) in enumerate(map(str.split, files), 1):
        if name.lower().endswith(".json"):
            (folder / name).parent.mkdir(exist_ok=True)
            homes = dict(zip(KEYS, rest, strict=False))
            (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        else:
            save(folder / name, {key: torch.full([2], float(number)) for key in rest or KEYS})


def sharded(shard=SHARD, index=INDEX):
    first, second = shard.format("00001"), shard.format("00002")
    return [f"{first} a b", f"{second} c", f"{index} {first} {first} {second}"]


def configure(folder, named=None):
    fields = {"model_type": Config.model_type, "transformers_weights": named}
    (folder / "config.json").write_text(json.dumps(fields))


def row(*files, named=None, variant=None, warning=None):
    return files, named, variant, warning


ZERO_BASED = [f"model-{n:05}-of-00002.safetensors" for n in range(3)]
FP16 = sharded("model.fp16-{}-of-00002.safetensors", "model.safetensors.index.fp16.json")
FOLDERS = {
    "whole file beside an index": row("model.safetensors", *sharded(), warning=FIRST),
    "whole file beside a stale index": row("model.safetensors", sharded()[2]),
    "whole bin beside an index": row(
        "pytorch_model.bin", *sharded(BIN_SHARD, BIN_INDEX), warning="pytorch_model-00001"
    ),
    "both formats": row("model.safetensors", "pytorch_model.bin", "consolidated.safetensors"),
    "index beside a bin": row("pytorch_model.bin", *sharded()),
    "model.bin": row("model.bin", "pytorch_model.bin", warning="'model.bin'"),
    "pytorch_model.safetensors": row(
        "pytorch_model.safetensors", "pytorch_model.bin", warning="'pytorch_model.safetensors'"
    ),
    "unindexed shards beside a bin": row(*sharded()[:2], "pytorch_model.bin", warning=FIRST),
    "other letter case": row("MODEL.safetensors", "pytorch_model.bin", warning="MODEL"),
    "stale shards": row(*sharded(), "model-00003-of-00003.safetensors"),
    "unlisted shard": row(*sharded(), "model-00003-of-00002.safetensors", warning="00003-of"),
    "shards from zero": row(
        *map(" ".join, zip(ZERO_BASED, KEYS, strict=True)), " ".join([INDEX, *ZERO_BASED])
    ),
    "key that the index omits": row(f"{FIRST} a", f"{SECOND} b c", f"{INDEX} {FIRST} {SECOND}"),
    "keys in swapped shards": row(*sharded()[:2], f"{INDEX} {SECOND} {SECOND} {FIRST}"),
    "key in two shards": row(f"{FIRST} a b", f"{SECOND} b c", sharded()[2], warning="repeats 'b'"),
    "trainer's files": row(*sharded(), "training_args.bin", "optimizer.pt", "rng_state_0.pth"),
    "adapter": row("model.safetensors", "adapter_model.bin", warning="adapter_model.bin"),
    "other tools' files": row(*sharded(BIN_SHARD, BIN_INDEX), "model.pt", "openvino_model.bin"),
    "distcp": row("model.safetensors", "__0_0.distcp"),
    "ranks": row("model.safetensors", "sharded/shard-00001-model-00001-of-00001.safetensors"),
    "variant": row("model.safetensors", *FP16, "pytorch_model.fp16.bin", variant="fp16"),
    "variant as a bin": row("model.safetensors", "pytorch_model.ema.bin", variant="ema"),
    "odd variant": row("model.safetensors", "model.v1.5+ema.safetensors", variant="v1.5+ema"),
    "no variant": row(*FP16, "pytorch_model.bin"),
    "named file": row("model.safetensors", "new.safetensors", named="new.safetensors"),
    "named file further down": row("a/b/new.safetensors", named="./a/b/new.safetensors"),
    "named index": row("model.safetensors", *sharded(), named=INDEX),
    "named index further down": row(*sharded(f"w/{SHARD}", f"w/{INDEX}"), named=f"w/{INDEX}"),
    "named adapter": row("model.safetensors", "adapter_model.bin", named="adapter_model.bin"),
    "named file and variant": row(
        *FP16, "new.safetensors", named="new.safetensors", variant="fp16", warning="is ignored"
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_what_transformers_loads(load, tmp_path, caplog, name):
    files, named, variant, warning = FOLDERS[name]
    fill(tmp_path, files)
    configure(tmp_path, named)
    found = load(tmp_path, variant=variant)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
    assert_same(found, Model.from_pretrained(tmp_path, variant=variant).state_dict())


def test_a_stale_file_that_transformers_leaves_is_pointed_out(load, tmp_path, caplog):
    model = Model(Config())
    model.save_pretrained(tmp_path)
    model.a.data += 1
    model.save_pretrained(tmp_path, max_shard_size=16)
    assert_same(load(tmp_path), Model.from_pretrained(tmp_path).state_dict())
    assert f"read 'model.safetensors' in {tmp_path}, and not '{FIRST}'" in caplog.text
    assert_same(load(tmp_path / INDEX), model.state_dict())


def test_diffusers_takes_an_index_before_a_whole_file(load, tmp_path, caplog):
    save_sharded(tmp_path, weights(), f"diffusion_pytorch_{SHARD}", f"diffusion_pytorch_{INDEX}")
    save(tmp_path / "diffusion_pytorch_model.safetensors", weights(1))
    save(tmp_path / "model.safetensors", weights(2))
    (tmp_path / "config.json").write_text('{"_diffusers_version": "0.35.0"}')
    assert_same(load(tmp_path), weights())
    assert "and not 'diffusion_pytorch_model.safetensors', 'model.safetensors'" in caplog.text


@pytest.mark.parametrize(
    ("name", "numbers", "total"),
    [
        ("model-{:05}-of-{:05}.safetensors", range(3), 2),
        ("model-{:05}-of-{:05}.safetensors", range(3), 3),
        ("model-{}-of-{}.safetensors", range(1, 12), 11),
        ("model_{}-of-{}.safetensors", range(1, 3), 2),
        ("model.safetensors-{}-of-{}.safetensors", range(1, 3), 2),
        ("MODEL-{}-OF-{}.BIN", range(1, 3), 2),
    ],
)
def test_every_numbered_shard_is_read(load, tmp_path, caplog, name, numbers, total):
    fill(tmp_path, [f"{name.format(n, total)} {n}" for n in numbers])
    assert set(load(tmp_path)) == set(map(str, numbers))
    assert ("one numbered 3 is missing" in caplog.text) == (total == 3)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ("1-of-2 2-of-2 3-of-2", "'model-3-of-2.safetensors' is one shard too many"),
        ("01-of-2 1-of-2 2-of-2", "'model-1-of-2.safetensors' is one shard too many"),
        ("1-of-2 2-of-2 3-of-3", "'model-2-of-2.safetensors', 'model-3-of-3.safetensors'"),
        ("0-of-2 2-of-2", "missing: 'model-1-of-2.safetensors'"),
        ("2-of-2", "missing: 'model-1-of-2.safetensors'"),
        ("1-of-2 2-of-2", "model-2-of-2.safetensors repeats 'a', 'b', 'c'"),
    ],
)
def test_the_odd_shard_is_named(refusal, tmp_path, numbers, cause):
    fill(tmp_path, [f"model-{number}.safetensors" for number in numbers.split()])
    assert cause in refusal(tmp_path)


def test_a_guess_names_what_it_left(load, tmp_path, caplog):
    fill(tmp_path, [*sharded()[:2], "model-extra.safetensors d"])
    assert set(load(tmp_path)) == set(KEYS)
    assert "and not 'model-extra.safetensors'" in caplog.text


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"null",
        b"[]",
        b"{}",
        bytes(100),
        b"[" * 10_000,
        b'{"weight_map": {',
        b'{"weight_map": []}',
        b'{"Weight_Map": {"a": "b"}}',
        b'{"weight_map": {"a": null}}',
        b'{"weight_map": {"a": ""}}',
        b'{"weight_map": {"a": "b", "a": "c"}}',
        b'{"weight_map": {"\xe9": "b"}}',
        b'{"weight_map": {"ghost": "%b"}}' % FIRST.encode(),
    ],
    ids=lambda data: repr(data[:30]),
)
def test_a_broken_index_is_called_one(refusal, tmp_path, data):
    fill(tmp_path, sharded())
    (tmp_path / INDEX).write_bytes(data)
    assert f"{INDEX}: it is a broken index" in refusal(tmp_path)


def test_a_pipelines_broken_index_is_called_one(refusal, tmp_path):
    fill(tmp_path, ["unet/diffusion_pytorch_model.safetensors"])
    (tmp_path / "model_index.json").write_text('{"unet": ')
    assert "model_index.json: it is a broken index" in refusal(tmp_path)


def test_a_shard_in_another_letter_case_is_named(refusal, tmp_path):
    fill(tmp_path, sharded())
    (tmp_path / SECOND).rename(tmp_path / SECOND.upper())
    assert f"match the letter case of '{SECOND.upper()}'" in refusal(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_config_saved_on_windows(load, tmp_path, caplog, encoding):
    fill(tmp_path, ["model.safetensors a", "new.safetensors b"])
    text = '{\n"label": "café",\n"transformers_weights": "new.safetensors"\n}\n'
    (tmp_path / "Config.JSON").write_text(text, encoding, newline="\r\n")
    assert list(load(tmp_path)) == ["b"]
    assert not caplog.text


def test_a_config_that_is_not_unicode_is_named(load, refusal, tmp_path, caplog):
    fill(tmp_path, ["model.safetensors a", "new.safetensors b"])
    config = tmp_path / "config.json"
    config.write_text('{"label": "café"}', "cp1252")
    assert list(load(tmp_path)) == ["a"]
    assert "config.json was ignored" in caplog.text
    config.write_text('{"label": "café", "transformers_weights": "new.safetensors"}', "cp1252")
    assert "save it as UTF-8" in refusal(tmp_path)


@pytest.mark.parametrize("named", ["gone.safetensors", "../outside.safetensors", "", 5])
def test_a_config_must_name_a_file_in_its_folder(refusal, tmp_path, named):
    fill(tmp_path, ["outside.safetensors", "model/model.safetensors"])
    configure(tmp_path / "model", named)
    assert f"config.json: its 'transformers_weights' is {named!r}" in refusal(tmp_path / "model")


def test_a_broken_config_stops_the_load_only_if_it_names_weights(load, refusal, tmp_path, caplog):
    fill(tmp_path, ["model.safetensors a", "new.safetensors b"])
    for text in ('{"layers": 2,}', "[]", '{"Transformers_Weights": "new.safetensors"}'):
        caplog.clear()
        (tmp_path / "config.json").write_text(text)
        assert list(load(tmp_path)) == ["a"]
        assert "config.json was ignored" in caplog.text
    broken = '{"transformers_weights": "new.safetensors",}'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_text(broken, encoding)
        assert "config.json: it is not valid JSON" in refusal(tmp_path)
