"""Whole models under torch.compile, at batch 1 in float32."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from fuser.runtime.building import backlog

TOKENS = 128
# A case's shape is the number of tokens in a call. The one of a decode step is the last of them.
PROMPT, DECODE = (TOKENS,), (1,)


class Model(NamedTuple):
    title: str
    repository: str
    generates: bool


MODELS = {
    "distilgpt2": Model("distilgpt2", "distilbert/distilgpt2", True),
    "bert": Model("BERT base", "google-bert/bert-base-uncased", False),
    "smollm2": Model("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", True),
}


class ModelWorker:
    """One model under one back end, or under none, in the contender's process."""

    def __init__(self, backend: str | None):
        self._backend = backend
        self._reports = []

    def first_call(self, name: str) -> float:
        self._load(name)
        start = time.perf_counter()
        self._compiled()(self._tokens)
        return time.perf_counter() - start

    def prepare(self, name: str, shape: list[int]) -> dict[str, int]:
        """Compile and check the result. Gives the counts of fuser's last graph."""
        import torch

        self._load(name)
        bind = self._prompt if tuple(shape) == PROMPT else self._decode
        self._call = bind(self._compiled())
        # A graph keeps its buffers from the second call on, so that is the one to check.
        self._call()
        backlog.finish()
        torch.testing.assert_close(self._call(), bind(self._eager)(), rtol=1e-3, atol=1e-3)
        counts = ("fused", "ops", "fusions", "distinct_fusions")
        return {count: getattr(report, count) for report in self._reports for count in counts}

    def turn(self, seconds: float) -> float:
        end, times = time.perf_counter() + seconds, []
        while not times or time.perf_counter() < end:
            times.append(self._timed())
        return statistics.median_low(times)

    def _load(self, name: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        model = MODELS[name]
        kind = transformers.AutoModelForCausalLM if model.generates else transformers.AutoModel
        self._eager = kind.from_pretrained(model.repository, dtype=torch.float32).eval()
        torch.manual_seed(0)
        self._tokens = torch.randint(1000, 20000, (1, TOKENS))

    def _compiled(self) -> Callable:
        import torch

        if self._backend is None:
            return self._eager
        options = {"report": self._reports.append} if self._backend == "fuser" else None
        return torch.compile(self._eager, backend=self._backend, options=options)

    def _prompt(self, model: Callable) -> Callable:
        return lambda: model(self._tokens)[0]

    def _decode(self, model: Callable) -> Callable:
        # A step at another length first makes the cache's length dynamic, as in generate().
        cache = self._eager(self._tokens[:, :-2]).cache
        before, last = (token.clone() for token in self._tokens[0, -2:].view(-1, 1, 1))
        model(before, cache=cache)
        saved = [(layer, layer.keys, layer.values) for layer in cache.layers]

        def step():
            for layer, keys, values in saved:
                layer.keys, layer.values = keys, values
            return model(last, cache=cache)[0]

        return step

    def _timed(self) -> float:
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start
