"""Pictures of a sampler's draws, and of a run of ``tune``."""

from typing import Any

import numpy as np

from jmcmc import diagnostics
from jmcmc.core.inputs import as_count
from jmcmc.interop.plots.canvas import ALERT, COLOURS, GUIDE, LITERAL, Figure, caption, panels
from jmcmc.interop.plots.selection import Names, Selection, select

_MAX_CHAINS = len(COLOURS)
_MAX_POINTS = 4000
_NUM_BINS = 30
_NUM_RANK_BINS = 20


def trace(
    samples: Any, names: Names = None, *, limit: int = 8, figure: Figure | None = None
) -> Figure:
    """Each chain's path, with divergences ticked in red, beside the histogram of each chain.

    Args:
        samples: The result of a run, or a pytree of arrays of shape (chains, draws, ...).
        names: What to show, named as in ``samples.summary()``: ``"theta"`` or ``"theta[0]"``, or a
            list of such names. By default, everything.
        limit: Of more scalars than this, those with the least effective sample size are shown.
        figure: A Matplotlib figure or subfigure to draw into.
    """
    shown = select(samples, names, limit)
    count = len(shown.scalars)
    size = (8, 0.7 + 1.3 * count)
    figure, grid = panels(figure, (count, 2), size, sharey="row", width_ratios=[5, 1])
    (divergent,) = np.nonzero(shown.is_divergent.any(0))
    for (path, margin), (name, values) in zip(grid, shown.scalars.items(), strict=True):
        edges = _bin_edges(values)
        for chain, colour in zip(values, COLOURS, strict=False):
            path.plot(chain, color=colour, linewidth=0.5, alpha=0.7)
            margin.stairs(*np.histogram(chain, edges), orientation="horizontal", color=colour)
        on_floor = path.get_xaxis_transform()
        path.vlines(divergent, 0, 0.07, color=ALERT, linewidth=0.8, transform=on_floor, zorder=3)
        path.set_title(name, loc="left", fontsize="medium", **LITERAL)
        path.margins(x=0, y=0.1)
        path.tick_params(labelbottom=path is grid[-1, 0])
        margin.set_axis_off()
    grid[-1, 0].set_xlabel("Draw")
    caption(figure, shown.notes + _chain_notes(shown) + _divergence_notes(shown))
    return figure


def rank(
    samples: Any, names: Names = None, *, limit: int = 9, figure: Figure | None = None
) -> Figure:
    """Each chain's histogram of ranks among all draws: flat if chains agree. See ``trace``."""
    shown = select(samples, names, limit)
    figure, cells = _cell_for_each(shown, figure, "Rank among all draws", "Chain")
    edges = np.linspace(0, 1, _NUM_RANK_BINS + 1)
    for axes, values in zip(cells, shown.scalars.values(), strict=True):
        # Ties are broken at random, or else whole numbers would be ranked by their chain.
        order = np.lexsort((np.random.default_rng(0).random(values.size), values.ravel()))
        ranks = (np.argsort(order).reshape(values.shape) + 0.5) / values.size
        counts = np.array([np.histogram(chain, edges)[0] for chain in ranks[:_MAX_CHAINS]])
        unit = 0.9 / max(counts.max(), 1.6 * counts.mean())
        for chain, heights in enumerate(unit * counts):
            axes.stairs(chain + heights, edges, baseline=chain, fill=True, color=COLOURS[chain])
        levels = np.arange(len(counts)) + unit * counts.mean()
        axes.hlines(levels, 0, 1, **GUIDE | {"color": "black"})
        axes.set_yticks(levels, map(str, range(len(counts))))
        axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
        axes.margins(x=0)
    caption(figure, shown.notes + _chain_notes(shown))
    return figure


def autocorrelation(
    samples: Any,
    names: Names = None,
    *,
    max_lag: int = 50,
    limit: int = 9,
    figure: Figure | None = None,
) -> Figure:
    """Each scalar's correlation with its own past, averaged over chains. See ``trace``."""
    shown = select(samples, names, limit)
    max_lag = min(as_count("max_lag", max_lag), shown.is_divergent.shape[1] - 1)
    figure, cells = _cell_for_each(shown, figure, "Lag", "Autocorrelation", sharey=True)
    for axes, values in zip(cells, shown.scalars.values(), strict=True):
        correlations = diagnostics.autocorrelation(values, max_lag)
        edges = np.arange(max_lag + 2) - 0.5
        axes.stairs(np.nan_to_num(correlations), edges, fill=True, color=COLOURS[0])
        axes.axhline(0, color="black", linewidth=0.6)
        ess = diagnostics.ess(values)
        label = "No ESS" if np.isnan(ess) else f"ESS {ess:,.0f}"
        axes.set_title(label, loc="right", fontsize="small", color="0.3")
        axes.margins(x=0.01)
    caption(figure, shown.notes)
    return figure


