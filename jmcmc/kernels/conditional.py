"""An exact draw of one block from its conditional distribution."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax import Array
from jaxtyping import PyTree

from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import require_callable
from jmcmc.core.target import LogDensity, Target
from jmcmc.kernels.base import Kernel
from jmcmc.kernels.metropolis import as_position, conform
from jmcmc.kernels.views import Conditioned, lens_of, parts_of


class ConditionalState(NamedTuple):
    position: PyTree


class Conditional(Kernel):
    """Replace a block of ``Gibbs`` with ``draw(key, position)``, given the whole position.

    ``draw`` returns the block's value, or a dictionary of new values by name. Nothing is rejected,
    so it must be exact. Under ``ParallelTempering`` it must take the keyword
    ``inverse_temperature`` too, and draw from the tempered conditional.

    >>> kernel = Conditional(lambda key, position: position["y"] / 2 + jax.random.normal(key))
    """

    draw: Callable[..., PyTree]
    takes_temperature: bool = eqx.field(static=True)

    def __init__(self, draw: Callable[..., PyTree]) -> None:
        require_callable("draw", draw, "draw(key, position)")
        self.draw = as_pytree_callable(draw)
        self.takes_temperature = "inverse_temperature" in inspect.signature(draw).parameters

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> ConditionalState:
        return ConditionalState(as_position(position))

    def step(
        self, key: Array, logdensity: LogDensity, state: ConditionalState
    ) -> tuple[ConditionalState, None]:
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
        return ConditionalState(conform(drawn, state.position, "A Conditional's draw")), None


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
