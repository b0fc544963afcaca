"""Warm-up for parallel tempering: the ladder, and a copy of the kernel for each of its rungs.

With swaps, a rung sees all modes at once, and a kernel fitted to their joint spread would suit none
of them. So each window begins with swaps, which deal the modes out, and goes on without, and the
kernels are fitted to that part. The closing window is all swaps. No chain is ever restarted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation import ladder
from jmcmc.adaptation.base import Adaptation, Schedule, Update, Window
from jmcmc.adaptation.modes import Modes
from jmcmc.adaptation.moves import MoveAdaptation
from jmcmc.adaptation.tether import Tether
from jmcmc.core.arrays import AnyArray, cast_like, is_traced, namespace, replace, select
from jmcmc.core.chart import Chart

_LEAST_SWAPS = 128
_LEAST_SWAP_OBSERVATIONS = 512
NUM_COLD_RUNGS = 4
_MAX_HOPPING_DIMENSION = 100


class Observation(NamedTuple):
    rungs: PyTree
    rejection: AnyArray
    is_swapping: AnyArray
    cold_coordinates: AnyArray | None


class TemperingAdaptation(Adaptation):
    """For ``ParallelTempering``. ``inner`` tunes its kernel at one temperature."""

    inner: Adaptation
    first_gaps: ladder.Gaps
    chart: Chart | None
    """For a kernel whose states have a ``point``, which gets hops and a tether."""
    keeps_ends: bool = eqx.field(static=True)

    @property
    def _num_rungs(self) -> int:
        return len(self.first_gaps) + 1

    @property
    def _has_hops(self) -> bool:
        return self.chart is not None and self.chart.dimension <= _MAX_HOPPING_DIMENSION

    @property
    def _num_swaps(self) -> int:
        """In a window: enough for each replica to cross the ladder, or more to look for modes."""
        return max(_LEAST_SWAPS, 16 * self._num_rungs) * (3 if self._has_hops else 1)

    def schedule(self, num_chains: int) -> Schedule:
        inner = self.inner.schedule(num_chains)
        first = self._num_swaps + max(inner.first, self._num_swaps // 4)
        last = max(3 * first, self._num_swaps + inner.shortest_last)
        rows = max(2 * inner.rows, 32, _LEAST_SWAP_OBSERVATIONS // num_chains)
        return Schedule(first, last, max(inner.longest, 2 * last), self._num_swaps, rows)

    def prepare(self, kernel: Any) -> Any:
        inner = kernel.kernel if kernel.swaps_left is None else rung_of(kernel.kernel, 0)
        stacked = _stack([self.inner.prepare(inner)] * self._num_rungs)
        swaps_left = np.array(self._num_swaps, np.int32)
        kernel = replace(kernel, kernel=stacked, log_gaps=self.first_gaps, swaps_left=swaps_left)
        if self.chart is None:
            return kernel
        if isinstance(kernel.reference, Tether | None) and not self.keeps_ends:
            kernel = replace(kernel, reference=Tether.loose(self.chart))
        modes = Modes.none(self.chart.dimension, self.chart.dtype) if self._has_hops else None
        return replace(kernel, modes=modes)

    def start(
        self, kernel: Any, states: PyTree, init: Callable[[PyTree], PyTree]
    ) -> tuple[Any, PyTree]:
        if type(self.inner).start is not Adaptation.start:
            kernel, states = self._start_rungs(kernel, states, init)
        if isinstance(kernel.reference, Tether):
            tether = kernel.reference.around(states.rungs.point.coordinates[:, 0])
            kernel = replace(kernel, reference=tether)
        return kernel, states

    def _start_rungs(
        self, kernel: Any, states: PyTree, init: Callable[[PyTree], PyTree]
    ) -> tuple[Any, PyTree]:
        def start(inner: Any, number: AnyArray) -> tuple[Any, PyTree]:
            started, rung = self.inner.start(
                inner, _at(states.rungs, number, 1), lambda at: _at(init(at).rungs, number, 1)
            )
            return cast_like(started, inner), rung

        stacked, rungs = _map_in_turn(start, kernel.kernel, self._num_rungs, states)
        rungs = cast_like(jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), rungs), states.rungs)
        started = init(_at(rungs.position, 0, 1))._replace(replicas=rungs.position, rungs=rungs)
        return replace(kernel, kernel=stacked), started

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        def nudge(inner: Any, infos: PyTree) -> Any:
            return _tunable(self.inner.nudge(inner, infos, gain * is_full_step))

        is_full_step = infos.is_full_step.all()
        by_rung = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), infos.rungs)
        nudged = over_rungs(nudge, kernel.kernel, by_rung, is_stacked=True)
        swaps_left = kernel.swaps_left - (gain > 0).astype(np.int32)
        return replace(kernel, kernel=eqx.combine(nudged, kernel.kernel), swaps_left=swaps_left)

    def observe(self, state: PyTree, info: PyTree) -> Observation:
        rungs = jax.vmap(self.inner.observe)(state.rungs, info.rungs)
        cold = self.chart and state.rungs.point.coordinates[:NUM_COLD_RUNGS]
        return Observation(rungs, 1 - info.swap_probability, info.is_swapping, cold)

    def update(self, kernel: Any, window: Window) -> Update:
        xp = namespace(window)
        is_paused = window.is_used & ~window.observations.is_swapping
        # A short warm-up may have no room for a pause.
        paused = window._replace(is_used=xp.where(is_paused.any(), is_paused, window.is_used))

        def update(inner: Any, number: AnyArray) -> tuple[Any, AnyArray]:
            observations = _at(window.observations.rungs, number, 2)
            result = self.inner.update(inner, paused._replace(observations=observations))
            return cast_like(result.kernel, inner), xp.asarray(result.is_lost)

        stacked, is_lost = _map_in_turn(update, kernel.kernel, self._num_rungs, window)
        rejection = window.mean(window.observations.rejection)
        log_gaps = ladder.respaced(kernel.log_gaps, rejection, self.keeps_ends)
        before, after = map(ladder.log_inverse_temperatures, (kernel.log_gaps, log_gaps))
        stacked = rung_of(stacked, abs(after[:, None] - before).argmin(1))
        lengths = ladder.distances(rejection)
        is_even = lengths.max() < 1.3 * lengths.mean() + 0.1
        retuned = replace(kernel, kernel=stacked, log_gaps=log_gaps, swaps_left=self._num_swaps)
        cold = window.observations.cold_coordinates
        if isinstance(kernel.reference, Tether):
            tether = kernel.reference.around(window.mean(abs(cold[:, :, 0])))
            is_outgrown = tether.log_width > kernel.reference.log_width + 2
            retuned = replace(retuned, reference=select(is_outgrown, tether, kernel.reference))
            is_even &= ~is_outgrown
        if kernel.modes is not None:
            stays = Window(cold, is_paused, window.stride)
            retuned = replace(retuned, modes=kernel.modes.including(stays, before))
        return Update(retuned, is_settled=is_even & ~is_lost[0], is_lost=rejection.max() > 0.9)

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        num_moves = self.inner.num_moves if isinstance(self.inner, MoveAdaptation) else 1
        return ladder.transitions_per_draw(window.mean(window.observations.rejection), num_moves)


def _tunable(kernel: Any) -> Any:
    return eqx.filter(kernel, eqx.is_inexact_array)


def _at(tree: PyTree, number: AnyArray, axis: int) -> PyTree:
    return jax.tree.map(lambda leaf: namespace(leaf, number).take(leaf, number, axis), tree)


def rung_of(stacked: Any, number: AnyArray) -> Any:
    """One rung's kernel. Only floating leaves are stacked: the rest are shared."""
    return eqx.combine(_at(_tunable(stacked), number, 0), stacked)


