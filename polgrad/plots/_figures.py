"""Matplotlib figures that take on the page's text colour."""

import html
import io
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from polgrad.plots._style import INK, RC, Picture


def figure(columns: int = 1, rows: int = 1, *, height: float = 3.0, **subplots: Any) -> Any:
    """A figure and its axes, as from ``plt.subplots``. ``height`` is in inches for each row.

    It switches matplotlib's settings to the book's style, for what is drawn on the axes later.
    """
    matplotlib.rcParams.update(RC)
    fig = Figure(figsize=(6.0 if columns == 1 else 7.4, height * rows), layout="constrained")
    return fig, fig.subplots(rows, columns, **subplots)


def band(ax: Axes, curves: Tensor | Sequence[Tensor], *, x: Any = None, **line: Any) -> None:
    """Draw the median of several runs' curves, over a band from their lowest to their highest."""
    runs = torch.stack(list(curves)).detach().cpu().double()
    x = range(runs.shape[1]) if x is None else x
    (median,) = ax.plot(x, runs.quantile(0.5, dim=0), **line)
    ax.fill_between(x, runs.amin(0), runs.amax(0), color=median.get_color(), alpha=0.18, lw=0)


def show(fig: Figure, alt: str) -> Picture:
    """The figure as inline SVG. ``alt`` says what it shows, for readers who cannot see it."""
    if not isinstance(alt, str) or not alt.strip():
        raise ValueError(f"alt got {alt!r}; pass a sentence that says what the figure shows")
    file = io.StringIO()
    with matplotlib.rc_context({**RC, "svg.hashsalt": alt}):  # the same ids on every run
        fig.savefig(file, format="svg", transparent=True)
    root, body = file.getvalue().split("<svg", 1)[1].split(">", 1)
    # Inline, the style element would apply to the whole page, and the group ids would repeat.
    body = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", body, flags=re.S)
    body = re.sub(r'<g id="[^"]*"', "<g", body).replace(INK, "currentColor")
    box = root[root.index("viewBox=") :].split('"')[1]
    style = f"width:100%;max-width:{fig.get_figwidth() * 100:.0f}px;display:block;margin:auto"
    return Picture(
        f'<svg viewBox="{box}" role="img" aria-label="{html.escape(alt)}" class="polgrad-figure" '
        f'stroke-linejoin="round" style="{style}">{" ".join(body.split())}',
        alt,
    )
