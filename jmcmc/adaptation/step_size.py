"""Steering a step size towards an acceptance rate, by stochastic approximation."""

from jaxtyping import Float

from jmcmc.core.arrays import AnyArray


def acceptance_surplus(acceptance: AnyArray, target: AnyArray) -> Float[AnyArray, "..."]:
    """What to add to the log step size, per unit of gain.

    The scaling makes the slope of its mean near the target about the same for every target.
    """
    return (acceptance - target) / (0.5 - abs(target - 0.5))
