"""Pretrained models against eager. They are downloaded from the Hugging Face hub."""

import pytest
import torch

from tests.torch_backend.harness import compiled, stayed

transformers = pytest.importorskip("transformers")

GPT2 = "distilbert/distilgpt2"
BERT = "google-bert/bert-base-uncased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name):
    kind = transformers.AutoModel if name == BERT else transformers.AutoModelForCausalLM
    try:
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("name", [GPT2, BERT, SMOLLM2])
@torch.no_grad()
def test_outputs(name):
    model, tokens = load(name), torch.randint(1000, 20000, (2, 19))
    mask = (torch.arange(19) < torch.tensor([[19], [12]])).long()
    ours, reports = compiled(model, fullgraph=True)
    assert_near(ours(tokens, attention_mask=mask)[0], model(tokens, attention_mask=mask)[0])
    assert set(stayed(reports).values()) - {"a matrix product"} == {"attention"}
    assert reports[0].distinct_fusions < min(12, reports[0].fusions)


def test_gradients():
    model, tokens = load(GPT2), torch.randint(1000, 20000, (2, 19))
    ours, _ = compiled(model)
    actual, expected = (
        torch.autograd.grad(each(tokens, labels=tokens).loss, list(model.parameters()))
        for each in (ours, model)
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


def test_generate():
    model, tokens = load(GPT2), torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {"max_new_tokens": 12, "do_sample": False, "use_cache": True}
    expected = model.generate(tokens, **options)
    model.forward, reports = compiled(model.forward)
    assert torch.equal(model.generate(tokens, **options), expected)
    # The prompt, the first step, and one graph for every later length.
    assert 1 < len(reports) <= 3
