"""Products that have work beside them join its fusion."""

import pytest
import torch
import torch.nn.functional as F

from tests.torch_backend.harness import assert_matches, check, compiled, stayed


def test_the_logits_of_a_loss_are_never_stored(monkeypatch):
    from fuser import pipeline

    def watched(*given, compile_fusion=pipeline.compile_fusion, **keywords):
        made.append(compile_fusion(*given, **keywords))
        return made[-1]

    made = []
    monkeypatch.setattr(pipeline, "compile_fusion", watched)
    x, w, labels = torch.randn(3, 200, 24), torch.randn(501, 24) / 5, torch.randint(501, (600,))
    labels[5] = -100
    report = check(lambda x, w, y: F.cross_entropy(F.linear(x, w).flatten(0, 1), y), x, w, labels)
    assert not report.stayed
    assert all(
        sum(size.value > 1 for size in tensor.shape) < 2
        for kernel in made[0].kernels
        for tensor in kernel.segment.outputs
    )


def test_training_through_attention():
    def attention(q, k, v, bias):
        scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
        return scores.unflatten(0, q.shape[:2]).softmax(-1) @ v

    def results(function):
        y = function(*inputs)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    shapes = *[(2, 4, 70, 16)] * 3, (70, 70)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ours, reports = compiled(attention)
    assert_matches(results(ours), results(attention))
    assert not stayed(reports)


@pytest.mark.usefixtures("evaluated")
@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (lambda x: x @ x, {"aten.mm"}),
        (lambda x: (x.bfloat16() @ x.bfloat16()).relu().sum() > 0, {"aten.mm"}),
        (lambda x: torch.addmm(x * torch.nan, x, x, beta=0) > 1e9, {"aten.addmm"}),
        (lambda x: (x @ x).relu(), set()),
        (lambda x: torch.addmv(x[0], x, x[1], alpha=2, beta=3), set()),
    ],
)
def test_which_products_stay(function, stays):
    x = torch.randint(-3, 4, (256, 256)).float()
    assert stayed([check(function, x)]).keys() == stays
