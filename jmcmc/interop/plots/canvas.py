"""Figures, axes and colours that all the pictures share."""

from typing import Any

import numpy as np

from jmcmc.interop.optional import require

Figure = Any
"""A Matplotlib ``Figure`` or ``SubFigure``."""

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#7F5F3F", "#6A51A3", "#999999")
ALERT = "#D62728"
GUIDE = {"color": "0.4", "linewidth": 0.8, "linestyle": "--"}
LITERAL = {"parse_math": False, "usetex": False}
"""For text that holds users' names, in which a dollar sign is only a dollar sign."""


def panels(
    figure: Figure | None, shape: tuple[int, int], size: tuple[float, float], **options: Any
) -> tuple[Figure, np.ndarray]:
    """A grid of axes in ``figure``, or in a new one of ``size`` inches."""
    pyplot = require("matplotlib.pyplot")
    if figure is None:
        figure = pyplot.figure(figsize=size, layout="constrained")
    elif not hasattr(figure, "subplots"):
        raise TypeError(
            "figure must be a Matplotlib figure, or one of figure.subfigures(...), but it is of "
            f"type {type(figure).__name__}."
        )
    grid = figure.subplots(*shape, squeeze=False, **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def caption(figure: Figure, notes: list[str]) -> None:
    if notes:
        figure.suptitle(" ".join(notes), fontsize="small", color="0.3", wrap=True, **LITERAL)
