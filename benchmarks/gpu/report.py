"""The stored figures as the tables of docs/cuda.md."""

import re
from statistics import geometric_mean

from benchmarks.tables import duration, table

# The pointwise kernels and forward norms of the benchmark set.
STREAMING = (
    *("bias_gelu", "silu_mul", "add_alpha", "rope", "silu_mul_bf16"),
    *("softmax", "layer_norm", "residual_rms_norm", "rms_norm_bf16"),
)
_BLOCK = re.compile(r"(<!-- begin gpu -->\n).*?(\n<!-- end gpu -->)", re.DOTALL)


def fill(page, results):
    return _BLOCK.sub(lambda match: match[1] + render(results) + match[2], page)


def render(results):
    parts = [table(("Measure", "Goal", "Measured"), _goals(results))]
    if results:
        parts.insert(0, f"On one {results['gpu']}, with torch {results['torch']}:")
        checks = [(name, text.partition("\n")[0]) for name, text in results["checks"].items()]
        parts += [table(("Check", "Outcome"), checks), *_details(results)]
    return "\n\n".join(parts)


def _share(row):
    return row["device"]["copy"] / row["device"]["fuser"]


def _speed(row):
    return min(row["device"][peer] for peer in ("eager", "torch.compile")) / row["device"]["fuser"]


def _goals(results):
    kernels, rows, steps = (results.get(part, {}) for part in ("kernels", "rows", "training"))
    shares = [_share(row) for row in (*rows.values(), *map(kernels.get, STREAMING)) if row]
    speeds = [_speed(row) for row in kernels.values()]
    hosts = [row["host"] for row in kernels.values()]
    # Eager PyTorch runs this workload as one op.
    one_op = [kernels["add_alpha"]["host"]] if "add_alpha" in kernels else []
    pairs = [(row, steps.get(name.replace("fuser", "inductor"))) for name, row in steps.items()]
    pairs = [(ours, theirs) for ours, theirs in pairs if theirs and ours is not theirs]

    def line(measure, goal, summary, values, form=".2f"):
        return measure, goal, format(summary(values), form) if values else "Not measured"

    def ratios(pairs, key):
        return [ours[key] / theirs[key] for ours, theirs in pairs]

    def over(peer, times):
        return [each["fuser"] / each[peer] for each in times]

    mean = geometric_mean
    return [
        line(
            "Pointwise kernels and forward norms: least share of a copy", "90%", min, shares, ".0%"
        ),
        line("The benchmark set's speed over the better peer: mean", "1.15", mean, speeds),
        line("The same: least", "0.95", min, speeds),
        line("Host time of one op, over eager's", "under 1", max, over("eager", one_op)),
        line("Host time over `torch.compile`'s: mean", "0.25", mean, over("torch.compile", hosts)),
        line("A training step's time over Inductor's: most", "1", max, ratios(pairs, "step")),
        line("Its first call's time over Inductor's: most", "0.33", max, ratios(pairs, "first")),
    ]


def _details(results):
    peers = ("fuser", "eager", "torch.compile")
    for part, title in (("kernels", "Workload"), ("rows", "Rows")):
        yield table(
            (title, *peers, "Share of a copy"),
            (
                (name, *(duration(row["device"].get(p)) for p in peers), f"{_share(row):.0%}")
                for name, row in results[part].items()
            ),
        )
    steps = results["training"].items()
    lines = ((name, duration(row["step"]), duration(row["first"])) for name, row in steps)
    yield table(("Training", "A step", "The first"), lines)
