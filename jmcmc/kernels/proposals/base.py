"""The proposal protocol, and proposals made from a user's functions."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import require_callable
from jmcmc.core.target import Scalar
from jmcmc.kernels.requirement import Requirement


class MetropolisState(NamedTuple):
    position: PyTree
    logdensity: Scalar | None
    """``None`` for a proposal that supplies changes, whose running sum would gather rounding."""
    gradient: PyTree = None
    notes: PyTree = None
    """What the proposal learned from the start of the chain."""
    requirements: tuple[Requirement, ...] = ()


Visit = Callable[[PyTree], MetropolisState]
"""Evaluates the target at a proposed position."""


class Proposal(eqx.Module):
    """A random move, with its Hastings correction. Subclasses need only ``propose``."""

    uses_gradient: ClassVar[bool] = False

    def propose(self, key: Array, position: PyTree) -> tuple[PyTree, ArrayLike]:
        """A new position, and log q(position | proposed) − log q(proposed | position)."""
        raise NotImplementedError(f"{type(self).__name__} has no propose(key, position).")

    def propose_state(
        self, key: Array, state: MetropolisState, visit: Visit
    ) -> tuple[MetropolisState, ArrayLike]:
        """``propose``, for a proposal that reads more of a state than its position."""
        position, log_correction = self.propose(key, state.position)
        return visit(position), log_correction

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        """Notes on a chain's start, which its states keep, and what that start must satisfy."""
        return None, ()


def _scalar(logdensity: ArrayLike) -> Scalar:
    if jnp.shape(logdensity) != ():
        raise ValueError(
            "A proposal's logdensity must return a scalar, but it returned shape "
            f"{jnp.shape(logdensity)}. Sum its terms."
        )
    return jnp.asarray(logdensity)


class Symmetric(Proposal):
    """``draw(key, position)``, where a move and its reverse are equally likely.

    >>> proposal = Symmetric(lambda key, x: x + jax.random.uniform(key, minval=-1, maxval=1))
    """

    draw: Callable[[Array, PyTree], PyTree]

    def __init__(self, draw: Callable[[Array, PyTree], PyTree]) -> None:
        require_callable("draw", draw, "draw(key, position)")
        self.draw = as_pytree_callable(draw)

    def propose(self, key: Array, position: PyTree) -> tuple[PyTree, ArrayLike]:
        return self.draw(key, position), 0.0


class Asymmetric(Proposal):
    """``draw(key, position)``, with its density ``logdensity(proposed, *, given)``.

    The density must include every term that depends on ``proposed`` or on ``given``.
    """

    draw: Callable[[Array, PyTree], PyTree]
    logdensity: Callable[..., Any]

    def __init__(
        self, draw: Callable[[Array, PyTree], PyTree], logdensity: Callable[..., Any]
    ) -> None:
        require_callable("draw", draw, "draw(key, position)")
        require_callable("logdensity", logdensity, "logdensity(proposed, *, given)")
        try:
            inspect.signature(logdensity).bind(None, given=None)
        except TypeError:
            raise TypeError(
                "An asymmetric proposal's density must be logdensity(proposed, *, given): "
                "the keyword keeps the two positions from being swapped."
            ) from None
        self.draw = as_pytree_callable(draw)
        self.logdensity = as_pytree_callable(logdensity)

    def propose(self, key: Array, position: PyTree) -> tuple[PyTree, ArrayLike]:
        proposed = self.draw(key, position)
        backward = _scalar(self.logdensity(position, given=proposed))
        return proposed, backward - self.logdensity(proposed, given=position)


class Independent(Proposal):
    """``draw(key)``, whatever the position, with its density ``logdensity(proposed)``.

    Its tails should be at least as heavy as the target's, or chains stick in them.
    """

    draw: Callable[[Array], PyTree]
    logdensity: Callable[[PyTree], Any]

    def __init__(
        self, draw: Callable[[Array], PyTree], logdensity: Callable[[PyTree], Any]
    ) -> None:
        require_callable("draw", draw, "draw(key)")
        require_callable("logdensity", logdensity, "logdensity(proposed)")
        self.draw = as_pytree_callable(draw)
        self.logdensity = as_pytree_callable(logdensity)

    def propose(self, key: Array, position: PyTree) -> tuple[PyTree, ArrayLike]:
        proposed = self.draw(key)
        return proposed, _scalar(self.logdensity(position)) - self.logdensity(proposed)
