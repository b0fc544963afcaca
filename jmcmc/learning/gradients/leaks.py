"""Finding jumps that are too small and too many to bisect, as in a sum of steps over data.

Together they leak: as the parameters move, a value changes by more than its slope adds up to.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.learning.gradients.integrand import Integrand
from jmcmc.learning.gradients.nudges import shifted
from jmcmc.learning.gradients.watch import Watch

_REACHES = np.array([1e-4, 1e-3, 1e-2, 1e-1], np.float32)
"""How far the parameters move each way, in units of one plus their size."""


def leaks(
    watch: Watch, integrand: Integrand, places: tuple[PyTree, Array], least: float, slack: float
) -> Bool[Array, " watched"]:
    """Whether most of these draws, given with their coordinates, leak more than ``least``.

    ``slack`` is the relative error with which the functions may round their parameters.
    """

    def visit(shift: Array, draw: PyTree, at: Array) -> tuple[Array, Array]:
        def twice(shift: Array) -> tuple[Array, Array]:
            values = watch.values(shifted(integrand, watch.masks[-1], shift, shift), draw, at)
            return values, values

        return watch.jacobian(twice, has_aux=True)(shift)

    def typical_leak(reach: Array) -> Float[Array, " watched"]:
        at_all = jax.vmap(jax.vmap(visit, (None, 0, 0)), (0, None, None))
        slopes, values = at_all(reach * np.arange(-1, 2, dtype=np.float32), *places)
        trapezoid = reach * (slopes[0] + slopes[2])
        simpson = (trapezoid + 4 * reach * slopes[1]) / 3
        rounding = 32 * jnp.finfo(np.float32).eps * abs(values).max(0) + slack * abs(slopes).mean(
            (0, 1)
        )
        leak = jnp.median(abs(values[2] - values[0] - simpson) - rounding, 0)
        return leak - 2 * abs(simpson - trapezoid).mean(0)

    # Rounding, or one jump in the parameters alone, does not grow with the reach.
    by_reach = lax.map(typical_leak, _REACHES)
    near, far = by_reach[:-1], by_reach[1:]
    return ((near > least / 10) & (far > least) & (far > 3 * near)).any(0)
