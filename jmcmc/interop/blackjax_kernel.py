"""A BlackJAX algorithm as a kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jmcmc.core.arrays import cast_like
from jmcmc.core.chart import Chart
from jmcmc.core.code import Function
from jmcmc.core.inputs import require_callable
from jmcmc.core.support import is_support
from jmcmc.core.target import LogDensity, Scalar, Target, as_target
from jmcmc.interop.optional import require
from jmcmc.kernels.base import Info, Kernel

# These multiply the function by a Gaussian prior of their own.
_OTHER_TARGETS = ("EllipSliceState", "MarginalState")
_CACHED = ("position", "logdensity", "logdensity_grad")


def from_blackjax(algorithm: Callable[..., Any], /, **parameters: Any) -> Kernel:
    """A kernel that runs ``algorithm(logdensity, **parameters)``.

    The parameters are used as given: warm-up runs the chains, but tunes nothing. With ``support``,
    the algorithm sees a position of the same structure in unconstrained coordinates.

    >>> kernel = from_blackjax(blackjax.nuts, step_size=0.5, inverse_mass_matrix=jnp.ones(3))
    """
    if isinstance(algorithm, require("blackjax").SamplingAlgorithm):
        raise TypeError(
            "algorithm is already bound to a log density, but the kernel must follow the one that "
            "it is run on. Write from_blackjax(blackjax.mala, step_size=0.1), for example."
        )
    require_callable("algorithm", algorithm, "such as blackjax.nuts")
    return BlackJAXKernel(Function(partial(algorithm, **parameters)))


class BlackJAXState(NamedTuple):
    position: PyTree
    inner: Any
    """BlackJAX's own state, whose position is unconstrained."""

    @property
    def logdensity(self) -> Scalar:
        return self.inner.logdensity


class _Unconstrained(NamedTuple):
    """The target in coordinates that keep the position's structure."""

    target: Target
    chart: Chart | None
    """Without constraints there is none, so that positions may be discrete."""

    @classmethod
    def of(cls, logdensity: LogDensity, position: PyTree) -> "_Unconstrained":
        target = as_target(logdensity, position)
        return cls(target, Chart.of(target, position) if target.is_constrained else None)

    def free(self, position: PyTree) -> PyTree:
        return jax.tree.map(
            lambda support, leaf: support.unconstrain(jnp.asarray(leaf, jnp.result_type(leaf))),
            self.target.support,
            position,
            is_leaf=is_support,
        )

    def position(self, free: PyTree) -> PyTree:
        return free if self.chart is None else self.chart.position(ravel_pytree(free)[0])

    def logdensity(self, free: PyTree) -> Scalar:
        if self.chart is None:
            return self.target(free)
        return self.chart.logdensity(self.target, ravel_pytree(free)[0])


class BlackJAXKernel(Kernel):
    """See ``from_blackjax``."""

    build: Function

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> BlackJAXState:
        space = _Unconstrained.of(logdensity, position)
        inner = self.build(space.logdensity).init(space.free(position), key)
        is_plain = hasattr(inner, "position") and hasattr(inner, "logdensity")
        if not is_plain or type(inner).__name__ in _OTHER_TARGETS:
            raise TypeError(
                f"An algorithm whose state is a {type(inner).__name__} is not one Markov chain on "
                "the log density as given. See jmcmc.EllipticalSlice, SGLD and smc."
            )
        return BlackJAXState(space.position(inner.position), inner)

    def refresh(
        self, logdensity: LogDensity, state: BlackJAXState, position: PyTree
    ) -> BlackJAXState:
        fresh = self.init(jax.random.key(0), logdensity, position).inner
        cached = {name: getattr(fresh, name) for name in _CACHED if name in fresh._fields}
        return BlackJAXState(position, state.inner._replace(**cached))

    def step(
        self, key: Array, logdensity: LogDensity, state: BlackJAXState
    ) -> tuple[BlackJAXState, Info]:
        space = _Unconstrained.of(logdensity, state.position)
        inner, reported = self.build(space.logdensity).step(key, state.inner)
        has_moved = jnp.any(
            ravel_pytree(inner.position)[0] != ravel_pytree(state.inner.position)[0]
        )
        info = Info(
            is_accepted=getattr(reported, "is_accepted", has_moved),
            acceptance_probability=jnp.asarray(
                getattr(reported, "acceptance_rate", has_moved), inner.logdensity.dtype
            ),
            is_outside=jnp.bool(False),
            is_nan=jnp.bool(False),
            is_divergent=jnp.bool(getattr(reported, "is_divergent", False)),
            num_evaluations=jnp.asarray(getattr(reported, "num_integration_steps", 1), np.int32),
        )
        position = cast_like(space.position(inner.position), state.position)
        return BlackJAXState(position, inner), info
