"""Differentiable solves on a chain that is stopped on reaching some states.

With M = −Q on the free states and the identity on the stopped ones, a *potential* solves M h = b
and an *occupation* solves y M = c. Implicit differentiation of those systems as they stand would
subtract nearly equal numbers and lose all that GTH gained. So the differences h[j] − h[i] are
unknowns of their own, and sources may come as flux along edges; derivatives of every order then
meet only quantities that the solver gives accurately.
"""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from jmcmc.core.lasting import LastingJvp
from jmcmc.markov import dense
from jmcmc.markov.chain import Chain, Mask, PerEdge, PerState, SparseChain
from jmcmc.markov.sparse.bridge import SparseSolver

Pair = tuple[PerState, PerEdge]

_ENTRIES_AT_ONCE = 2**22


class Solver(Protocol):
    """Solves with M, without derivatives. A solve that cannot be trusted gives NaN."""

    @property
    def is_stopped(self) -> Mask: ...

    def potential(self, source: Float[Array, "n *k"]) -> Float[Array, "n *k"]: ...

    def potential_and_differences(self, source: PerState) -> Pair: ...

    def occupation(self, source: PerState, flux: PerEdge) -> PerState:
        """Solve y M = source + the net inflow of ``flux``."""


def solver_of(chain: Chain, is_stopped: Mask) -> Solver:
    """Every free state must be able to reach a stopped one."""
    build = SparseSolver.of if isinstance(chain, SparseChain) else dense.solver_of
    return build(lax.stop_gradient(chain), is_stopped)


@LastingJvp
def potential(chain: Chain, solver: Solver, source: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
    """The expected sum of ``source`` along a path, its value where the path stops included."""
    return solver.potential(source)


@potential.defjvp
def _potential_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    chain, solver, source = primals

    def solve(chain: Chain, source: Array) -> Array:
        system = _System(chain, lax.stop_gradient(solver))
        if source.ndim == 1:
            return system.potential(source)
        batch_size = max(1, _ENTRIES_AT_ONCE // max(1, chain.values.size))
        return lax.map(jax.checkpoint(system.potential), source.T, batch_size=batch_size).T

    return jax.jvp(solve, (chain, source), (tangents[0], tangents[2]))


def occupation(chain: Chain, solver: Solver, source: PerState, flux: PerEdge) -> PerState:
    """The expected time in each free state, and the mass that arrives at each stopped one."""
    system = _System(chain, solver)
    return _solve(system.apply_left, (source, flux), system.solve_left, system.solve_right)


def _solve(apply: Callable, sources: Pair, solve: Callable, transpose: Callable) -> PerState:
    # One vector, since JAX 0.10 cannot transpose a solve if only part of its source is linear.
    packed, unpack = ravel_pytree(sources)

    def pack(pair: Pair) -> Array:
        return ravel_pytree(pair)[0]

    solution = lax.custom_linear_solve(
        lambda vector: pack(apply(unpack(vector))),
        packed,
        lambda _, vector: pack(solve(*unpack(vector))),
        lambda _, vector: pack(transpose(*unpack(vector))),
    )
    return unpack(solution)[0]


class _System:
    """M in mixed form: one equation and one unknown for each state and for each edge."""

    def __init__(self, chain: Chain, solver: Solver) -> None:
        self.chain, self.solver = chain, solver
        self.weights = chain.weights - jnp.where(
            chain.at_source(solver.is_stopped), chain.weights, 0
        )

    def potential(self, source: PerState) -> PerState:
        sources = source, jnp.zeros_like(self.weights)
        return _solve(self.apply_right, sources, self.solve_right, self.solve_left)

    def apply_right(self, unknowns: Pair) -> Pair:
        values, differences = unknowns
        drift = self.chain.sum_out(self.weights * differences)
        held = jnp.where(self.solver.is_stopped, values, 0)
        return held - drift, differences - self.chain.differences(values)

    def apply_left(self, unknowns: Pair) -> Pair:
        mass, flux = unknowns
        gained = self.chain.sum_in(flux) - self.chain.sum_out(flux)
        held = jnp.where(self.solver.is_stopped, mass, 0)
        return held - gained, flux - self.chain.at_source(mass) * self.weights

    def solve_right(self, source: PerState, offsets: PerEdge) -> Pair:
        # For a first derivative the offsets are a constant 0, and XLA then drops the product.
        source += self.chain.sum_out(jnp.where(offsets == 0, 0, self.weights * offsets))
        values, differences = self.solver.potential_and_differences(source)
        return values, differences + offsets

    def solve_left(self, source: PerState, flux: PerEdge) -> Pair:
        mass = self.solver.occupation(source, flux)
        return mass, flux + self.chain.at_source(mass) * self.weights
