"""Warm-up for a composite of blocks, each of which tunes its own kernel."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation, Schedule, Update, Window
from jmcmc.adaptation.gradient import GradientAdaptation
from jmcmc.adaptation.moves import MoveAdaptation
from jmcmc.core.arrays import AnyArray, cast_like, namespace, replace, select
from jmcmc.core.trees import num_scalars

# Blocks tune to each other's values, so they all need time to arrive.
_SHORTEST = Schedule(first=32, shortest_last=64, longest=512, closing=0, rows=16)
# The start of a block that moves first, such as a mixture's labels, is often a placeholder. Fitting
# the next block to it would spoil a good start, unless that gains more than this for each scalar.
_MOST_MISFIT = 1000


class BlockAdaptation(Adaptation):
    """For a kernel with ``kernels``, whose state and info both have ``blocks``.

    A block that tunes nothing has no say in the schedule, unless no block tunes anything.
    """

    adaptations: tuple[Adaptation, ...]
    blocks: tuple[Any, ...] = eqx.field(static=True)

    @property
    def _leaders(self) -> dict[int, Adaptation]:
        every = dict(enumerate(self.adaptations))
        idle = (Adaptation, MoveAdaptation)
        return {index: part for index, part in every.items() if type(part) not in idle} or every

    def schedule(self, num_chains: int) -> Schedule:
        schedules = [part.schedule(num_chains) for part in self._leaders.values()]
        return Schedule(*map(max, _SHORTEST, *schedules))

    def prepare(self, kernel: Any) -> Any:
        pairs = zip(self.adaptations, kernel.kernels, strict=True)
        return replace(kernel, kernels=tuple(part.prepare(inner) for part, inner in pairs))

    def start(
        self, kernel: Any, states: PyTree, init: Callable[[PyTree], PyTree]
    ) -> tuple[Any, PyTree]:
        kernels, parts, position = list(kernel.kernels), list(states.blocks), states.position
        for index, adaptation in self._leaders.items():
            if type(adaptation).start is Adaptation.start:
                continue
            block = self.blocks[index]

            def init_block(value: PyTree, index: int = index, rest: PyTree = position) -> PyTree:
                return init(self.blocks[index].put(rest, value)).blocks[index]

            fresh = init_block(block.pick(position))
            kernels[index], parts[index] = adaptation.start(kernels[index], fresh, init_block)
            if isinstance(adaptation, GradientAdaptation) and (
                size := self._waiting(index, states)
            ):
                gain = parts[index].logdensity - fresh.logdensity
                parts[index] = select(gain > _MOST_MISFIT * size, parts[index], fresh)
            position = block.put(position, parts[index].position)
        started = states._replace(position=position, blocks=tuple(parts))
        return replace(kernel, kernels=tuple(kernels)), started

    def _waiting(self, index: int, states: PyTree) -> int:
        """How many scalars move before this block does, but cannot climb."""
        pairs = zip(self.adaptations[:index], states.blocks, strict=False)
        waiting = [state.position for part, state in pairs if type(part) is not GradientAdaptation]
        return num_scalars(waiting, leading_axes=1)

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        triples = zip(self.adaptations, kernel.kernels, infos.blocks, strict=True)
        nudged = tuple(part.nudge(inner, info, gain) for part, inner, info in triples)
        return replace(kernel, kernels=nudged)

    def observe(self, state: PyTree, info: PyTree) -> PyTree:
        return {
            index: part.observe(state.blocks[index], info.blocks[index])
            for index, part in self._leaders.items()
        }

    def update(self, kernel: Any, window: Window) -> Update:
        kernels, is_settled, is_lost = list(kernel.kernels), True, False
        for index, part in self._leaders.items():
            update = part.update(kernels[index], _of_block(window, index))
            kernels[index] = cast_like(update.kernel, kernels[index])
            is_settled, is_lost = is_settled & update.is_settled, is_lost | update.is_lost
        return Update(replace(kernel, kernels=tuple(kernels)), is_settled, is_lost)

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        spacings = (
            part.transitions_per_draw(kernel.kernels[index], _of_block(window, index))
            for index, part in self._leaders.items()
        )
        # Every block pays for the spacing that the slowest asks for, so it gets less.
        return -(-3 * functools.reduce(namespace(window).maximum, spacings) // 5)


def _of_block(window: Window, index: int) -> Window:
    return window._replace(observations=window.observations[index])
