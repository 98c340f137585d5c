"""A report's pictures, as PNG files' bytes."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from trouper.api.league import Standings
from trouper.report.groups import Group

MOST_COLOURS, _LONGEST_LABEL, _MOST_NAMES = 20, 64, 30
_ACROSS = {"env_steps": "Steps", "seconds": "Seconds of training"}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs is still a name.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


def colour(rank: int) -> str:
    """Grey for all but the best groups."""
    shade = matplotlib.colormaps["tab20"](rank % 10 * 2 + rank // 10)
    return matplotlib.colors.to_hex(shade) if rank < MOST_COLOURS else "#cccccc"


def curves(title: str, groups: Sequence[Group], metric: str) -> bytes:
    named = groups[:MOST_COLOURS]
    with _drawing(10, 3.8 + 0.18 * (len(named) + 1) // 2) as (figure, png):
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (across, label) in zip(panels, _ACROSS.items(), strict=True):
            for rank, group in reversed(list(enumerate(groups))):
                _draw(axes, group, across, metric, colour(rank))
            axes.set_xlabel(label)
            axes.grid(alpha=0.25)
        panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].set_ylabel(_short(metric))
        figure.suptitle(_short(title))
        lines = [Line2D([], [], color=colour(rank), linewidth=2) for rank in range(len(named))]
        labels = [f"{rank}. {_short(group.label)}" for rank, group in enumerate(named, 1)]
        figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    return png.getvalue()


def league(title: str, table: Standings) -> bytes:
    players = table["players"]
    shown = np.unique(np.linspace(0, len(players) - 1, min(len(players), _MOST_NAMES)).round().astype(int))
    names = [_short(players[index]["name"]) for index in shown]
    with _drawing(10, 5.5) as (figure, png):
        ratings, payoff = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
        means, errors = ([player[key] for player in players] for key in ("rating", "rating_error"))
        ratings.errorbar(means, range(len(players)), xerr=errors, fmt="o", markersize=3, color=colour(0))
        ratings.set_xlabel("Rating")
        ratings.grid(alpha=0.25)
        rates, shades = np.array(table["payoff"], float), matplotlib.colormaps["RdBu"].with_extremes(bad="#8c8c8c")
        heat = payoff.imshow(rates, cmap=shades, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        ratings.set_yticks(shown, names)
        payoff.set_xticks(shown, names, rotation=90)
        figure.colorbar(heat, label="The row's win rate against the column; grey if they have not played")
        figure.suptitle(_short(title))
    return png.getvalue()


def _draw(axes: Axes, group: Group, across: str, metric: str, shade: str) -> None:
    if len(each := group.curves(across, metric)) > 1:
        for curve in each:
            axes.plot(*curve.T, color=shade, alpha=0.3, linewidth=0.6)
    if found := group.curve(across, metric):
        places, (middle, low, high) = found
        axes.fill_between(places, low, high, color=shade, alpha=0.18, linewidth=0)
        axes.plot(places, middle, color=shade, linewidth=1.8, marker="o" if len(places) == 1 else "")


@contextmanager
def _drawing(width: float, height: float) -> Iterator[tuple[Figure, io.BytesIO]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's own text has it.
        yield (figure := Figure((width, height), layout="constrained")), (png := io.BytesIO())
        figure.savefig(png, format="png", dpi=150, metadata={"Software": None})


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
