"""Moving chains out of modes that hold no mass.

Density alone cannot tell: a wide mode is low, and may hold all the mass. So a mode is judged by
density times volume, and given up only when it is negligible by a margin that covers the error of
that volume.
"""

from jaxtyping import Bool, Float, Int

from jmcmc.core.arrays import AnyArray, namespace

PerChain = Float[AnyArray, " chains"]


def is_negligible(
    logdensity: PerChain, log_volume: PerChain, size: int
) -> Bool[AnyArray, " chains"]:
    """``log_volume`` is not finite for a chain that has not moved, whose mode is narrower still."""
    xp = namespace(logdensity, log_volume)
    is_measured = xp.isfinite(log_volume)
    log_mass = xp.where(is_measured, logdensity + log_volume, -xp.inf)
    heaviest = xp.argmax(log_mass)
    log_mass = xp.where(is_measured, log_mass, logdensity + log_volume[heaviest])
    return is_measured.any() & (log_mass < log_mass[heaviest] - (10 + 2 * size))


def donors(is_dropped: Bool[AnyArray, " chains"]) -> Int[AnyArray, " chains"]:
    """For each chain, the one whose state it takes. The dropped are dealt to the rest in turn."""
    xp = namespace(is_dropped)
    kept_first = xp.argsort(is_dropped, stable=True)
    turn = xp.cumsum(is_dropped) % (~is_dropped).sum()
    return xp.where(is_dropped, kept_first[turn], xp.arange(len(is_dropped)))
