"""The manual as a site: `sphinx-build -W -c docs . docs/_build`, from the top of a built clone.

The sources are the pages as they lie in the repository, so the same links work in both places.
"""

import re
import shutil
from pathlib import Path

project = html_title = "fuser"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md"]

myst_heading_anchors = 4
default_role = "code"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True}
python_use_unqualified_type_names = True
add_module_names = False

html_theme = "furo"
html_copy_source = html_show_copyright = False


def add_navigation(app, name, source):
    """The README's tables of pages are the site's navigation. A page they lack is a warning."""
    if name != root_doc:
        return
    for part in source[0].partition("\n## Manual\n")[2].split("\n### ")[1:]:
        pages = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", part, re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in pages)
        source[0] += (
            f"\n```{{toctree}}\n:hidden:\n:caption: {part.splitlines()[0]}\n\n{entries}```\n"
        )


def add_index(app, error):
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
