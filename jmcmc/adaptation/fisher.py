"""The preconditioner that minimises the Fisher divergence from a standard normal.

It is the geometric mean of the covariance of the draws and the inverse covariance of their
gradients, as in nutpie. For a Gaussian that is exact after as many draws as dimensions, whether or
not the chains have mixed.

Draws and gradients come as rows of deviations, scaled so that Gram matrices are covariances.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jmcmc.adaptation.preconditioner import Dense, LowRank, Preconditioner
from jmcmc.core.arrays import AnyArray, matmul, namespace

Rows = Float[AnyArray, "rows dimension"]

_RIDGE = 1e-6
# Where the gradient never changes, this bounds a scale at 100 times the spread of the draws.
_LEAST_OVERLAP = 1e-4


class Fit(NamedTuple):
    preconditioner: Preconditioner
    whitened: Rows
    least_overlap: AnyArray
    """The least product of the spreads of draws and gradients along a fitted direction. It is at
    least 1 in equilibrium, and small where the chains have seen only a sliver of the target."""


def log_scales(draw_spread: AnyArray, gradient_spread: AnyArray, walls: AnyArray) -> AnyArray:
    """The diagonal solution, from standard deviations. ``walls`` is as in ``fit``."""
    xp = namespace(draw_spread)
    overlap = xp.hypot(draw_spread * gradient_spread, walls + _LEAST_OVERLAP)
    return xp.log(draw_spread) - xp.log(overlap) / 2


def fit(
    previous: Preconditioner, draws: Rows, gradients: Rows, count: AnyArray, walls: AnyArray
) -> Fit:
    """A preconditioner of the same form as ``previous``, from ``count`` rows.

    Walls confine a target without any gradient. ``walls``, from 0 to 1, says how much they do, and
    moves the result towards the covariance of the draws.
    """
    xp = namespace(draws)
    draw_spread, gradient_spread = _spread(draws), _spread(gradients)
    # A step below the resolution of its coordinate leaves no trace, and must grow.
    has_moved = draw_spread > 0
    log_scale = log_scales(xp.where(has_moved, draw_spread, 1), gradient_spread, walls)
    assert previous.log_scale is not None
    log_scale = xp.where(has_moved, log_scale, previous.log_scale + 2)
    draws, gradients = draws * xp.exp(-log_scale), gradients * xp.exp(log_scale)
    least_overlap = xp.hypot(draw_spread * gradient_spread, walls).min()
    if previous.mixing is None:
        return Fit(Preconditioner(log_scale), draws, least_overlap)

    both = xp.stack([draws, gradients])
    if isinstance(previous.mixing, Dense):
        stretch, overlap = _geometric_mean(both, walls)
        noise = xp.minimum(0.7 * xp.sqrt(draws.shape[1] / count), 0.35)
    else:
        basis = _leading_directions(both, previous.mixing.log_stretch.size)
        stretch, overlap = _geometric_mean(matmul(both, basis), walls)
        stretch, noise = LowRank(matmul(basis, stretch.directions), stretch.log_stretch), 0.5
    stands_out = has_moved.all() & (abs(stretch.log_stretch) > noise)
    log_stretch = xp.where(stands_out, stretch.log_stretch, 0)
    mixing: Dense | LowRank = LowRank(stretch.directions, log_stretch)
    if isinstance(previous.mixing, Dense):
        mixing = Dense(mixing.push(xp.eye(draws.shape[1], dtype=draws.dtype)))
    whitened = LowRank(stretch.directions, -log_stretch).push(draws)
    return Fit(Preconditioner(log_scale, mixing), whitened, xp.minimum(least_overlap, overlap))


def _spread(rows: Rows) -> AnyArray:
    return namespace(rows).sqrt((rows**2).sum(0))


def _geometric_mean(
    both: Float[AnyArray, "2 rows dimension"], walls: AnyArray
) -> tuple[LowRank, AnyArray]:
    """Its symmetric square root, and the least overlap. Factors keep float32 accurate."""
    xp = namespace(both)
    size = both.shape[-1]
    ridge = np.broadcast_to(_RIDGE * np.eye(size, dtype=both.dtype), (2, size, size))
    # LAPACK raises on NaN in NumPy; the caller discards the fit in that case anyway.
    both = xp.concatenate([xp.where(abs(both) < 1e15, both, 0), ridge], 1)
    draw_factor, gradient_factor = xp.linalg.qr(both, mode="r")
    rotation, overlap, _ = xp.linalg.svd(matmul(draw_factor, gradient_factor.T))
    overlap = xp.hypot(overlap, walls + _LEAST_OVERLAP)
    directions, stretch, _ = xp.linalg.svd(matmul(draw_factor.T, rotation) / xp.sqrt(overlap))
    return LowRank(directions, xp.log(stretch)), overlap.min()


def _leading_directions(both: Float[AnyArray, "2 rows dimension"], rank: int) -> AnyArray:
    """A basis for the widest and the stiffest directions, by subspace iteration."""
    xp = namespace(both)
    basis = both[:, : rank // 2].swapaxes(1, 2)
    for _ in range(3):
        basis = xp.linalg.qr(matmul(both.swapaxes(1, 2), matmul(both, basis)))[0]
    return xp.linalg.qr(xp.concatenate([basis[0], basis[1]], 1))[0]
