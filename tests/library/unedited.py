"""A program that knows nothing of shmtensor. It prints a digest of each result, and waits."""

import hashlib
import json
import sys

import torch
import transformers


def digest(value):
    return hashlib.sha256(repr(torch.as_tensor(value).tolist()).encode()).hexdigest()


def pipeline():
    generate = transformers.pipeline("text-generation", "distilbert/distilgpt2", dtype="bfloat16")
    tokens = generate("One copy", max_new_tokens=4, return_tensors=True)[0]  # it samples
    return generate, tokens["generated_token_ids"]


def sentences():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return model, model.encode(["one copy"])


def images():
    import diffusers

    draw = diffusers.DDPMPipeline.from_pretrained("ddpm")
    return draw, draw(num_inference_steps=2, output_type="np").images


def adapter():
    import peft

    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        "lora", local_files_only=True
    ).merge_and_unload()
    return model, model(torch.tensor([[5, 6]])).logits


def training():
    model_class = transformers.AutoModelForSequenceClassification
    model = model_class.from_pretrained("gpt2", device_map="auto").train()
    model(torch.tensor([[5, 6]]), labels=torch.tensor([1])).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    return model, torch.cat([each.flatten() for each in model.parameters()])


if __name__ == "__main__":
    models = []
    results = {}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        model, result = globals()[name]()
        models.append(model)
        results[name] = digest(result)
    print(json.dumps(results), flush=True)
    sys.stdin.read()
