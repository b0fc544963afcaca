"""What follows from which moves are possible: reachability, classes and cycles.

SciPy does the work, except for a traced dense chain, which stays in JAX.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jmcmc.core.arrays import AnyArray, is_traced, matmul
from jmcmc.markov.chain import Chain, DenseChain, Mask, PerState
from jmcmc.markov.sparse.bridge import on_host, per_state

Labels = Int[AnyArray, " n"]


class Classes(NamedTuple):
    root: Labels
    """The lowest state that each state communicates with."""
    is_closed: Mask

    @property
    def is_closed_root(self) -> Mask:
        return self.is_closed & (self.root == np.arange(len(self.root)))

    @property
    def has_one_visible_closed_class(self) -> bool:
        return not is_traced(self) and self.is_closed_root.sum() == 1


class Cycles(NamedTuple):
    period: Labels
    """Of each state's class if that is closed, and otherwise 1."""
    phase: Labels
    """Each step within a closed class adds 1 to this, modulo the period."""


def reaches(chain: Chain, target: Mask, avoiding: Mask) -> Mask:
    """The states with a path to ``target`` that starts from no state of ``avoiding``."""
    if _stays_in_jax(chain):
        return _walk((chain.values > 0).T & ~avoiding, target)[0]
    from jmcmc.markov.sparse import topology

    return on_host(topology.reaches, per_state(chain, bool), chain, target, avoiding)


def find_classes(chain: Chain) -> Classes:
    if _stays_in_jax(chain):
        return _classes_by_squaring((chain.values > 0) | chain.is_loop)
    from jmcmc.markov.sparse import topology

    like = per_state(chain, np.int32), per_state(chain, bool)
    return Classes(*on_host(topology.classes, like, chain))


def find_cycles(chain: Chain, classes: Classes) -> Cycles:
    if chain.is_continuous:
        return Cycles(np.ones(chain.num_states, np.int32), np.zeros(chain.num_states, np.int32))
    if _stays_in_jax(chain):
        return _cycles_by_walking(chain.values > 0, classes)
    from jmcmc.markov.sparse import topology

    like = (per_state(chain, np.int32),) * 2
    return Cycles(*on_host(topology.cycles, like, chain, classes.root, classes.is_closed_root))


def balance(chain: Chain) -> tuple[PerState, Float[AnyArray, ""]]:
    """Log weights in detailed balance along a spanning forest, and the worst misfit on any edge.

    The misfit is infinite if some move cannot be undone.
    """
    if isinstance(chain, DenseChain):
        return _balance_by_walking(lax.stop_gradient(chain).weights)
    from jmcmc.markov.sparse import reversible

    like = per_state(chain, chain.dtype), jax.ShapeDtypeStruct((), chain.dtype)
    return on_host(reversible.log_weights, like, chain)


def is_balanced(misfit: AnyArray) -> Bool[AnyArray, ""]:
    """Whether a misfit is no more than rounding would gather around a long cycle."""
    return misfit <= 4 * np.finfo(misfit.dtype).eps ** (2 / 3)


def _stays_in_jax(chain: Chain) -> bool:
    return isinstance(chain, DenseChain) and is_traced(chain)


def _walk(
    is_edge: Bool[Array, "n n"], is_root: Mask, lengths: Array | None = None, restart: bool = False
) -> tuple[Mask, Array]:
    """The states reached from the roots, and the summed ``lengths`` of a path to each.

    With ``restart``, a state that is out of reach becomes another root.
    """

    def is_unfinished(carry: tuple[Array, ...]) -> Array:
        is_reached, is_done, _ = carry
        return ~is_reached.all() & (restart | (is_reached & ~is_done).any())

    def expand(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        is_reached, is_done, distance = carry
        state = jnp.where(is_done, -1, is_reached).argmax()
        is_reached = is_reached.at[state].set(True)
        step = 1 if lengths is None else lengths[state]
        distance = jnp.where(is_edge[state] & ~is_reached, distance[state] + step, distance)
        return is_reached | is_edge[state], is_done.at[state].set(True), distance

    distance = jnp.zeros(len(is_edge), np.int32 if lengths is None else lengths.dtype)
    start: tuple[Array, ...] = jnp.asarray(is_root), jnp.zeros(len(is_edge), bool), distance
    is_reached, _, distance = lax.while_loop(is_unfinished, expand, start)
    return is_reached, distance


@jax.jit
def _classes_by_squaring(is_edge: Bool[Array, "n n"]) -> Classes:
    def square(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        counts = carry[0].astype(np.float32)
        is_path = matmul(counts, counts) > 0
        return is_path, (is_path != carry[0]).any() & ~is_path.all()

    is_path, _ = lax.while_loop(lambda carry: carry[1], square, (is_edge, ~is_edge.all()))
    return Classes((is_path & is_path.T).argmax(1).astype(np.int32), (is_path <= is_path.T).all(1))


@jax.jit
def _cycles_by_walking(is_edge: Bool[Array, "n n"], classes: Classes) -> Cycles:
    is_edge &= classes.is_closed[:, None]
    _, depth = _walk(is_edge, classes.is_closed_root)
    slack = jnp.where(is_edge, abs(depth[:, None] + 1 - depth), 0)
    is_together = classes.root[:, None] == classes.root
    period = jnp.maximum(_gcd_of_rows(jnp.where(is_together, _gcd_of_rows(slack), 0)), 1)
    return Cycles(period, depth % period)


def _gcd_of_rows(numbers: Int[Array, "n n"]) -> Labels:
    def reduce(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        divisor = carry[0]
        remainder = (numbers % jnp.maximum(divisor, 1)[:, None]).max(1)
        return jnp.gcd(divisor, remainder), remainder.any()

    return lax.while_loop(lambda carry: carry[1], reduce, (numbers.max(1), jnp.bool(True)))[0]


@jax.jit
def _balance_by_walking(weights: Float[Array, "n n"]) -> tuple[PerState, Array]:
    is_edge = weights > 0
    logs = jnp.log(jnp.where(is_edge, weights, 1))
    log_ratios = logs - logs.T
    _, log_weights = _walk(is_edge, jnp.zeros(len(weights), bool), log_ratios, restart=True)
    misfit = abs(log_weights[:, None] + log_ratios - log_weights)
    # Logarithms carry rounding in proportion to their size, which is no fault of the chain.
    misfit -= 4 * np.finfo(weights.dtype).eps * (abs(log_weights) + abs(logs) + abs(logs.T))
    return log_weights, jnp.where(is_edge, jnp.where(is_edge.T, misfit, jnp.inf), 0).max()
