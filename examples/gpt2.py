"""Generate text with GPT-2. Its operators, and most of its matrix products, are generated kernels.

    pip install ".[examples]"
    python examples/gpt2.py "The history of the computer began when"
    python examples/gpt2.py --device cuda    # needs ".[cuda]", and CuPy or torch for CUDA

The first run downloads the model (350 MB) from the Hugging Face hub. Lengths are symbolic, so the
kernels that read the prompt serve every later token as well.
"""

import argparse
import importlib
import json
import math
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import fuser
from fuser import DataType, FusionDefinition

MODEL = "distilbert/distilgpt2"
LAYERS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def define(fd, shape, dtype=DataType.Float):
    return fd.define_tensor(shape=list(shape), contiguity=True, dtype=dtype)


def layer_norm(ops, x, weight, bias, epsilon):
    variance, mean = ops.var_mean(x, dims=[1], correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(variance + epsilon) * weight + bias


def dense(ops, x, weight, bias):
    return ops.matmul(x, weight) + bias


def gelu(ops, x):
    return 0.5 * x * (1.0 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attend(ops, queries, keys, values, depth):
    """Causal attention. The queries belong to the last of the keys' positions."""
    scores = ops.matmul(queries, ops.permute(keys, [0, 2, 1])) / math.sqrt(depth)
    new, total = queries.size(1), keys.size(1)
    position = ops.broadcast(ops.iota(new, total - new), [False, True])
    scores = ops.where(ops.iota(total) <= position, scores, -math.inf)
    e = ops.exp(scores - ops.max(scores, dims=[2], keepdim=True))
    return ops.matmul(e / ops.sum(e, dims=[2], keepdim=True), values)


def define_embedding(tables):
    """(tokens, the first one's position, *tables) -> hidden states."""
    with FusionDefinition() as fd:
        tokens, start = define(fd, [-1], DataType.Int), fd.define_scalar(dtype=DataType.Int)
        words, places = (define(fd, table.shape) for table in tables)
        positions = fd.ops.iota(tokens.size(0), start)
        fd.add_output(
            fd.ops.index_select(words, tokens, 0) + fd.ops.index_select(places, positions, 0)
        )
    return fd


def define_block(weights, width, heads, epsilon):
    """(hidden states, past keys, past values, *weights) -> hidden states, keys, values."""
    depth = width // heads
    with FusionDefinition() as fd:
        ops = fd.ops
        x = define(fd, [-1, width])
        past_keys, past_values = define(fd, [heads, -1, depth]), define(fd, [heads, -1, depth])
        tensors = [define(fd, weight.shape) for weight in weights]
        norm1, project, merge, norm2, up, down = zip(tensors[::2], tensors[1::2], strict=True)
        length = x.size(0)

        packed = dense(ops, layer_norm(ops, x, *norm1, epsilon), *project)
        packed = ops.permute(ops.reshape(packed, [length, 3 * heads, depth]), [1, 0, 2])
        queries, keys, values = (
            ops.slice(packed, [first, 0, 0], [first + heads, length, depth])
            for first in (0, heads, 2 * heads)
        )
        keys = ops.stride_order(ops.cat([past_keys, keys], dim=1), [2, 1, 0])
        values = ops.stride_order(ops.cat([past_values, values], dim=1), [2, 1, 0])
        mixed = ops.permute(attend(ops, queries, keys, values, depth), [1, 0, 2])
        x = x + dense(ops, ops.reshape(mixed, [length, width]), *merge)
        x = x + dense(ops, gelu(ops, dense(ops, layer_norm(ops, x, *norm2, epsilon), *up)), *down)
        for output in x, keys, values:
            fd.add_output(output)
    return fd


def define_head(weights, width, epsilon):
    """(hidden states, *weights) -> logits."""
    with FusionDefinition() as fd:
        x = define(fd, [-1, width])
        weight, bias, words = (define(fd, array.shape) for array in weights)
        fd.add_output(fd.ops.linear(layer_norm(fd.ops, x, weight, bias, epsilon), words))
    return fd


def mover_to(device):
    """A function that puts a NumPy array on the device. fuser runs where its arguments are."""
    if device == "cpu":
        return np.asarray
    try:
        return importlib.import_module("cupy").asarray
    except ImportError:
        return lambda array: importlib.import_module("torch").tensor(array, device=device)


class GPT2:
    def __init__(self, model=MODEL, device="cpu"):
        def path_of(name):
            return str(Path(model, name) if Path(model).is_dir() else hf_hub_download(model, name))

        self.config = json.loads(Path(path_of("config.json")).read_bytes())
        self.tokenizer = Tokenizer.from_file(path_of("tokenizer.json"))
        self.move = mover_to(device)
        stored = load_file(path_of("model.safetensors")).items()
        weights = {name.removeprefix("transformer."): self.move(array) for name, array in stored}
        self.tables = [weights["wte.weight"], weights["wpe.weight"]]
        self.block_weights = [
            [weights[f"h.{i}.{layer}.{kind}"] for layer in LAYERS for kind in ("weight", "bias")]
            for i in range(self.config["n_layer"])
        ]
        self.head_weights = [weights["ln_f.weight"], weights["ln_f.bias"], weights["wte.weight"]]

        width, heads = self.config["n_embd"], self.config["n_head"]
        epsilon = self.config["layer_norm_epsilon"]
        self.embedding = define_embedding(self.tables)
        self.block = define_block(self.block_weights[0], width, heads, epsilon)
        self.head = define_head(self.head_weights, width, epsilon)
        nothing = self.move(np.empty((heads, 0, width // heads), np.float32))
        self.no_past = [(nothing, nothing)] * len(self.block_weights)

    def read(self, tokens, past):
        """The hidden states of more tokens, and each block's keys and values with them added."""
        start = past[0][0].shape[1]
        (x,) = self.embedding.execute([self.move(np.array(tokens, np.int64)), start, *self.tables])
        present = []
        for weights, (keys, values) in zip(self.block_weights, past, strict=True):
            x, keys, values = self.block.execute([x, keys, values, *weights])
            present.append((keys, values))
        return x, present

    def logits(self, hidden):
        return self.head.execute([hidden, *self.head_weights])[0]

    def generate(self, tokens, count):
        """The likeliest next token, `count` times."""
        past = self.no_past
        for _ in range(count):
            hidden, past = self.read(tokens, past)
            tokens = [int(self.logits(hidden[-1:]).argmax())]
            yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description="Generate text with GPT-2.")
    parser.add_argument("prompt", nargs="?", default="The history of the computer began when")
    parser.add_argument("--tokens", type=int, default=18, help="how many to generate")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    options = parser.parse_args()

    model = GPT2(options.model, options.device)
    prompt, limit = model.tokenizer.encode(options.prompt).ids, model.config["n_positions"]
    if not prompt or options.tokens < 2 or len(prompt) + options.tokens > limit:
        parser.error(f"give a prompt and at least 2 tokens to generate, at most {limit} in all")

    start = time.perf_counter()
    stream = model.generate(prompt, options.tokens)
    first = next(stream)
    middle, compiled = time.perf_counter(), fuser.stats().compilations
    rest = list(stream)
    each = (time.perf_counter() - middle) / len(rest)

    print(model.tokenizer.decode([*prompt, first, *rest]))
    print(f"\nfirst token: {middle - start:.2f} s, {compiled} kernels compiled")
    again = fuser.stats().compilations - compiled
    print(f"later tokens: {1e3 * each:.1f} ms each, {again} kernels compiled")


if __name__ == "__main__":
    main()
