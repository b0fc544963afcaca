"""The distance of a finite chain from its stationary distribution, over time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jmcmc import markov
from jmcmc.core.arrays import to_host
from jmcmc.interop.plots.canvas import COLOURS, GUIDE, Figure, caption, panels
from jmcmc.markov.chain import Chain, SparseChain, as_chain

_NUM_TIMES = 129
_FLOOR = 1e-3
_MAX_STARTS = 16
_MAX_DENSE_STEPS = 2**30
_MAX_SPARSE_STEPS = 2**16
_MAX_SPARSE_WORK = 2**30
"""In products of an entry and a probability, for one pass."""


def convergence(
    P: Any, initial: Any = None, *, max_time: float | None = None, figure: Figure | None = None
) -> Figure:
    """The total variation distance from the stationary distribution, against time.

    Args:
        P: A chain with one stationary distribution, in any form that ``jmcmc.markov`` takes.
        initial: A state or a distribution. By default there is a line for each state, or for 16
            evenly spaced ones, and the worst is bold.
        max_time: The last step or time. By default, when the distance has fallen below 0.001.
        figure: A Matplotlib figure or subfigure to draw into.
    """
    if max_time is not None and not 0 < max_time < np.inf:
        raise ValueError(f"max_time must be positive and finite, but it is {max_time}.")
    chain, stationary = to_host(as_chain(P)), np.asarray(markov.stationary(P))
    count = min(chain.num_states, _MAX_STARTS) if initial is None else 1
    starts = np.linspace(0, chain.num_states - 1, count).round().astype(np.int32)

    def distances(end: float) -> tuple[np.ndarray, np.ndarray]:
        times = np.linspace(0, end, _NUM_TIMES)
        times = times if chain.is_continuous else times.round().astype(np.int64)
        if initial is None:
            masses = jax.vmap(lambda start: markov.distribution(P, start, times))(starts)
        else:
            masses = markov.distribution(P, initial, times)[None]
        return times, abs(np.asarray(masses) - stationary).sum(-1) / 2

    period, notes = int(markov.period(P)), []
    if period > 1:
        notes.append(f"The chain has period {period}, so most starts never converge.")
        max_time = max_time or max(32, 4 * period)
    times, lines = distances(max_time or _settling_time(chain, distances, count))

    figure, ((axes,),) = panels(figure, (1, 1), (6.4, 3.8))
    is_every_start = count == chain.num_states
    if count > 1:
        label = "Each start" if is_every_start else f"{count} of {chain.num_states:,} starts"
        axes.plot(times, lines.T, color=COLOURS[0], linewidth=0.7, alpha=0.3)[0].set_label(label)
    axes.plot(times, lines.max(0), color=COLOURS[0], linewidth=2, label="The worst of them")
    if count > 1:
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2)
    axes.axhline(0.25, **GUIDE)
    axes.set_ylim(_FLOOR, 1.2)
    axes.set_yscale("log")
    axes.set_yticks([0.001, 0.01, 0.1, 0.25, 1], ["0.001", "0.01", "0.1", "0.25", "1"])
    axes.set(xlabel="Time" if chain.is_continuous else "Step", ylabel="Total variation distance")
    axes.locator_params("x", integer=not chain.is_continuous)
    axes.margins(x=0)
    caption(figure, notes)
    return figure


def _settling_time(
    chain: Chain, distances: Callable[[float], tuple[np.ndarray, np.ndarray]], num_starts: int
) -> float:
    """When all starts are below the floor, or else the longest time that is cheap to reach."""
    unit = 1 / (float(abs(chain.diagonal).max()) or 1) if chain.is_continuous else 1
    most = _MAX_DENSE_STEPS
    if isinstance(chain, SparseChain):
        most = min(_MAX_SPARSE_WORK // (chain.values.size * num_starts), _MAX_SPARSE_STEPS)
    steps = _NUM_TIMES - 1
    while True:
        times, lines = distances(unit * steps)
        (settled,) = np.nonzero(lines.max(0) < _FLOOR)
        if settled.size or steps >= most:
            return times[max(settled[0], 2) if settled.size else -1]
        steps = min(16 * steps, most)
