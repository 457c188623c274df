"""A training step of a small model in bfloat16, in a process of its own with empty caches.

python -m benchmarks.gpu.training MODEL BACKEND prints the figures as JSON.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

MODELS = ("GPT-2", "Llama")
BACKENDS = ("fuser", "inductor")
# Layers, width, heads, vocabulary, batch and length.
SIZES = (4, 768, 12, 32768, 8, 512)


def _model(name, layers, width, heads, vocabulary):
    import transformers

    common = {"vocab_size": vocabulary, "num_hidden_layers": layers, "use_cache": False}
    common |= {"hidden_size": width, "num_attention_heads": heads}
    if name == "Llama":
        config = transformers.LlamaConfig(intermediate_size=8 * width // 3, **common)
    else:
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **common)
    return transformers.AutoModelForCausalLM.from_config(config)


def measure_here(name, backend, device="cuda", sizes=SIZES):
    *shape, batch, length = sizes
    torch.manual_seed(0)
    model = _model(name, *shape).to(device, torch.bfloat16).train()
    tokens = torch.randint(shape[-1], (batch, length), device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step(forward):
        """The loss and the gradients' norm. Reading them waits for the device."""
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = forward(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        loss = loss.item()
        seconds = time.perf_counter() - start
        squares = sum(p.grad.float().square().sum() for p in model.parameters())
        return seconds, [loss, squares.sqrt().item()]

    _, expected = step(model)
    compiled = torch.compile(model, backend=backend)
    first, found = step(compiled)
    torch.testing.assert_close(found, expected, rtol=3e-2, atol=0)
    return {"first": first, "step": statistics.median(step(compiled)[0] for _ in range(15))}


def measure(name, backend, seconds):
    with tempfile.TemporaryDirectory() as folder:
        caches = ("FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        printed = subprocess.check_output(
            [sys.executable, "-m", __name__, name, backend],
            cwd=Path(__file__).parents[2],
            env=os.environ | dict.fromkeys(caches, folder),
            timeout=seconds,
        )
    return json.loads(printed.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(measure_here(*sys.argv[1:])))
