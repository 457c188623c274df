"""The pages of both tools, in a real browser."""

import itertools
import runpy
import shutil
from dataclasses import replace

import numpy as np
import pytest

from fuser import FusionDefinition
from fuser.tools.diffbench import page as diff_page
from fuser.tools.diffbench.code_diff import compare_code
from fuser.tools.diffbench.comparison import Comparison, Outcome, Trouble
from fuser.tools.diffbench.records import KernelCode, Record
from fuser.tools.diffbench.timing import TimeChange
from fuser.tools.inspection.contents import Graph, GraphStep
from fuser.tools.inspection.drawing import draw
from fuser.tools.inspection.page import render_page

AWKWARD = '<script>alert("é")\'&amp;'
SCRIPT = """\
from fuser import FusionDefinition
with FusionDefinition() as fd:
    x = fd.define_tensor([-1, -1], True)
    y = fd.ops.segment_set(fd.ops.sqrt(x))  # </script><script>alert(1)</script>
    fd.add_output(fd.ops.tanh(y))
"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and fails the test if that fetches anything, raises or shows an alert."""
    surprises, path = [], tmp_path / "page.html"

    def open_page(html, scheme="light"):
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(color_scheme=scheme, offline=True)
        page.on("pageerror", surprises.append)
        page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url == path.as_uri() or surprises.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not surprises


@pytest.fixture
def report(tmp_path):
    path = tmp_path / "*" / f"{AWKWARD}.py"
    path.parent.mkdir()
    path.write_text(SCRIPT)
    return runpy.run_path(str(path))["fd"].inspect([((8, 64), "float32")])


def test_a_click_on_an_op_lights_its_lines(show, report):
    page = show(report.to_html())
    page.locator("[data-name=tanh]").click()
    assert page.locator(".user .lit").all_inner_texts() == [SCRIPT.splitlines()[4]]
    lit = page.locator(".generated .lit")
    assert lit.first.is_visible() and "tanh" in lit.first.inner_text()
    assert "Kernel 1" in page.locator(".generated [aria-selected=true]").inner_text()
    page.locator(".user .used[data-line='4']").click()
    assert "sqrt" in page.locator(".op.lit").first.text_content()
    assert page.locator("path.cut").count() == 1


def test_helpers_are_folded(show, report):
    page = show(report.to_html())
    visible = page.locator(".generated .code:visible").all_inner_texts()
    assert "elements_tasks" in "".join(visible) and "typedef" not in "".join(visible)
    page.locator(".generated summary:visible").first.click()
    assert "typedef" in page.locator(".generated details[open]").inner_text()


def test_a_graph_leads_to_its_fusions(show, report):
    steps = (
        GraphStep("exp", AWKWARD, None, (), ("float32[4]",), AWKWARD, 1, 0.25, 0.25),
        GraphStep("aten.mm", None, AWKWARD, (0,), ("float32[4]",), AWKWARD, 2, 0.75, 0.75),
    )
    graph = Graph("forward graph", "forward", "", 1, (), 1.0, steps, ())
    page = show(render_page("model", [report, replace(report, name=AWKWARD)], graphs=[graph]))
    slowest, other = page.locator(".whole tr").all_inner_texts()[1:]
    assert "75.0%" in slowest and f"PyTorch: {AWKWARD}" in slowest and "25.0%" in other
    page.locator(".whole a").click()
    assert page.locator("h2:visible").inner_text() == AWKWARD


def test_names_and_source_stay_text(show, report):
    page = show(report.to_html())
    assert page.locator("h2").inner_text() == f"{AWKWARD}.py:3"
    assert page.locator(".path").inner_text().endswith(f"*/{AWKWARD}.py")
    assert "</script><script>alert(1)</script>" in page.locator(".user").inner_text()
    assert page.locator("script").count() == 1


def test_tabs_fusions_and_both_colour_schemes(show, report):
    def brightness(page, style):
        colour = page.evaluate(f"getComputedStyle(document.body).{style}")
        return sum(map(int, colour[4:-1].split(","))) / 3

    for scheme, sign in (("light", 1), ("dark", -1)):
        page = show(render_page("two", [report, report]), scheme)
        assert sign * (brightness(page, "backgroundColor") - brightness(page, "color")) > 150
    page.select_option("#fusion", index=1)
    assert [article.is_visible() for article in page.locator("article").all()] == [False, True]
    page.get_by_role("tab", name="Exact map").click()
    assert page.locator("svg .chosen:visible").count() == 2


def test_an_op_can_be_found_in_a_big_graph(show):
    with FusionDefinition() as fd:
        x = y = fd.define_tensor([-1])
        for _ in range(300):
            y = y * x + 1
        fd.add_output(fd.ops.abs(y))
    page = show(fd.inspect([((8,), "float32")]).to_html())
    page.get_by_label("Find an op").fill("abs")
    page.keyboard.press("Enter")
    box, pane = page.locator(".op.lit").bounding_box(), page.locator(".graph").bounding_box()
    assert pane["y"] < box["y"] < pane["y"] + pane["height"]


def test_boxes_never_overlap_and_edges_point_down():
    rng = np.random.default_rng(0)
    parents = {str(n): [str(p) for p in rng.integers(0, n, 2 * (n > 5))] for n in range(1, 120)}
    parents = {"0": []} | parents
    drawing = draw(parents, {name: rng.integers(40, 200) for name in parents}, 40, 20)
    boxes = drawing.boxes
    assert all(boxes[p].y < boxes[name].y for name in parents for p in parents[name])
    assert all(box.width / 2 <= box.x <= drawing.width - box.width / 2 for box in boxes.values())
    for a, b in itertools.combinations(boxes.values(), 2):
        assert a.y != b.y or abs(a.x - b.x) > (a.width + b.width) / 2


def test_the_page_of_diff_bench(show):
    base, head = (
        Record(AWKWARD, [], kernels=[KernelCode(f"int n = a {op} b;  // </td>", 3, *[None] * 4)])
        for op in "<>"
    )
    slower = TimeChange(1.0, 1.5, 1.5, 1.4, 1.6, 24, "slower")
    outcome = Outcome(AWKWARD, base, head, *compare_code(base, head), call=slower)
    problem = Trouble("base", AWKWARD, "<script>alert(2)</script>")
    comparison = Comparison(AWKWARD, "b", "c", "M", 1, 0.05, False, [outcome], [problem])
    page = show(diff_page.to_html(comparison), "dark")
    assert page.locator(".verdict").inner_text() == f"1 regression: {AWKWARD} runs 50% slower."
    assert page.locator(".diff mark").all_inner_texts() == ["<", ">"]
    old, new = (mark.bounding_box() for mark in page.locator(".diff mark").all())
    assert old["y"] == new["y"] and old["x"] < new["x"]
    point, band = page.locator(".point").bounding_box(), page.locator(".band").bounding_box()
    assert point["x"] > band["x"] + band["width"]
    assert page.locator("script").count() == 0
