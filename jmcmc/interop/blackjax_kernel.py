"""A BlackJAX algorithm as a kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jmcmc.core.arrays import cast_like
from jmcmc.core.chart import Chart
from jmcmc.core.code import Function
from jmcmc.core.inputs import as_float_array, is_number_list, require_callable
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

    >>> import blackjax
    >>> kernel = from_blackjax(blackjax.nuts, step_size=0.5, inverse_mass_matrix=jnp.ones(3))
    """
    blackjax = require("blackjax")
    if isinstance(algorithm, blackjax.SamplingAlgorithm):
        raise TypeError(
            "algorithm is already bound to a log density, but the kernel must follow the one that "
            "it is run on. Write from_blackjax(blackjax.mala, step_size=0.1), for example."
        )
    require_callable("algorithm", algorithm, "such as blackjax.nuts")
    arrays, settings = {}, {}
    for name, value in parameters.items():
        if is_number_list(value) or eqx.is_inexact_array(value):
            arrays[name] = as_float_array(name, value)
        else:
            settings[name] = value
    names = [name for name, value in vars(blackjax).items() if value is algorithm]
    if names and all(isinstance(value, int | float | str | None) for value in settings.values()):
        return BlackJAXKernel(_Shipped(names[0], tuple(settings.items())), arrays)
    return BlackJAXKernel(Function(partial(algorithm, **settings)), arrays)


class _Shipped(eqx.Module):
    """One of BlackJAX's own algorithms. It holds no user's code, so it is traced only once."""

    name: str = eqx.field(static=True)
    settings: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __call__(self, logdensity: LogDensity, **arrays: Array) -> Any:
        return getattr(require("blackjax"), self.name)(logdensity, **dict(self.settings), **arrays)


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

    algorithm: _Shipped | Function
    arrays: dict[str, Array]
    is_tunable: ClassVar[bool] = False

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> BlackJAXState:
        space = _Unconstrained.of(logdensity, position)
        inner = self.algorithm(space.logdensity, **self.arrays).init(space.free(position), key)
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
        inner, reported = self.algorithm(space.logdensity, **self.arrays).step(key, state.inner)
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
