"use strict";

const all = (root, selector) => [...root.querySelectorAll(selector)];

// A row of tabs shows one of the panels that follow it.
function openTab(button) {
  const row = button.parentElement;
  const panels = all(row.parentElement, ":scope > [role=tabpanel]");
  [...row.children].forEach((each, number) => {
    each.setAttribute("aria-selected", each === button);
    panels[number].hidden = each !== button;
  });
}

// Unlike scrollIntoView, this moves only the element's own pane.
function reveal(element) {
  const pane = element.closest(".scroll");
  const inner = element.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    pane.scrollTop += inner.top - outer.top - outer.height / 3;
  }
  if (element.matches(".op") && (inner.left < outer.left || inner.right > outer.right)) {
    pane.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}

function connect(explorer) {
  const ops = all(explorer, ".op");
  const graph = explorer.querySelector(".graph svg");
  const status = explorer.querySelector(".status");
  const place = (element) => `${element.dataset.file}:${element.dataset.line}`;
  const tensorsOf = (line) => line.dataset.tensors.split(" ");

  function select(chosen) {
    const names = new Set(chosen.map((op) => op.dataset.tensor));
    const places = new Set(chosen.map(place));
    const userLines = all(explorer, ".used").filter((line) => places.has(place(line)));
    const generated = all(explorer, "[data-tensors]")
      .filter((line) => tensorsOf(line).some((name) => names.has(name)));
    const edges = all(graph, "path")
      .filter(({ dataset }) => names.has(dataset.from) || names.has(dataset.to));
    all(explorer, ".lit").forEach((element) => element.classList.remove("lit"));
    [chosen, userLines, generated, edges].flat().forEach((each) => each.classList.add("lit"));

    const first = generated.find((line) => !line.closest("[role=tabpanel]").hidden) ?? generated[0];
    if (first) {
      first.closest("details")?.setAttribute("open", "");
      const panel = first.closest("[role=tabpanel]");
      openTab(all(explorer, ".generated .tabs button")[panel.dataset.kernel]);
    }
    [chosen[0], userLines[0], first].filter(Boolean).forEach(reveal);
    const subject = chosen.length === 1 ? chosen[0].dataset.tensor : `${chosen.length} ops`;
    status.textContent = first
      ? `${subject}: ${generated.length} generated line${generated.length === 1 ? "" : "s"}`
      : `${subject}: no line of a kernel. Views become indices, and libraries have no source here.`;
  }

  let scale = 1;
  function zoom(wanted) {
    const pane = graph.parentElement;
    const middle = (pane.scrollTop + pane.clientHeight / 2) / scale;
    scale = Math.min(Math.max(wanted, 0.05), 3);
    graph.setAttribute("width", graph.viewBox.baseVal.width * scale);
    graph.setAttribute("height", graph.viewBox.baseVal.height * scale);
    pane.scrollTop = middle * scale - pane.clientHeight / 2;
  }

  explorer.addEventListener("click", ({ target }) => {
    const op = target.closest(".op");
    const userLine = target.closest(".used");
    const generated = target.closest("[data-tensors]");
    if (op) select([op]);
    if (userLine) select(ops.filter((each) => place(each) === place(userLine)));
    if (generated) select(ops.filter((each) => tensorsOf(generated).includes(each.dataset.tensor)));
    if (target.dataset.zoom) zoom(scale * target.dataset.zoom);
  });

  let found = -1;
  explorer.addEventListener("keydown", ({ key, target }) => {
    if (key !== "Enter") return;
    if (target.matches(".op")) select([target]);
    if (!target.matches("input")) return;
    const wanted = target.value.trim().toLowerCase();
    const matches = ops.filter(({ dataset }) =>
      dataset.tensor.toLowerCase() === wanted || dataset.name.toLowerCase().includes(wanted));
    if (matches.length) select([matches[++found % matches.length]]);
    else status.textContent = "No op has that name.";
  });
}

all(document, ".explorer").forEach(connect);
all(document, ".tabs button").forEach((button) => {
  button.addEventListener("click", () => openTab(button));
});

const chooser = document.querySelector("#fusion");
function openFusion() {
  all(document, "article").forEach((article, n) => (article.hidden = n !== chooser.selectedIndex));
}
chooser?.addEventListener("change", openFusion);
all(document, "[data-fusion]").forEach((link) => {
  link.addEventListener("click", () => {
    chooser.value = link.dataset.fusion;
    openFusion();
    chooser.scrollIntoView();
  });
});
