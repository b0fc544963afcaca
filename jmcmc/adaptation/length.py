"""How long trajectories should be, and how many should separate two draws."""

import math

from jmcmc.adaptation.base import slowest_of
from jmcmc.adaptation.fisher import Rows
from jmcmc.core.arrays import AnyArray, matmul, namespace

MAX_STEPS = 1024
"""In one trajectory. Further trajectories are added to a draw only within this total."""

_MAX_TRANSITIONS_PER_DRAW = 32
# Between draws: the first if it is affordable, and otherwise the second, which passes the checks.
_CORRELATIONS = (0.25, 0.6)
_AFFORDABLE_STEPS = 128
_CHEAP_NUM_STEPS = 16


def trajectory_length(whitened: Rows, gradients: Rows, count: AnyArray) -> AnyArray:
    """A quarter turn along the widest direction, after which a Gaussian has forgotten its start.

    ``whitened`` holds ``count`` deviations, scaled so that its Gram matrix is their covariance, and
    ``gradients`` likewise those of the whitened gradient.
    """
    xp = namespace(whitened)
    direction = whitened[xp.argmax((whitened**2).sum(1))]
    for _ in range(6):
        direction = matmul(matmul(whitened, direction), whitened)
        variance = xp.sqrt((direction**2).sum())
        direction = direction / variance
    # Noise alone puts the top eigenvalue at the Marchenko-Pastur edge.
    edge = (1 + xp.sqrt(whitened.shape[1] / count)) ** 2
    # Correlated draws put it up to a few times higher. There Stein's identity, by which a
    # coordinate and its gradient have covariance −1, tells the excess that is noise.
    stein = abs((matmul(whitened, direction) * matmul(gradients, direction)).sum())
    variance = xp.clip(variance / (stein + 1e-6), variance + 1 - 3 * edge, variance + 1 - edge)
    width = xp.sqrt(xp.maximum(variance, 1))
    # Width that whitening could not remove means curved or heavy tails, which take longer.
    return math.pi / 2 * width * xp.minimum(width, 1.5)


def transitions_to_forget(
    correlation: AnyArray, num_steps: AnyArray, step_size: AnyArray
) -> AnyArray:
    """Transitions after which the slowest coordinate is nearly independent of its past."""
    xp = namespace(correlation, num_steps)
    slowest = slowest_of(abs(correlation))  # Chains that alternate remember their squares.
    wanted, least = (xp.round(math.log(goal) / xp.log(slowest)) for goal in _CORRELATIONS)
    needed = xp.maximum(xp.minimum(wanted, _AFFORDABLE_STEPS // num_steps), least)
    # Further short trajectories cost less than the rest of a call. They cover for rejections, and
    # for the slow tails that a wide target has. Only the very shortest need no cover.
    cover = xp.clip(xp.round(num_steps * step_size), 2, 8)
    needed = xp.maximum(needed, cover * ((num_steps > 2.05) & (num_steps <= _CHEAP_NUM_STEPS)))
    return xp.clip(xp.minimum(needed, MAX_STEPS // num_steps), 1, _MAX_TRANSITIONS_PER_DRAW)
