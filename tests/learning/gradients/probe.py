import jax
import jax.numpy as jnp

from jmcmc.core.staging import shape_of
from jmcmc.learning.gradients.integrand import stage_integrand
from jmcmc.learning.gradients.validity import validity


def validity_of(f, logdensity, draws, support=lambda theta: None):
    """The factor that refuses wrong derivatives, as a function of theta, on given draws."""
    draws = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], draws)
    position = shape_of(draws, leading_axes=2)

    def factor(theta):
        integrand = stage_integrand(
            lambda x: f(x, theta), logdensity, position, (theta,), support(theta)
        )
        return 1 + validity(integrand, draws)

    return factor
