"""The kernel protocol."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.core.arrays import any_in_batch
from jmcmc.core.noise import Noise, NoiseShape, Seed, seed_of
from jmcmc.core.target import LogDensity
from jmcmc.core.trees import nodes_in

State = Any
"""A pytree with a ``position`` attribute, and preferably a ``logdensity`` one."""

CHAIN_AXIS = "chains"
"""The name of the axis over which ``sample`` maps a kernel, for those whose chains interact."""


class Info(NamedTuple):
    """What happened in a transition.

    When a draw takes several transitions, the first two fields describe the last of them, and the
    others cover them all. ``sample`` finds an ``Info`` anywhere inside what ``step`` returns.
    """

    is_accepted: Bool[Array, "..."]
    acceptance_probability: Float[Array, "..."]
    is_outside: Bool[Array, "..."]
    """The proposal had zero density."""
    is_nan: Bool[Array, "..."]
    """The proposal was rejected because its density was NaN or +inf."""
    is_divergent: Bool[Array, "..."]
    """The integrator lost the energy, so the chain may be unable to enter part of the target."""
    num_evaluations: Int[Array, "..."]
    """Of the log density, with its gradient if the kernel uses one."""

    def including(self, earlier: "Info", counts: Bool[Array, ""]) -> "Info":
        """Add the flags and the cost of an earlier transition, if it ``counts``."""
        return self._replace(
            is_outside=self.is_outside | (counts & earlier.is_outside),
            is_nan=self.is_nan | (counts & earlier.is_nan),
            is_divergent=self.is_divergent | (counts & earlier.is_divergent),
            num_evaluations=self.num_evaluations + counts * earlier.num_evaluations,
        )


def is_info(node: Any) -> bool:
    return isinstance(node, Info)


def infos_in(tree: PyTree) -> list[Info]:
    return nodes_in(tree, Info)


class Kernel(eqx.Module):
    """One transition of one Markov chain: a pure function, mapped over chains by ``vmap``.

    A kernel is an immutable pytree. Its floating leaves are its tunable parameters, stored
    unconstrained so that no gradient step can make them invalid. Subclasses need only ``init``
    and ``step``.
    """

    is_tunable: ClassVar[bool] = True
    """If false, its arrays are data, which ``tune`` leaves as they are."""

    @abc.abstractmethod
    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> State:
        """The state of a chain at ``position``."""

    @abc.abstractmethod
    def step(self, key: Array, logdensity: LogDensity, state: State) -> tuple[State, PyTree]:
        """The next state, and any pytree that describes the transition."""

    def refresh(self, logdensity: LogDensity, state: State, position: PyTree) -> State:
        """The state after the target or the position has changed.

        The default starts afresh with ``init``. Override it to keep the rest of a state, such as a
        momentum.
        """
        return self.init(jax.random.key(0), logdensity, position)

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        """How the kernel tunes itself. Only the shapes of ``position`` may be read."""
        return Adaptation()

    def default_num_chains(self, size: int) -> int:
        """How many chains ``sample`` runs by default, for a position of ``size`` scalars."""
        return 4

    def _has_own_refresh(self) -> bool:
        return type(self).refresh is not Kernel.refresh


def refreshed(
    kernel: Kernel, key: Array, logdensity: LogDensity, state: State, position: PyTree
) -> State:
    """``refresh``, for use before every step.

    The default has no key, so it would give every step the same momentum, say, and a wrong chain.
    """
    if kernel._has_own_refresh():
        return kernel.refresh(logdensity, state, position)
    return kernel.init(key, logdensity, position)


class PredrawnKernel(Kernel):
    """A kernel that needs a fixed set of random numbers, which ``sample`` draws in one go."""

    @abc.abstractmethod
    def noise_shape(self, state: State) -> NoiseShape:
        """What one transition consumes. Only the shapes of ``state`` may be read."""

    @abc.abstractmethod
    def advance(self, noise: Noise, logdensity: LogDensity, state: State) -> tuple[State, PyTree]:
        """``step``, given its random numbers."""

    def step(self, key: Array, logdensity: LogDensity, state: State) -> tuple[State, PyTree]:
        shape = self.noise_shape(state)
        numbers = shape.draw(seed_of(key), np.uint32(0), 1)[0]
        return self.advance(shape.unpack(numbers), logdensity, state)


def seed_from(uniforms: Float[Array, "2"]) -> Seed:
    """The number of draws to come is unknown, so two uniforms seed a generator for them."""
    return jax.lax.bitcast_convert_type(uniforms.astype(np.float32), np.uint32)


class StepwiseKernel(PredrawnKernel):
    """A kernel whose transitions differ in length, written one evaluation at a time.

    Under ``vmap``, ``step`` waits for the slowest chain, but ``sample`` lets the others go on.
    """

    @abc.abstractmethod
    def begin(self, noise: Noise, logdensity: LogDensity, state: State) -> Any:
        """The work of a transition: all that it needs from ``noise``, and ``is_growing``."""

    @abc.abstractmethod
    def extend(self, logdensity: LogDensity, state: State, work: Any) -> Any:
        """One evaluation. Once the work has stopped growing, its result must stay as it is."""

    @abc.abstractmethod
    def finish(self, logdensity: LogDensity, state: State, work: Any) -> tuple[State, Info]:
        """The result. ``state`` is the one that the work began at."""

    def advance(self, noise: Noise, logdensity: LogDensity, state: State) -> tuple[State, Info]:
        work = jax.lax.while_loop(
            lambda work: any_in_batch(work.is_growing),
            lambda work: self.extend(logdensity, state, work),
            self.begin(noise, logdensity, state),
        )
        return self.finish(logdensity, state, work)


class _Borrowed(Kernel):
    """Gives the protocol's defaults to an object that has only ``init`` and ``step``."""

    inner: Any

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> State:
        return self.inner.init(key, logdensity, position)

    def step(self, key: Array, logdensity: LogDensity, state: State) -> tuple[State, PyTree]:
        return self.inner.step(key, logdensity, state)

    def refresh(self, logdensity: LogDensity, state: State, position: PyTree) -> State:
        return getattr(self.inner, "refresh", super().refresh)(logdensity, state, position)

    def _has_own_refresh(self) -> bool:
        return hasattr(self.inner, "refresh")


def as_kernel(kernel: Any, name: str = "kernel") -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type):
        raise TypeError(f"{name} must be an instance. Write {kernel.__name__}(), with parentheses.")
    if not (hasattr(kernel, "init") and hasattr(kernel, "step")):
        raise TypeError(
            f"{name} must have init and step methods, as jmcmc.NUTS() has, but it is of type "
            f"{type(kernel).__name__}. Wrap a proposal in jmcmc.Metropolis."
        )
    return _Borrowed(kernel)