def pairs(
    samples: Any, names: Names = None, *, limit: int = 4, figure: Figure | None = None
) -> Figure:
    """Scalars against each other, with divergences in red, and their histograms. See ``trace``."""
    shown = select(samples, names, limit)
    labels, columns = list(shown.scalars), [values.ravel() for values in shown.scalars.values()]
    count, is_divergent = len(labels), shown.is_divergent.ravel()
    figure, grid = panels(figure, (count, count), (1.8 + 1.4 * count,) * 2, sharex="col")
    some = np.random.default_rng(0).permutation(len(is_divergent))[:_MAX_POINTS]
    for (row, column), axes in np.ndenumerate(grid):
        x, y = columns[column], columns[row]
        if column > row:
            axes.remove()
        elif column == row:
            axes.stairs(*np.histogram(x, _bin_edges(x)), fill=True, color=COLOURS[0], alpha=0.7)
            axes.set_yticks([])
            axes.spines["left"].set_visible(False)
        else:
            axes.scatter(x[some], y[some], 4, COLOURS[0], alpha=0.3, linewidths=0)
            axes.scatter(x[is_divergent], y[is_divergent], 9, ALERT, linewidths=0)
            axes.sharey(grid[row, 0]) if column else axes.set_ylabel(labels[row], **LITERAL)
            axes.tick_params(labelleft=column == 0)
    for axes, label in zip(grid[-1], labels, strict=True):
        axes.set_xlabel(label, **LITERAL)
    caption(figure, shown.notes + _divergence_notes(shown))
    return figure


def tuning(history: Any, *, figure: Figure | None = None) -> Figure:
    """The loss, acceptance rate and gradient norm of ``tune``, each with a running mean."""
    labels = {"loss": "Loss", "acceptance": "Acceptance", "gradient_norm": "Gradient norm"}
    if not all(np.ndim(getattr(history, field, 0)) == 1 for field in labels):
        raise TypeError(
            "history must come from one run of tune. Write kernel, history = jmcmc.tune(...)."
        )
    figure, grid = panels(figure, (len(labels), 1), (6.4, 4.8), sharex=True)
    for axes, (field, label) in zip(grid[:, 0], labels.items(), strict=True):
        values = np.asarray(getattr(history, field), float)
        width = max(len(values) // 40, 1)
        smooth = np.convolve(values, np.ones(width) / width, "valid")
        axes.plot(values, color=COLOURS[0], linewidth=0.6, alpha=0.35)
        axes.plot(np.arange(len(smooth)) + (width - 1) / 2, smooth, color=COLOURS[0])
        axes.set_ylabel(label)
        axes.margins(x=0)
    grid[1, 0].set_ylim(0, 1)
    if np.any(np.asarray(history.gradient_norm) > 0):
        grid[2, 0].set_yscale("log")
    grid[2, 0].set_xlabel("Optimiser step")
    figure.align_ylabels()
    return figure


def _cell_for_each(
    shown: Selection, figure: Figure | None, xlabel: str, ylabel: str, **options: Any
) -> tuple[Figure, np.ndarray]:
    count = len(shown.scalars)
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure, grid = panels(figure, (rows, columns), (1.6 + 2.6 * columns, 0.7 + 2 * rows), **options)
    for axes in grid.flat[count:]:
        axes.remove()
    cells = grid.flat[:count]
    for axes, name in zip(cells, shown.scalars, strict=True):
        axes.set_title(name, loc="left", fontsize="medium", **LITERAL)
    for axes in cells[-columns:]:
        axes.set_xlabel(xlabel)
    for axes in grid[:, 0]:
        axes.set_ylabel(ylabel)
    return figure, cells


def _bin_edges(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return np.histogram_bin_edges(values.astype(float), _NUM_BINS)
    # Every bin must hold equally many whole numbers.
    least, span = int(values.min()), int(values.max()) - int(values.min()) + 1
    width = -(-span // _NUM_BINS)
    return least - 0.5 + np.arange(0, span + width, width)


def _chain_notes(shown: Selection) -> list[str]:
    count = len(shown.is_divergent)
    return [f"The first {_MAX_CHAINS} of {count:,} chains."] * (count > _MAX_CHAINS)


def _divergence_notes(shown: Selection) -> list[str]:
    count = shown.is_divergent.sum()
    return [f"Red: {count:,} of {shown.is_divergent.size:,} draws diverged."] * int(count > 0)
