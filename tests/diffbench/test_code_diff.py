"""Renumbering makes no noise, and hides no change."""

import re

import pytest

from fuser.tools.diffbench.code_diff import Diff, compare_text
from fuser.tools.workloads import CORE

BASE = """\
static void run(const float *restrict T0, float *restrict T1, int64_t i0) {
    for (int64_t j = 0; j < i0; j++) {
        const f32x8 v0 = load_f32x8(&T0[j]);  // model.py:3
        const f32x8 v1 = exp_f32x8(v0);
        store_f32x8(&T1[j], v0 - v1);
    }
    const f32x8 v0 = splat_f32x8(1.5f);
    store_f32x8(T1, v0);
}
"""


def renumbered(text, step=7):
    return re.sub(r"\b([vTti])(\d+)(?![\dx])", lambda m: f"{m[1]}{int(m[2]) + step}", text)


def changed_lines(base, head):
    verdict, hunks = compare_text(base, head)
    lines = Diff("", "c", hunks).unified()
    return verdict, [line[0] + line[1:].strip() for line in lines if line[0] in "+-"]


def test_comments_are_not_code():
    assert changed_lines(BASE, "// new\n\n" + BASE.replace(":3", ":40")) == ("same", [])


@pytest.mark.parametrize("head", [renumbered(BASE), BASE.replace("v1", "grown")])
def test_other_names_are_only_that(head):
    assert changed_lines(BASE, head) == ("renamed only", [])


def test_a_name_may_mean_another_thing_in_the_next_scope():
    loop, rest = BASE.split("    }\n")
    assert changed_lines(BASE, f"{loop}    }}\n{rest.replace('v0', 'v9')}")[0] == "renamed only"


def test_a_new_line_is_all_that_shows_though_every_name_moves():
    head = renumbered(BASE).replace("        store", "        const int v0 = 0;\n        store")
    assert changed_lines(BASE, head) == ("changed", ["+const int v0 = 0;"])


@pytest.mark.parametrize(
    ("old", "new"),
    [("v0 - v1", "v1 - v0"), ("v0 - v1", "v0 - v0"), ("&T1[j]", "&T0[j]"), ("1.5f", "2.5f"),
     ("exp_f32x8", "exp2_f32x8"), ("f32x8 v1", "f32x4 v1"), ("j < i0", "j <= i0")],
)  # fmt: skip
def test_a_true_change_shows_through_renumbering(old, new):
    verdict, lines = changed_lines(BASE, renumbered(BASE.replace(old, new)))
    assert verdict == "changed" and len(lines) == 2
    assert old in lines[0] and renumbered(new) in lines[1]


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("name", ["layer_norm_backward", "transpose_add", "rope"])
def test_real_kernels_renumbered(name, target):
    workload = CORE[name]
    inputs = workload.make_inputs(tuple(min(size, 8) for size in workload.medium))
    source = workload.define().inspect(inputs, target).kernels[0].source
    head = re.sub(r"\b([vTt])(\d+)", lambda m: f"{m[1]}{int(m[2]) + 100}", source)
    assert changed_lines(source, head) == ("renamed only", [])


def test_ptx_registers_are_names_too():
    base = "ld.global.f32 %f1, [%rd4];\nsub.f32 %f3, %f1, %f2;\n@%p1 bra $L__BB0_2;\nst %f3;"
    head = base.replace("%f", "%f1").replace("BB0_2", "BB0_5")
    assert compare_text(base, head, "ptx")[0] == "renamed only"
    assert compare_text(base, head.replace("st %f13", "st %f11"), "ptx")[0] == "changed"


def test_helpers_that_move_make_no_noise_and_hide_no_change():
    a, b = (f"INLINE float {n}(float x) {{\n    return {n}f(x);\n}}\n" for n in ("sin", "cos"))
    head = b + a + BASE.replace("1.5f", "2.5f")
    changed = [f"{sign}const f32x8 v0 = splat_f32x8({n}.5f);" for sign, n in ("-1", "+2")]
    assert changed_lines(a + b + BASE, head) == ("changed", changed)
    assert changed_lines(a + b + BASE, a.replace("sinf", "tanf") + b + BASE) == (
        "changed",
        ["-return sinf(x);", "+return tanf(x);"],
    )
