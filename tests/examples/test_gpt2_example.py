"""examples/gpt2.py against `transformers`, on the real model."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import fuser

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from examples import gpt2  # noqa: E402  (it needs packages that come with transformers)

PROMPT = "The capital of France is a city that many people"


@pytest.fixture(scope="module")
def reference():
    try:
        return transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval()
    except OSError as error:
        pytest.skip(f"cannot fetch {gpt2.MODEL}: {error}")


def greedy(reference, prompt, count):
    tokens = torch.tensor([prompt])
    return reference.generate(tokens, max_new_tokens=count, do_sample=False)[0].tolist()


def test_logits_and_tokens_match_with_no_further_compilation(reference):
    model = gpt2.GPT2()
    prompt = model.tokenizer.encode(PROMPT).ids
    with torch.no_grad():
        expected = reference(torch.tensor([prompt])).logits[0].numpy()

    whole, _ = model.read(prompt, model.no_past)
    np.testing.assert_allclose(model.logits(whole), expected, rtol=1e-5, atol=2e-4)

    _, past = model.read(prompt[:4], model.no_past)
    rest, _ = model.read(prompt[4:], past)
    np.testing.assert_allclose(model.logits(rest), expected[4:], rtol=1e-5, atol=2e-4)

    # A product of one row has kernels of its own. The cache's growing length needs no more.
    list(model.generate(prompt, 2))
    compilations = fuser.stats().compilations
    assert prompt + list(model.generate(prompt, 12)) == greedy(reference, prompt, 12)
    assert fuser.stats().compilations == compilations


def test_a_one_token_prompt_compiles_only_for_its_first_token(reference, tmp_path):
    command = [sys.executable, gpt2.__file__, "The", "--tokens", "8"]
    environment = {**os.environ, "FUSER_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(command, env=environment, text=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.MODEL)
    assert printed.startswith(tokenizer.decode(greedy(reference, tokenizer.encode("The"), 8)))
    first, later = map(int, re.findall(r"(\d+) kernels compiled", printed))
    assert first > 0
    assert later == 0
