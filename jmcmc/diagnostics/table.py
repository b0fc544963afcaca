"""Estimates and diagnostics of every scalar, as one table."""

import html
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from jmcmc.core.arrays import AnyArray, is_traced, namespace, to_host
from jmcmc.diagnostics import moments, ranks
from jmcmc.diagnostics.scalars import as_draws, like_input, map_scalars

Column = Float[AnyArray, " scalars"]

_COLUMNS = ("mean", "sd", "q5", "q50", "q95", "mcse", "ess_bulk", "ess_tail", "rhat")
_MAX_PRINTED_ROWS = 20


class Summary(eqx.Module):
    """A pytree of columns, each with one entry for each of ``names``.

    Read a column as ``summary.mean`` or ``summary["mean"]``. For a data frame, write
    ``pandas.DataFrame(dict(summary), index=summary.names)``.
    """

    mean: Column
    sd: Column
    q5: Column
    q50: Column
    q95: Column
    mcse: Column
    """The Monte Carlo standard error of the mean."""
    ess_bulk: Column
    ess_tail: Column
    rhat: Column
    layout: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    """The name and shape of each leaf of one draw."""

    @property
    def names(self) -> list[str]:
        """Such as ``theta[0]``, in the order of the flattened leaves."""
        return [
            name + (str(list(index)) if index else "")
            for name, shape in self.layout
            for index in np.ndindex(shape)
        ]

    def keys(self) -> tuple[str, ...]:
        return _COLUMNS

    def __iter__(self) -> Any:
        return iter(_COLUMNS)

    def __getitem__(self, column: str) -> Column:
        if column not in _COLUMNS:
            raise KeyError(f"The columns are {', '.join(_COLUMNS)}, but not {column!r}.")
        return getattr(self, column)

    def __repr__(self) -> str:
        if not self._is_printable():
            return eqx.tree_pformat(self)
        rows, notes = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        return "\n".join(lines + notes)

    def _repr_html_(self) -> str | None:
        if not self._is_printable():
            return None

        def tags(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        (header, *rows), notes = self._cells()
        head = f"<thead><tr>{tags('th', header)}</tr></thead>"
        body = "".join(f"<tr>{tags('th', row[:1])}{tags('td', row[1:])}</tr>" for row in rows)
        return f"<table>{head}<tbody>{body}</tbody></table>{tags('p', notes)}"

    def _is_printable(self) -> bool:
        """Not under tracing, nor with the batch axes that ``vmap`` adds."""
        return not is_traced(self) and eqx.is_array(self.mean) and self.mean.ndim == 1

    def _cells(self) -> tuple[list[list[str]], list[str]]:
        """The printed rows, and notes that keep elision from hiding trouble."""
        table, names = to_host(self), self.names

        def row(index: int) -> list[str]:
            return [names[index], *_format(*(float(table[column][index]) for column in table))]

        count, half = len(names), _MAX_PRINTED_ROWS // 2
        header = ["", *_COLUMNS]
        if count <= _MAX_PRINTED_ROWS:
            return [header, *map(row, range(count))], []
        gap = ["...", *[""] * len(_COLUMNS)]
        rows = [header, *map(row, range(half)), gap, *map(row, range(count - half, count))]
        note = f"{count - 2 * half} of {count} rows are not shown."
        least_ess = np.fmin(table.ess_bulk, table.ess_tail)
        if not np.isnan(table.rhat).all():
            worst = np.nanargmax(table.rhat)
            note += f" Largest rhat: {table.rhat[worst]:.3f} at {names[worst]}."
        if not np.isnan(least_ess).all():
            worst = np.nanargmin(least_ess)
            note += f" Least ESS: {least_ess[worst]:.0f} at {names[worst]}."
        if num_undefined := np.isnan(least_ess).sum():
            note += f" No ESS for {num_undefined}."
        return rows, [note]


def _format(*row: float) -> list[str]:
    mean, sd, *quantiles, mcse, ess_bulk, ess_tail, rhat = row
    # Enough digits to tell the quantiles apart, however far from zero they lie.
    digits = 3 + (int(math.log10(abs(mean) / sd) + 0.5) if 0 < sd < abs(mean) < math.inf else 0)
    located = [f"{value:.{digits}g}" for value in (mean, *quantiles)]
    diagnostics = [f"{mcse:.2g}", f"{ess_bulk:.0f}", f"{ess_tail:.0f}", f"{rhat:.3f}"]
    return [located[0], f"{sd:.3g}", *located[1:], *diagnostics]


def summary(draws: PyTree) -> Summary:
    """Mean, sd, quantiles, Monte Carlo error, ESS and R-hat of every scalar.

    ``draws`` is a pytree whose leaves have shape (chains, draws, ...). A bare array is named x.
    """
    draws = as_draws(draws)
    leaves = jax.tree.leaves_with_path(draws)
    blocks = jax.tree.leaves(map_scalars(_statistics, draws))
    blocks = blocks if is_traced(draws) else [np.asarray(block) for block in jax.device_get(blocks)]
    table = namespace(blocks).concatenate([block.reshape(-1, len(_COLUMNS)) for block in blocks])
    columns = (like_input(column, leaves[0][1]) for column in table.T)
    layout = tuple((leaf_name(path), leaf.shape[2:]) for path, leaf in leaves)
    return Summary(**dict(zip(_COLUMNS, columns, strict=True)), layout=layout)


def leaf_name(path: tuple) -> str:
    is_unnamed = not path or isinstance(path[0], jax.tree_util.SequenceKey)
    parts = [jax.tree_util.keystr((step,), simple=True) for step in path]
    return ".".join(["x"] * is_unnamed + parts)


def _statistics(series: moments.Series) -> Float[AnyArray, "columns statistics"]:
    ordered = ranks.sort(series)
    scores, folded_scores = ranks.bulk_and_folded_scores(moments.without_middle(series))
    sd, mcse = moments.sd_and_mcse(series)
    columns = {
        "mean": series.mean((1, 2)),
        "sd": sd,
        **{f"q{percent}": ranks.quantile(ordered, percent / 100) for percent in (5, 50, 95)},
        "mcse": mcse,
        "ess_bulk": moments.series_ess(scores),
        "ess_tail": ranks.tail_ess(series, ordered),
        "rhat": ranks.rank_rhat(scores, folded_scores),
    }
    return namespace(series).stack([columns[name] for name in _COLUMNS], -1)
