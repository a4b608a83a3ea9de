"""The book's Sphinx extension: the execution cache, offline maths, notebooks and typography."""

import hashlib
import re
import shutil
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import notebooks
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config

ROOT = Path(__file__).resolve().parents[2]
MATHJAX = "tex-svg-full.js"


def cache_path(root: Path = ROOT) -> Path:
    """Where executed pages are kept. It moves whenever the package or its environment changes."""
    digest = hashlib.sha256()
    files = (p for p in root.glob("polgrad/**/*") if p.is_file() and "__pycache__" not in p.parts)
    for path in [*sorted(files), root / "book/requirements.txt"]:
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return root / "_build" / "cache" / digest.hexdigest()[:16]


def _configure(app: Sphinx, config: Config) -> None:
    config.nb_execution_cache_path = str(cache_path())
    config.mathjax_path = MATHJAX
    config.html_static_path.append(str(Path(__file__).parent / "static"))


def _copy_mathjax(app: Sphinx, error: Exception | None) -> None:
    # One file holds all of MathJax, fonts included, so the site makes no outside request.
    if error is None and app.builder.format == "html":
        files = distribution("sphinx-mathjax-offline").files or []
        source = next(file for file in files if file.name == MATHJAX).locate()
        shutil.copyfile(source, Path(app.outdir, "_static", MATHJAX))


def _drop_thebe(app: Sphinx, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    # The book does not use Thebe, whose inline script is added twice and throws on every page.
    context["script_files"][:] = [
        script
        for script in context["script_files"]
        if "thebe" not in f"{script.filename} {script.attributes.get('body')}".lower()
    ]


def _keep_punctuation_with_maths(app: Sphinx, tree: nodes.document, page: str) -> None:
    # A browser may break the line after a formula, and leave its full stop alone on the next.
    for formula in list(tree.findall(nodes.math)):
        parent, at = formula.parent, formula.parent.index(formula)
        after = parent[at + 1] if at + 1 < len(parent) else None
        if isinstance(after, nodes.Text) and (stop := re.match(r"[.,;:?)]+", after)):
            both = nodes.inline("", "", formula, nodes.Text(stop[0]), classes=["unbroken"])
            parent[at : at + 2] = [both, nodes.Text(after[stop.end() :])]


def _write_notebooks(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.format == "html":
        notebooks.write(Path(app.outdir, "notebooks"), notebooks.repository(), overwrite=True)


def _add_buttons(app: Sphinx, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    if not page.startswith("book/"):
        return
    path = page.removeprefix("book/") + ".ipynb"
    links = {"Download this page as a notebook": context["pathto"](f"notebooks/{path}", 1)}
    if repo := notebooks.repository():  # the Pages workflow pushes the branch "notebooks"
        links["Colab"] = f"https://colab.research.google.com/github/{repo}/blob/notebooks/{path}"
        links["Binder"] = f"https://mybinder.org/v2/gh/{repo}/notebooks?labpath={path}"
    context["header_buttons"][:0] = [
        {
            "type": "link",
            "url": url,
            "text": ".ipynb" if k == 0 else name,
            "icon": "fas fa-download" if k == 0 else "fas fa-rocket",
            "tooltip": name if k == 0 else f"Run this page on {name}",
            "label": "notebook-button",
        }
        for k, (name, url) in enumerate(links.items())
    ]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_css_file("polgrad.css")
    app.add_js_file("polgrad.js", priority=100, loading_method="defer")  # before MathJax
    app.connect("config-inited", _configure, priority=1)
    app.connect("doctree-resolved", _keep_punctuation_with_maths)
    app.connect("html-page-context", _drop_thebe, priority=900)
    app.connect("html-page-context", _add_buttons, priority=900)
    app.connect("build-finished", _copy_mathjax)
    app.connect("build-finished", _write_notebooks)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
