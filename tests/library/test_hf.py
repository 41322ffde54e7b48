"""Real models, beside private loads."""

import json

import pytest
import torch
import transformers as hf

import shmtensor
from shmtensor import InvalidRequestError, unshared

pytestmark = pytest.mark.timeout(900)  # the first run downloads the models

TOKENS = torch.tensor([[101, 2000, 3001, 402, 17]])
FAMILIES = {
    "decoder": (hf.AutoModelForCausalLM, "distilbert/distilgpt2", {"dtype": torch.bfloat16}),
    "encoder": (
        hf.BertModel,
        "sentence-transformers/all-MiniLM-L6-v2",
        {"add_pooling_layer": False},
    ),
    "encoder-decoder": (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small", {"dtype": "float16"}),
    "convolutional": (hf.AutoModelForImageClassification, "microsoft/resnet-50", {}),
    "rotary": (
        hf.AutoModelForCausalLM,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"dtype": "float32"},
    ),
}


def on_the_heap(model):
    """Weights mapped from a file can be misaligned, which changes the last bits of a result."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_shared_model_equals_a_private_one_bit_for_bit(client, family):
    model_class, model_id, kwargs = FAMILIES[family]
    private = on_the_heap(model_class.from_pretrained(model_id, **kwargs))
    inputs = {"input_ids": TOKENS}
    if family == "convolutional":
        inputs = {"pixel_values": torch.randn(1, 3, 64, 64)}
    if family == "encoder-decoder":
        inputs["decoder_input_ids"] = TOKENS
    for _ in ("the caller that loads", "one that attaches"):
        model = shmtensor.hf.from_pretrained(model_class, model_id, client=client, **kwargs)
        assert (type(model), model.training, unshared(model)) == (type(private), False, [])
        assert len(list(model.parameters())) == len(list(private.parameters()))
        assert model.config.to_dict() == private.config.to_dict()
        assert model.config._attn_implementation == private.config._attn_implementation
        assert torch.equal(model(**inputs)[0], private(**inputs)[0])
        if private.can_generate():
            assert model.generation_config == private.generation_config
            generated = (each.generate(TOKENS, max_new_tokens=5) for each in (model, private))
            assert torch.equal(*generated)
    (entry,) = client.list()
    assert (entry.version, entry.evictable, entry.idle_ttl) == (1, True, 3600)


def save_tiny(folder):
    config = hf.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=4096, bos_token_id=0, eos_token_id=0
    )
    model = hf.GPT2LMHeadModel(config).eval()
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(folder)
    return model


@pytest.fixture
def load(client, tmp_path):
    save_tiny(tmp_path)

    def load(model_class=hf.AutoModelForCausalLM, **kwargs):
        return shmtensor.hf.from_pretrained(model_class, tmp_path, client=client, **kwargs)

    return load


@pytest.mark.slow
def test_one_name_per_source_class_and_weight_changing_arguments(client, load):
    assert load(dtype="auto").generation_config.max_new_tokens == 3
    own = load(
        attn_implementation="eager", output_hidden_states=True, device_map="cpu", token=False
    )
    assert (own.config._attn_implementation, len(own(TOKENS).hidden_states)) == ("eager", 2)
    assert (
        load(
            generation_config=hf.GenerationConfig(max_new_tokens=9)
        ).generation_config.max_new_tokens
        == 9
    )
    assert (load().config._attn_implementation, load()(TOKENS).hidden_states) == ("sdpa", None)
    load(trust_remote_code=False, ignore_mismatched_sizes=False, from_tf=False, _fast_init=True)
    assert len(client.list()) == 1
    assert load(dtype="bfloat16").dtype == load(torch_dtype=torch.bfloat16).dtype == torch.bfloat16
    assert len(client.list()) == 2
    heads = [load(hf.AutoModelForSequenceClassification, num_labels=n).score for n in (3, 3, 5)]
    assert torch.equal(heads[0].weight, heads[1].weight)
    assert heads[2].out_features == 5
    assert [entry.version for entry in client.list()] == [1] * 4


def test_a_config_object(client, load, tmp_path):
    config = hf.AutoConfig.from_pretrained(
        tmp_path, activation_function="relu", attn_implementation="eager"
    )
    model = load(config=config)
    private = on_the_heap(hf.AutoModelForCausalLM.from_pretrained(tmp_path, config=config))
    assert torch.equal(model(TOKENS).logits, private(TOKENS).logits)
    assert model.config._attn_implementation == "eager"


def test_a_changed_file_publishes_the_next_version_and_spares_the_old(client, load, tmp_path):
    old = load()
    before = old(TOKENS).logits
    saved = save_tiny(tmp_path)
    assert torch.equal(load()(TOKENS).logits, saved(TOKENS).logits)
    assert torch.equal(old(TOKENS).logits, before)
    assert [entry.version for entry in client.list()] == [2]


def test_a_changed_revision_publishes_the_next_version(client, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for version, commit in enumerate(("a" * 40, "b" * 40), 1):
        saved = save_tiny(repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        options = {"client": client, "cache_dir": tmp_path, "local_files_only": True}
        model = shmtensor.hf.from_pretrained(hf.GPT2LMHeadModel, "someone/tiny", **options)
        assert torch.equal(model.lm_head.weight, saved.lm_head.weight)
        assert [(entry.version, entry.fingerprint) for entry in client.list()] == [
            (version, commit)
        ]


@pytest.mark.parametrize(
    "kwargs",
    [
        {"device_map": {"wte": "cpu", "h": "disk"}},
        {"quantization_config": {"bits": 4}},
        {"output_loading_info": True},
    ],
    ids=str,
)
def test_options_that_cannot_be_shared_are_refused(client, load, kwargs):
    with pytest.raises(InvalidRequestError, match=f"with {next(iter(kwargs))}= cannot be shared"):
        load(**kwargs)
    assert client.list(all=True) == []


def test_a_mistyped_argument_fails_as_in_transformers_and_publishes_nothing(client, load):
    with pytest.raises(TypeError, match="dtpye"):
        load(dtpye="bfloat16")
    assert client.list(all=True) == []


@pytest.mark.slow
def test_sentence_transformers(client):
    from sentence_transformers import SentenceTransformer

    def build():
        return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    expected = on_the_heap(build()).encode(["one copy"])
    model = client.get_or_create_module("encoder", build)
    assert (model.encode(["one copy"]) == expected).all()
    assert unshared(model) == []


def test_weights_that_the_config_names_in_a_subfolder_are_watched_too(load, tmp_path):
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(fields | {"transformers_weights": "w/model.safetensors"})
    )
    for _ in range(2):
        saved = save_tiny(tmp_path / "w")
        assert torch.equal(load().lm_head.weight, saved.lm_head.weight)
