"""Time whole models under torch.compile against eager and Inductor: python -m benchmarks.models

Batch 1, float32. Each contender has a process of its own, and they take turns.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import platformdirs
from rich.progress import track

from benchmarks.contenders import Contender
from benchmarks.processes import Process
from benchmarks.results import describe_machine

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}
PARTS = ("prompt", "decode", "first-call")
TOKENS = 128

_TURN_SECONDS = 0.2
_PRODUCTS = {f"aten::{op}" for op in ("mm", "addmm", "bmm", "baddbmm")}


class ModelWorker:
    """One model under one back end, in the contender's process."""

    def __init__(self, model: str, backend: str | None):
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        name, kind = MODELS[model]
        self._eager = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
        self._backend = backend
        torch.manual_seed(0)
        self._tokens = torch.randint(1000, 20000, (1, TOKENS))

    def _compiled(self) -> Callable:
        import torch

        return torch.compile(self._eager, backend=self._backend) if self._backend else self._eager

    def first_call(self) -> float:
        start = time.perf_counter()
        self._compiled()(self._tokens)
        return time.perf_counter() - start

    def prepare(self, part: str) -> None:
        """Compile, and check the result."""
        import torch

        bind = self._prompt if part == "prompt" else self._decode
        self._call = bind(self._compiled())
        torch.testing.assert_close(self._call(), bind(self._eager)(), rtol=1e-3, atol=1e-3)

    def _prompt(self, model: Callable) -> Callable:
        return lambda: model(self._tokens)[0]

    def _decode(self, model: Callable) -> Callable:
        # A few steps first make the cache's length dynamic, as it is in generate().
        cache = self._eager(self._tokens[:, :-3]).cache
        steps = [token.clone() for token in self._tokens[0, -3:].view(-1, 1, 1)]
        for token in steps:
            model(token, cache=cache)
        saved = [(layer, layer.keys, layer.values) for layer in cache.layers]

        def step():
            for layer, keys, values in saved:
                layer.keys, layer.values = keys, values
            return model(steps[0], cache=cache)[0]

        return step

    def turn(self) -> dict[str, float]:
        import torch

        self._call()  # wakes the threads
        end, times = time.perf_counter() + _TURN_SECONDS, []
        while not times or time.perf_counter() < end:
            times.append(self._timed())
        with torch.autograd.profiler.profile() as profile:
            profiled = self._timed()
        inside = sum(e.cpu_time_total for e in profile.function_events if _is_top_product(e))
        return {"whole": statistics.median(times), "outside": profiled - inside * 1e-6}

    def _timed(self) -> float:
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start


def _is_product(event) -> bool:
    return event.name in _PRODUCTS or event.name.startswith("aten::_scaled_dot_product")


def _is_top_product(event) -> bool:
    found = _is_product(event)
    while found and (event := event.cpu_parent):
        found = not _is_product(event)
    return found


def _contender(model: str, backend: str | None) -> Contender:
    name = backend or "eager"
    options, quiet_profiler = {"model": model, "backend": backend}, {"KINETO_LOG_LEVEL": "6"}
    return Contender(name, f"models-{name}", "models", options, quiet_profiler)


def _ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    ratios = [t / o for t, o in zip(theirs, ours, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f}× ({low:.2f}–{high:.2f})"


def warm_calls(model: str, part: str, options: argparse.Namespace) -> Iterator[list[str]]:
    """A row for the whole call, and one for its time outside matrix products and attention."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(Process(_contender(model, backend), options.caches))
            for backend in ("fuser", None, "inductor")
        ]
        for process in processes:
            process.ask("prepare", part)
        turns = {process: [] for process in processes}
        # No thread redraws the bar: it would take a core from whoever is being timed.
        for n in track(
            range(options.rounds), f"{model} {part}", auto_refresh=False, transient=True
        ):
            for process in processes[n % 3 :] + processes[: n % 3]:
                turns[process].append(process.ask("turn"))
    for measure in ("whole", "outside"):
        times = [[turn[measure] for turn in turns[process]] for process in processes]
        medians = [f"{statistics.median(each) * 1e3:.1f}" for each in times]
        yield [model, part, measure, *medians, *(_ratio(each, times[0]) for each in times[1:])]


def first_calls(model: str) -> list[str]:
    seconds = []
    for backend in ("fuser", "aot_eager", "inductor"):
        with (
            tempfile.TemporaryDirectory() as empty,
            Process(_contender(model, backend), Path(empty)) as process,
        ):
            seconds.append(process.ask("first_call"))
    return [model, *(f"{each:.1f}" for each in seconds), f"{seconds[0] / seconds[2]:.2f}"]


def _print_header(*names: str) -> None:
    print()
    _print_row(names)
    _print_row(["---"] * len(names))


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=30, help="default: %(default)s")
    parser.add_argument(
        "--caches",
        type=lambda path: Path(path).resolve(),
        default=platformdirs.user_cache_path("fuser-benchmarks"),
        help="where compiled code is kept between runs (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    if options.rounds < 2:
        parser.error("--rounds must be at least 2.")

    print("; ".join(f"{name}: {value}" for name, value in describe_machine().items()))
    if parts := [part for part in options.parts if part != "first-call"]:
        times = (f"{name}, ms" for name in ("fuser", "eager", "Inductor"))
        _print_header("Model", "Call", "Time", *times, "Speed over eager", "Speed over Inductor")
        for model in options.models:
            for part in parts:
                if part == "prompt" or MODELS[model][1] == "AutoModelForCausalLM":
                    for row in warm_calls(model, part, options):
                        _print_row(row)
    if "first-call" in options.parts:
        _print_header("Model", "fuser, s", "aot_eager, s", "Inductor, s", "Share of Inductor's")
        for model in options.models:
            _print_row(first_calls(model))


if __name__ == "__main__":
    main()
