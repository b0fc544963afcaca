"""What ``jmcmc.tune`` maximises. An objective is any function from ``Moves`` to a number."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from jmcmc.core.target import Scalar

__all__ = ["Moves", "jump_distance", "speed_measure"]


class Moves(NamedTuple):
    """One transition of every chain, differentiable in the kernel's parameters."""

    before: PyTree
    """Positions, with a leading axis of moves. A chain may give several."""
    after: PyTree
    weights: Float[Array, " moves"]
    """Ones, whose derivatives stand for those of the kernel's random choices."""
    acceptance: Scalar
    """The mean probability of accepting."""
    log_acceptance: Scalar
    """Its log. For ``Metropolis``, the mean of the log at each position, so that none is stuck."""
    entropy: Scalar
    """Of the proposal, for each coordinate and up to a constant: the log of a typical step."""
    dimension: int
    log_cost: Scalar | float = 0.0
    """Of the evaluations in a transition, up to a constant."""

    def mean(self, values: Float[Array, " moves"]) -> Scalar:
        """The mean over moves. A plain mean has the same value, but the wrong derivative."""
        return jnp.mean(self.weights * values)


Objective = Callable[[Moves], Scalar]


def speed_measure(moves: Moves) -> Scalar:
    """The log of acceptance × step² / cost, with the step as a geometric mean over all directions.

    This is the speed measure of Titsias and Dellaportas (2019), with a fixed weight on the entropy.
    A proposal cannot gain by giving up a direction. In many dimensions the best acceptance rate is
    then the classical one of each kernel; in few, the power of the step must be lower.
    """
    log_step = moves.entropy - moves.log_cost / 2
    return moves.log_acceptance + power_of_step(moves.dimension) * log_step


def power_of_step(dimension: int) -> float:
    return 2 * dimension / (dimension + 2)


def jump_distance(moves: Moves) -> Scalar:
    """The log of the expected squared jump, over its cost. It neglects narrow directions."""
    squares = ((flattened(moves.after) - flattened(moves.before)) ** 2).sum(1)
    return jnp.log(moves.mean(squares) + jnp.finfo(squares.dtype).tiny) - moves.log_cost


def flattened(positions: PyTree) -> Float[Array, "chains size"]:
    leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(positions)]
    return jnp.concatenate(leaves, 1, dtype=jnp.result_type(float, *leaves))
