"""Warm-up without gradients: fit the covariance of the draws (Haario, Saksman, Tamminen, 2001)."""

import math
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation, Schedule, Update, Window
from jmcmc.adaptation.preconditioner import MAX_DENSE_DIMENSION, Dense, Preconditioner
from jmcmc.adaptation.step_size import acceptance_surplus
from jmcmc.core.arrays import AnyArray, all_finite, cast_like, matmul, namespace, replace, select
from jmcmc.core.chart import Chart

_MAX_FITTED_CHAINS = 256
_LONGEST_WINDOW = 8192


class CovarianceAdaptation(Adaptation):
    """For a random walk with ``log_step_size`` and ``preconditioner``.

    On a Gaussian, the best step is 2.38 / √d standard deviations, and a draw is forgotten in
    about 3 d transitions (Roberts, Gelman and Gilks, 1997).
    """

    chart: Chart

    @property
    def best_step(self) -> float:
        """In standard deviations."""
        return 2.38 / math.sqrt(self.chart.dimension)

    @property
    def target_acceptance(self) -> float:
        """That of the best step."""
        return 0.234 + 0.207 / self.chart.dimension

    @property
    def memory(self) -> int:
        """The transitions in which a draw is forgotten."""
        return 3 * self.chart.dimension

    def schedule(self, num_chains: int) -> Schedule:
        dimension = self.chart.dimension
        first = min(max(64, 32 * self.memory // 3), _LONGEST_WINDOW // 4)
        last = self.memory * (100 + 20 * dimension) // min(num_chains, _MAX_FITTED_CHAINS)
        rows = max(16, max(512, 16 * min(dimension, MAX_DENSE_DIMENSION)) // num_chains)
        last = min(max(last, 2 * first), _LONGEST_WINDOW)
        return Schedule(first, last, _LONGEST_WINDOW, closing=max(32, 512 // num_chains), rows=rows)

    def prepare(self, kernel: Any) -> Any:
        dimension, dtype = self.chart.dimension, self.chart.dtype
        return replace(
            kernel,
            log_step_size=kernel.log_step_size.astype(dtype),
            preconditioner=kernel.preconditioner.completed(dimension, dtype, low_rank=False),
        )

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        surplus = acceptance_surplus(infos.acceptance_probability.mean(), self.target_acceptance)
        return replace(kernel, log_step_size=kernel.log_step_size + gain * surplus)

    def observe(self, state: PyTree, info: PyTree) -> AnyArray:
        return state.point.coordinates

    def update(self, kernel: Any, window: Window) -> Update:
        window = window.of_first_chains(_MAX_FITTED_CHAINS)
        xp = namespace(window)
        dimension, dtype = self.chart.dimension, self.chart.dtype
        log_best_step = math.log(self.best_step)
        count = window.is_used.sum().astype(dtype)
        effective_count = count * xp.minimum(window.stride / self.memory, 1).astype(dtype)

        # In units of the covariance that the tuned step implies, which the estimate is shrunk to.
        old = kernel.preconditioner
        log_unit = old.log_scale + kernel.log_step_size - log_best_step
        draws = window.deviations(window.observations).reshape(-1, dimension) * xp.exp(-log_unit)
        prior_count = dimension if isinstance(old.mixing, Dense) else 2
        trust = effective_count / (effective_count + prior_count)
        draws = draws * xp.sqrt(trust / count)
        if isinstance(old.mixing, Dense):
            stacked = xp.concatenate([draws, xp.sqrt(1 - trust) * old.mixing.matrix.T])
            factor = xp.linalg.qr(stacked, mode="r").T
            growth = xp.linalg.norm(factor, axis=1)
            mixing = Dense(factor * xp.sign(xp.diagonal(factor)) / growth[:, None])
            change = matmul(xp.linalg.inv(old.mixing.matrix), factor)
            log_change = xp.log(xp.linalg.norm(change, axis=1)).max()
        else:
            growth, mixing = xp.sqrt((draws**2).sum(0) + 1 - trust), old.mixing
            log_change = xp.log(growth).max()

        # A step below the resolution of its coordinate leaves no trace, and must grow.
        has_moved = (draws != 0).any(0)
        preconditioner = Preconditioner(log_unit + xp.where(has_moved, xp.log(growth), 3), mixing)
        log_change = xp.where(has_moved.all(), log_change, 3)
        retuned = replace(kernel, preconditioner=preconditioner, log_step_size=log_best_step)
        retuned = cast_like(retuned, kernel)
        is_usable = has_moved.any() & all_finite(retuned)
        return Update(
            select(is_usable, retuned, kernel),
            is_settled=is_usable & (log_change < np.log(1.5)),
            is_lost=~is_usable | (log_change > np.log(2.5)),
        )
