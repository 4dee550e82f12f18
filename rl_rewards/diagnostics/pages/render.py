"""Rendering a page and its plots. A page is one file, which runs no script and loads nothing.

A plot's title and the texts from the user's data go in the HTML, where Jinja escapes them.
"""

import base64
import io
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rl_rewards.diagnostics.pages.text import number, percent, plural, visible

P = ParamSpec("P")

BLUE, TEAL, AMBER, RED, GREY = "#2563eb", "#0d9488", "#d97706", "#dc2626", "#94a3b8"
PALE, TEXT = "#e5e9f0", "#556070"

_PLOT_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#cbd2dc",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": TEXT,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.xmargin": 0.015,
    "font.sans-serif": ["Segoe UI", "Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "grid.color": PALE,
    "legend.frameon": False,
    "legend.labelcolor": TEXT,
    "lines.linewidth": 1.8,
    "svg.fonttype": "none",
    "svg.hashsalt": "rl-rewards",  # A fixed salt makes the same input give the same file.
    "xtick.color": "#cbd2dc",
    "xtick.labelcolor": TEXT,
    "ytick.labelcolor": TEXT,
    "ytick.left": False,
}


def render(template: str, **values: Any) -> str:
    """Fill in one of the files in `templates`, and return the page."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, percent=percent, plural=plural)
    return visible(environment.get_template(template).render(values))


def plot(width: float, height: float) -> Callable[[Callable[Concatenate[Axes, P], None]], Callable[P, str]]:
    """Turn a function that draws on axes into one that returns an <img>'s `src`. Sizes are in inches."""

    def decorate(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
        @wraps(draw)
        def image(*args: P.args, **kwargs: P.kwargs) -> str:
            svg = io.BytesIO()
            with matplotlib.rc_context(_PLOT_STYLE):
                figure = Figure(figsize=(width, height), layout="constrained")
                draw(figure.add_subplot(), *args, **kwargs)
                figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
            return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

        return image

    return decorate


def legend_above(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2, handlelength=1.2)


def label_run_axis(axes: Axes, unit: str) -> None:
    """Label an x axis that shows a run's steps or its time."""
    axes.set_xlabel(unit)
    ticks = MaxNLocator("auto", integer=unit == "step", steps=[1, 2, 5, 10], min_n_ticks=1)
    axes.xaxis.set_major_locator(ticks)
