"""Proposals for ``jmcmc.Metropolis``.

A bare function is not a proposal. Wrapping it says whether it is symmetric or gives its density,
so the Hastings correction can be neither forgotten nor reversed.
"""

import abc
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import require_callable
from jmcmc.core.target import Scalar

__all__ = ["Asymmetric", "Independent", "Proposal", "Symmetric"]


class Proposal(eqx.Module):
    """A random move, with its Hastings correction."""

    @abc.abstractmethod
    def propose(self, key: Array, position: PyTree) -> tuple[PyTree, ArrayLike]:
        """A new position, and log q(position | proposed) − log q(proposed | position)."""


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
