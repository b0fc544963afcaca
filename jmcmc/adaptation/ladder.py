"""Spacing a ladder of temperatures so that all swaps are rejected equally often.

The rate of rejection between two rungs measures a distance, and distances add up along the ladder
(Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022). New rungs go at equal distances.
"""

import math

import numpy as np
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, namespace

Gaps = Float[AnyArray, " rungs-1"]

LEAST_INVERSE_TEMPERATURE = 1e-6
MOST_REJECTION = 0.6
"""A ladder that would reject more stops short of the least inverse temperature."""

_MAX_DEFAULT_RUNGS = 48
_MAX_MOVES_PER_DRAW = 4096
_MOVES_IN_A_TYPICAL_STEP = 4
_WIDE_GAP = 3.0


def log_inverse_temperatures(log_gaps: Gaps) -> Float[AnyArray, " rungs"]:
    xp = namespace(log_gaps)
    return xp.concatenate([np.zeros(1, log_gaps.dtype), -xp.cumsum(xp.exp(log_gaps))])


def first_gaps(dimension: float, num_rungs: int | None) -> Gaps:
    """The geometric ladder that suits a Gaussian."""
    num_rungs = num_rungs or min(math.ceil(4 + 5 * math.sqrt(dimension)), _MAX_DEFAULT_RUNGS)
    widest = -math.log(LEAST_INVERSE_TEMPERATURE) / (num_rungs - 1)
    return np.full(num_rungs - 1, math.log(min(1.7 / math.sqrt(dimension), widest)))


def distances(rejection: Gaps) -> Gaps:
    """Stretched near 1, where rejection can grow no more however far apart the rungs are."""
    xp = namespace(rejection)
    return xp.arctanh(xp.clip(rejection, 1e-3, 0.999))


def respaced(log_gaps: Gaps, rejection: Gaps, keeps_ends: bool) -> Gaps:
    xp = namespace(log_gaps, rejection)
    count, gaps, lengths = len(log_gaps), xp.exp(log_gaps), distances(rejection)
    total = lengths.sum()
    if not keeps_ends:
        # One more gap, as steep as the last, leads on to the least inverse temperature.
        beyond = xp.maximum(-math.log(LEAST_INVERSE_TEMPERATURE) - gaps.sum(), 1e-3)
        lengths = xp.append(lengths, lengths[-1] / gaps[-1] * beyond)
        gaps = xp.append(gaps, beyond)
        total = xp.minimum(lengths.sum(), count * math.atanh(MOST_REJECTION))
    ends, goals = xp.cumsum(lengths), total * np.arange(1, count + 1) / count
    index = xp.minimum((ends < goals[:, None]).sum(1), len(gaps) - 1)
    gap, share = gaps[index], xp.clip(1 + (goals - ends[index]) / lengths[index], 0, 1)
    # A wide gap is affordable only on a bounded space, where distance is linear in β itself.
    linear = -xp.log(1 - share + share * xp.exp(-gap))
    is_linear = (gap > _WIDE_GAP) & (index < count) & (share < 0.999)
    depths = (xp.cumsum(gaps) - gaps)[index] + xp.where(is_linear, linear, share * gap)
    return xp.log(xp.maximum(xp.diff(depths, prepend=0), 1e-5)).astype(log_gaps.dtype)


def transitions_per_draw(rejection: Gaps, num_moves: int) -> AnyArray:
    """Enough for two round trips, if the kernel's ``num_moves`` forget its past between swaps."""
    xp = namespace(rejection)
    round_trip = 2 + 2 * (rejection / xp.maximum(1 - rejection, 0.05)).sum()
    cost = (len(rejection) + 1) * max(num_moves, _MOVES_IN_A_TYPICAL_STEP)
    affordable = max(_MAX_MOVES_PER_DRAW // cost, 1)
    return xp.minimum(xp.round(2 * round_trip), affordable)
