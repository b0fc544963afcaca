"""An exact draw of one block from its conditional distribution."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.core.arrays import all_finite, select
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import require_callable
from jmcmc.core.target import LogDensity, Target, as_target
from jmcmc.kernels.base import Kernel
from jmcmc.kernels.positions import as_position, conform
from jmcmc.kernels.requirement import Requirement
from jmcmc.kernels.views import Conditioned, lens_of, parts_of

_INVALID_DRAW = (
    "A Conditional's draw gave a value that is NaN, infinite or outside its support, so it is not "
    "exact. Check the formula, also for empty groups. If a gamma or Dirichlet draw rounds to zero, "
    "use float64 or sample its logarithm."
)


class ConditionalState(NamedTuple):
    position: PyTree
    is_sound: Bool[Array, ""]
    """Whether every draw so far was a valid position."""


class Conditional(Kernel):
    """Replace a block of ``Gibbs`` with ``draw(key, position)``, given the whole position.

    ``draw`` returns the block's value, or a dictionary of new values by name. There is no accept
    step, so it must be exact. One that is not finite, or is outside the support, fails the run's
    checks. Under ``ParallelTempering`` it must take the keyword ``inverse_temperature`` too, and
    draw from the tempered conditional.

    >>> kernel = Conditional(lambda key, position: position["y"] / 2 + jax.random.normal(key))
    """

    draw: Callable[..., PyTree]
    takes_temperature: bool = eqx.field(static=True)

    is_tunable: ClassVar[bool] = False

    def __init__(self, draw: Callable[..., PyTree]) -> None:
        require_callable("draw", draw, "draw(key, position)")
        self.draw = as_pytree_callable(draw)
        self.takes_temperature = "inverse_temperature" in inspect.signature(draw).parameters

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> ConditionalState:
        return ConditionalState(as_position(position), jnp.ones((), bool))

    def refresh(
        self, logdensity: LogDensity, state: ConditionalState, position: PyTree
    ) -> ConditionalState:
        return state._replace(position=position)

    def step(
        self, key: Array, logdensity: LogDensity, state: ConditionalState
    ) -> tuple[ConditionalState, Requirement]:
        lens = lens_of(logdensity)
        if not lens.is_known:
            raise TypeError(
                "A Conditional draws from the untouched target, so it cannot be used where the "
                "target is changed, as it is here. Give the block a kernel such as Metropolis."
            )
        if lens.inverse_temperature is not None and not self.takes_temperature:
            raise TypeError(
                "A Conditional under ParallelTempering must draw from the tempered conditional. "
                "Write draw(key, position, inverse_temperature), or give the block a kernel."
            )
        keywords = {"inverse_temperature": lens.scale * 1.0} if self.takes_temperature else {}
        drawn = self.draw(key, lens.whole(state.position), **keywords)
        if isinstance(logdensity, Target) and isinstance(logdensity.logdensity, Conditioned):
            drawn = _of_block(drawn, logdensity.logdensity, state.position)
        drawn = conform(drawn, state.position, "A Conditional's draw")
        is_valid = as_target(logdensity, drawn).contains(drawn) & all_finite(drawn)
        # Hot conditionals often overflow. To stay put is then exact, on the floats that there are.
        is_sound = state.is_sound & (is_valid | (lens.scale < 1))
        state = ConditionalState(select(is_valid, drawn, state.position), is_sound)
        return state, Requirement(is_sound, _INVALID_DRAW)


def _of_block(drawn: Any, view: Conditioned, current: PyTree) -> PyTree:
    """The block's value, from any form that says it without doubt."""
    names, parts = view.block.members, parts_of(view.position)
    if view.block.names is None or jax.tree.structure(drawn) == jax.tree.structure(current):
        return drawn
    if isinstance(drawn, tuple) and type(drawn) is not type(view.position):
        by_name = dict(zip(names, drawn, strict=False)) if len(drawn) == len(names) else {}
    else:
        by_name = parts_of(drawn) or {names[0]: drawn}
    changed = {
        name
        for name, value in by_name.items()
        if name in names or not _is_same(value, parts.get(name))
    }
    if changed != set(names):
        raise ValueError(
            f"A Conditional's draw must give new values for {list(names)} alone, but it gave "
            f"{sorted(changed, key=str)}. Return a dictionary of the block's values."
        )
    return view.block.pick(by_name)


def _is_same(first: PyTree, second: PyTree) -> bool:
    return list(map(id, jax.tree.leaves(first))) == list(map(id, jax.tree.leaves(second)))
