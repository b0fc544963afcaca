"""A kernel and a target, bound into functions of arrays over all chains."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray, all_finite, cast_like
from jmcmc.core.code import Code, is_library_code, split_code
from jmcmc.core.module import Module
from jmcmc.core.noise import Noise, Seed
from jmcmc.core.staging import shape_of, stage
from jmcmc.core.target import Target
from jmcmc.core.trees import leading_size
from jmcmc.kernels.base import CHAIN_AXIS, Kernel, PredrawnKernel, State, StepwiseKernel
from jmcmc.kernels.requirement import Requirement, all_met, lasting_requirements_in, requirements_in

# Random numbers are addressed by (counter, chain), so a run can stop and resume anywhere.
POSITIONS_COUNTER = 0
INIT_COUNTER = 1
FIRST_TRANSITION_COUNTER = 2


class Chains(NamedTuple):
    """Everything that a transition changes. States and infos have a leading axis of chains."""

    kernel: PyTree
    """Its arrays only."""
    states: State
    infos: PyTree


class Started(NamedTuple):
    states: State
    logdensity: Float[AnyArray, " chains"]
    is_valid: Bool[AnyArray, " chains"]
    requirements: list[Requirement]


class Row(NamedTuple):
    """What is stored of all chains at one time: a draw, or an observation during warm-up."""

    values: PyTree
    logdensity: Float[AnyArray, " chains"]
    infos: PyTree


class _Bound(Module):
    target: Target
    code: Code
    adaptation: Adaptation | None
    is_divided: bool = eqx.field(static=True)
    """Whether the chains are on several devices."""

    def init(self, kernel: PyTree, seed: Seed, positions: PyTree) -> Started:
        def init_one(chain: AnyArray, position: PyTree) -> Started:
            key = noise.keys(seed, INIT_COUNTER, chain)
            state = self.code.join(kernel).init(key, self.target, position)
            return self._started(state, position, requirements_in(state))

        return _for_each_chain(init_one, positions)

    def refresh(self, kernel: PyTree, states: State) -> Started:
        def refresh_one(chain: AnyArray, state: State) -> Started:
            whole, position = self.code.join(kernel), state.position
            # Only init tests requirements, and new data may break them.
            tested = requirements_in(state) and whole.init(jax.random.key(0), self.target, position)
            refreshed = whole.refresh(self.target, state, position)
            return self._started(refreshed, position, lasting_requirements_in(tested))

        return _for_each_chain(refresh_one, states)

    def transition(
        self, kernel: PyTree, states: State, seed: Seed, counter: AnyArray, gain: AnyArray
    ) -> Chains:
        whole = self.code.join(kernel)

        def step_one(chain: AnyArray, state: State) -> tuple[State, PyTree]:
            return whole.step(noise.keys(seed, counter, chain), self.target, state)

        def advance_one(chain: AnyArray, state: State, numbers: Noise) -> tuple[State, PyTree]:
            return whole.advance(numbers, self.target, state)

        if type(whole).step is PredrawnKernel.step:
            numbers = _noise(whole, states, seed, counter)
            states, infos = _for_each_chain(advance_one, states, numbers)
        else:
            states, infos = _for_each_chain(step_one, states)
        return Chains(self.nudge(kernel, infos, gain), states, infos)

    def nudge(self, kernel: PyTree, infos: PyTree, gain: AnyArray) -> PyTree:
        if (adaptation := self.adaptation) is None:
            return kernel

        def nudged() -> PyTree:
            return cast_like(adaptation.nudge(kernel, infos, gain), kernel)

        # Pooling makes devices wait for each other, which they need not do after warm-up.
        return jax.lax.cond(gain > 0, nudged, lambda: kernel) if self.is_divided else nudged()

    def begin(self, kernel: PyTree, states: State, seed: Seed, counters: AnyArray) -> PyTree:
        """This, ``extend`` and ``finish`` are those of a ``StepwiseKernel``, over all chains."""
        whole = self.code.join(kernel)

        def begin_one(chain: AnyArray, state: State, numbers: Noise) -> PyTree:
            return whole.begin(numbers, self.target, state)

        return _for_each_chain(begin_one, states, _noise(whole, states, seed, counters))

    def extend(self, kernel: PyTree, states: State, work: PyTree) -> PyTree:
        return jax.vmap(partial(self.code.join(kernel).extend, self.target))(states, work)

    def finish(self, kernel: PyTree, states: State, work: PyTree) -> tuple[State, PyTree]:
        return jax.vmap(partial(self.code.join(kernel).finish, self.target))(states, work)

    def observe(self, states: State, infos: PyTree) -> Row:
        values = (
            None if self.adaptation is None else jax.vmap(self.adaptation.observe)(states, infos)
        )
        return Row(values, jax.vmap(self._logdensity)(states), None)

    def _logdensity(self, state: State) -> AnyArray:
        is_cached = getattr(getattr(state, "logdensity", None), "shape", None) == ()
        return state.logdensity if is_cached else self.target(state.position)

    def _started(self, state: State, position: PyTree, requirements: list[Requirement]) -> Started:
        if not hasattr(state, "position"):
            raise TypeError(
                "A kernel's state must have a position attribute, as a NamedTuple can, but init "
                f"returned a {type(state).__name__}."
            )
        logdensity = self._logdensity(state)
        is_valid = jnp.isfinite(logdensity) & self.target.contains(position) & all_met(requirements)
        return Started(state, logdensity, is_valid & all_finite(position), requirements)


def _for_each_chain(function: Callable[..., Any], *trees: PyTree) -> Any:
    indices = jax.lax.iota(np.uint32, leading_size(trees))
    return jax.vmap(function, axis_name=CHAIN_AXIS)(indices, *trees)


def _noise(kernel: PredrawnKernel, states: State, seed: Seed, counter: AnyArray) -> Noise:
    shape = kernel.noise_shape(shape_of(states, leading_axes=1))
    return jax.vmap(shape.unpack)(shape.draw(seed, counter, leading_size(states)))


@jax.jit
def call(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """Compile a callable pytree. Its trace is kept, and serves loops and shape queries too."""
    return function(*arguments)


class Engine(NamedTuple):
    """Callable pytrees that hold all the data that they read, so that compiled code can be reused.

    ``kernel`` arguments are the kernel's arrays.
    """

    begin: Callable[..., Started] | None
    """``(kernel, seed, positions)``, or on resuming ``(kernel, states)``. Loops drop it."""
    transition: Callable[[PyTree, State, Seed, AnyArray, AnyArray], Chains]
    """``(kernel, states, seed, counter, gain)``."""
    observe: Callable[[State, PyTree], Row]
    record: Callable[[PyTree], PyTree] | None
    """Of one position."""
    steps: _Bound | None = None
    """For a stepwise kernel, the parts of ``transition``."""

    def recorded(self, positions: PyTree) -> PyTree:
        return positions if self.record is None else jax.vmap(self.record)(positions)


def bind(
    kernel: Kernel,
    target: Target,
    adaptation: Adaptation | None,
    record: Callable[[PyTree], PyTree] | None,
    *,
    positions: PyTree,
    states: State = None,
    is_divided: bool = False,
) -> Engine:
    """Start from ``positions``, or if ``states`` are given, from those. Only shapes are read."""
    arrays, code = split_code(kernel)
    bound = _Bound(target, code, adaptation, is_divided)
    seed = np.zeros(2, np.uint32)
    if record is not None:
        record = stage(record, shape_of(positions, leading_axes=1))
    begin = _Bound.init if states is None else _Bound.refresh
    methods: list[Any] = [
        jax.tree_util.Partial(method, bound)
        for method in (begin, _Bound.transition, _Bound.observe)
    ]
    if is_library_code(kernel):
        steps = bound if isinstance(kernel, StepwiseKernel) else None
        return Engine(methods[0], methods[1], methods[2], record, steps)
    # A user's code may read data that has changed since the last call, so it is traced again.
    examples = (seed, positions) if states is None else (states,)
    staged_begin = stage(methods[0], arrays, *examples)
    states = staged_begin.output.states
    transition = stage(methods[1], arrays, states, seed, np.uint32(0), np.float32(0))
    observe = stage(methods[2], states, transition.output.infos)
    return Engine(staged_begin, transition, observe, record)
