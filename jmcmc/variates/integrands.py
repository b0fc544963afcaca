"""What ``integrate`` averages: a function on a box, of a sampler's draws, or of weighted draws."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray
from jmcmc.core.staging import Staged
from jmcmc.variates import floats
from jmcmc.variates.designs import Design


class Integrand(eqx.Module):
    """A term for each random input. The integral is the terms' mean, weighted if they say so."""

    f: Staged

    def prepare(self, design: Design, seed: noise.Seed) -> Array:
        return seed

    def inputs(self, design: Design, prepared: Array, block: AnyArray) -> Array:
        """One block of inputs. Points and their replicates come last, where CPUs vectorise."""
        return design.keys(prepared, block)

    @abc.abstractmethod
    def term(self, source: Array) -> tuple[PyTree, Array | None]:
        """The value for one input, and its log weight if it has one."""


class OnBox(Integrand):
    lower: Float[Array, "*shape"]
    upper: Float[Array, "*shape"]

    def prepare(self, design: Design, seed: noise.Seed) -> Array:
        return design.prepare(seed, self.lower.size)

    def inputs(self, design: Design, prepared: Array, block: AnyArray) -> Array:
        return design.points(prepared, block, self.lower.size, self.lower.dtype)

    def term(self, source: Array) -> tuple[PyTree, None]:
        sides = self.upper - self.lower
        point = self.lower + sides * source.reshape(sides.shape)
        # Rounding must not put a point on the boundary, where f may be infinite.
        least = floats.neighbour(jnp.minimum(self.lower, self.upper), 1)
        most = floats.neighbour(jnp.maximum(self.lower, self.upper), -1)
        point += lax.stop_gradient(jnp.clip(point, least, most) - point)
        values = self.f(lax.optimization_barrier(point))  # Fused into f's sums, points are slower.
        return jax.tree.map(lambda value: value * jnp.prod(sides), values), None


class Sampled(Integrand):
    draw: Staged

    def term(self, source: Array) -> tuple[PyTree, None]:
        return self.f(self.draw(source)), None


class Weighted(Integrand):
    """Importance sampling: ∫ f, or with a ``target`` the mean of f under it."""

    draw: Staged
    proposal_logdensity: Staged
    target: Staged | None

    def term(self, source: Array) -> tuple[PyTree, Array]:
        point = self.draw(source)
        log_weight = -self.proposal_logdensity(point)
        if self.target is not None:
            log_weight += self.target(point)
        log_weight = log_weight.astype(jnp.result_type(log_weight, np.float32))
        # Off the target's support the weight is zero, and f need not be defined.
        is_outside = jnp.isneginf(log_weight) | jnp.isnan(log_weight)
        point = jax.tree.map(lambda x: jnp.where(is_outside, lax.stop_gradient(x), x), point)
        values = jax.tree.map(lambda value: jnp.where(is_outside, 0, value), self.f(point))
        return values, jnp.where(is_outside, -np.inf, log_weight)