def _stack(trees: list[PyTree], only: Callable[[PyTree], PyTree] = _tunable) -> PyTree:
    stacked = jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *map(only, trees))
    return eqx.combine(stacked, trees[0])


def over_rungs(function: Callable[..., Any], kernel: Any, *trees: PyTree, is_stacked: bool) -> Any:
    """``function(kernel, *trees)``, vectorised over the rungs."""
    if not is_stacked:
        return jax.vmap(lambda *rest: function(kernel, *rest))(*trees)
    return jax.vmap(lambda own, *rest: function(eqx.combine(own, kernel), *rest))(
        _tunable(kernel), *trees
    )


def _map_in_turn(
    function: Callable[[Any, AnyArray], tuple[Any, PyTree]], stacked: Any, count: int, data: PyTree
) -> tuple[Any, PyTree]:
    """Stack each rung's ``function(kernel, number)``: a new kernel, and anything else."""

    def call(number: AnyArray) -> tuple[Any, PyTree]:
        kernel, result = function(rung_of(stacked, number), number)
        return _tunable(kernel), result

    if is_traced(stacked, data):
        kernels, results = jax.lax.map(call, jnp.arange(count))
    else:
        kernels, results = _stack([call(number) for number in range(count)], lambda tree: tree)
    return eqx.combine(kernels, stacked), results
