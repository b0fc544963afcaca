"""Bringing chains from far-off starts to the bulk of the target, by L-BFGS.

Far from the bulk, a sampler is a poor optimiser, and what it learns of the geometry is wrong. But
an optimiser overshoots, into funnels and onto walls. So, as in Pathfinder (Zhang, Carpenter, Gelman
and Vehtari, 2022), each point of the path is scored by density times volume, and the best is kept.

The score comes from a probe, a random corner of a box around the point. The change of gradient
across the box also gives a scale for each coordinate, which makes the climb blind to units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, cast_like, matmul, namespace, select, while_loop
from jmcmc.core.chart import LOG_DENSITY_BEYOND_PRECISION

Points = Any
"""``coordinates``, ``logdensity`` and ``gradient``, for all chains."""
Vectors = Float[AnyArray, "chains dimension"]

_MAX_ITERATIONS = 200
_MEMORY = 8
_WORTHWHILE_GAIN = 10.0


class _Probes(NamedTuple):
    log_scale: Vectors
    caution: Float[AnyArray, " chains"]
    """Shrinks the box while probes land outside the target."""
    words: AnyArray
    """Congruential generators for the corners. They need not be random, only unrelated."""
    start_score: Float[AnyArray, " chains"]
    best_score: Float[AnyArray, " chains"]
    best_widths: Vectors
    best: Points


class _Path(NamedTuple):
    point: Points
    steps: Float[AnyArray, "chains memory dimension"]
    changes: Float[AnyArray, "chains memory dimension"]
    """The fall in the gradient over each step. Pairs are scaled to have a product of 1."""
    boldness: Float[AnyArray, " chains"]
    """The multiple of the quasi-Newton step to try next."""
    idle_iterations: AnyArray


def climb(evaluate: Callable[[Vectors], Points], start: Points) -> tuple[Points, AnyArray]:
    """Better starts, and a rough scale for each coordinate.

    A chain stays where it is unless it gains much, so one that starts in a mode keeps that mode.
    """
    xp = namespace(start)
    origin = start.coordinates
    (num_chains, dimension), dtype = origin.shape, origin.dtype
    ones, memory = xp.ones(num_chains, dtype), xp.zeros((num_chains, _MEMORY, dimension), dtype)
    odd = np.random.default_rng(0).integers(2**32, size=num_chains + dimension, dtype=np.uint32) | 1
    words = xp.asarray(odd[:num_chains, None]) * odd[num_chains:]
    unit = xp.ones_like(origin)
    probes = _Probes(-2 * unit, ones, words, ones, -np.inf * ones, unit, start)
    path = _Path(start, memory, memory, ones, 0 * ones)

    def iterate(carry: tuple[AnyArray, _Probes, _Path]) -> tuple[AnyArray, _Probes, _Path]:
        iteration, probes, path = carry
        # Growing with the distance travelled, this keeps a step from leaping onto a plateau.
        reach = 1 + 0.1 * abs(origin) + 2 * abs(path.point.coordinates - origin)
        probes = _probe(evaluate, probes, path.point, reach, iteration == 0)
        path = _ascend(evaluate, path, xp.exp(2 * probes.log_scale), reach, start.logdensity)
        return iteration + 1, probes, path if xp is np else cast_like(path, carry[2])

    def is_climbing(carry: tuple[AnyArray, _Probes, _Path]) -> AnyArray:
        return (carry[0] < _MAX_ITERATIONS) & (carry[2].idle_iterations < 3).any()

    _, probes, _ = while_loop(is_climbing, iterate, (np.int32(0), probes, path))
    is_worthwhile = probes.best_score > probes.start_score + _WORTHWHILE_GAIN
    widths = probes.best_widths[xp.argmax(probes.best_score)]
    return select(is_worthwhile, probes.best, start), xp.log(widths)


def _is_inside(point: Points) -> AnyArray:
    return (point.logdensity > LOG_DENSITY_BEYOND_PRECISION) & (point.logdensity < np.inf)


def _probe(
    evaluate: Callable[[Vectors], Points],
    probes: _Probes,
    centre: Points,
    reach: Vectors,
    is_first: AnyArray,
) -> _Probes:
    xp = namespace(centre)
    dtype = reach.dtype
    words = probes.words * np.uint32(747796405) + np.uint32(1)
    widths = xp.minimum(xp.exp(probes.log_scale), reach) * probes.caution[:, None]
    widths = xp.maximum(widths, 16 * np.finfo(dtype).eps * abs(centre.coordinates))
    probe = evaluate(centre.coordinates + xp.where(words < np.uint32(2**31), widths, -widths))
    is_inside = _is_inside(probe)

    curvature = xp.minimum(abs(probe.gradient - centre.gradient) / widths, 1e30)
    measured = -0.5 * xp.log(xp.maximum(curvature, 1e-8 / reach**2))
    averaged = xp.where(is_first, measured, 0.6 * measured + 0.4 * probes.log_scale)
    log_scale = xp.where(is_inside[:, None], averaged, probes.log_scale)

    score = (probe.logdensity + xp.log(widths).sum(1)).astype(dtype)
    is_best = is_inside & (score > probes.best_score)
    start_score = (centre.logdensity + log_scale.sum(1)).astype(dtype)
    return _Probes(
        log_scale,
        xp.minimum(xp.where(is_inside, 2 * probes.caution, 0.3 * probes.caution), 1),
        words,
        xp.where(is_first, start_score, probes.start_score),
        xp.where(is_best, score, probes.best_score),
        xp.where(is_best[:, None], widths, probes.best_widths),
        select(is_best, probe, probes.best),
    )


def _ascend(
    evaluate: Callable[[Vectors], Points],
    path: _Path,
    variances: Vectors,
    reach: Vectors,
    start_logdensity: AnyArray,
) -> _Path:
    """Try one step. A failure shortens the next, so no chain waits for another's line search."""
    point = path.point
    xp = namespace(point)
    direction = _quasi_newton_direction(path, variances)
    boldness = xp.minimum(path.boldness, (reach / abs(direction)).min(1))
    step = boldness[:, None] * direction
    trial = evaluate(point.coordinates + step)
    rounding = 4 * np.finfo(reach.dtype).eps * abs(point.logdensity)
    is_better = _is_inside(trial) & (trial.logdensity >= point.logdensity - rounding)

    promise = (direction * point.gradient).sum(1)
    change = point.gradient - trial.gradient
    curvature = (step * change).sum(1)
    is_informative = (is_better & (curvature > 1e-6 * boldness * promise))[:, None, None]
    weight = xp.sqrt(abs(curvature))[:, None]

    def remember(memory: AnyArray, latest: Vectors) -> AnyArray:
        shifted = xp.concatenate([memory[:, 1:], (latest / weight)[:, None]], 1)
        return xp.where(is_informative, shifted, memory)

    is_still_steep = curvature < 0.6 * boldness * promise
    bolder = xp.where(is_still_steep, 3 * boldness, xp.minimum(3 * boldness, 1))
    # A chain that began near the bulk needs no polish; one from afar may be in a narrow valley.
    is_near = point.logdensity - start_logdensity + promise < _WORTHWHILE_GAIN + 2 * step.shape[1]
    is_idle = is_near | ~(promise > 0.01) | (~is_better & (boldness * promise < 1e-3))
    return _Path(
        select(is_better, trial, point),
        remember(path.steps, step),
        remember(path.changes, change),
        xp.where(is_better, bolder, boldness / 4),
        xp.where(is_idle, path.idle_iterations + 1, 0),
    )


def _quasi_newton_direction(path: _Path, variances: Vectors) -> Vectors:
    """L-BFGS in the compact form of Byrd, Nocedal and Schnabel (1994), which needs no loop."""
    xp = namespace(variances)
    steps, changes, gradient = path.steps, path.changes, path.point.gradient[..., None]
    products = matmul(steps, changes.swapaxes(1, 2))
    is_above = np.arange(_MEMORY)[:, None] < np.arange(_MEMORY)
    inverse = xp.linalg.inv(xp.where(is_above, products, np.eye(_MEMORY, dtype=steps.dtype)))
    along_changes = matmul(inverse, matmul(steps, gradient))
    rest = variances[..., None] * (gradient - matmul(changes.swapaxes(1, 2), along_changes))
    along_steps = matmul(inverse.swapaxes(1, 2), along_changes - matmul(changes, rest))
    return (rest + matmul(steps.swapaxes(1, 2), along_steps))[..., 0]
