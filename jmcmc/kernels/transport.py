"""Running a kernel through an invertible map (Parno and Marzouk, 2018; Hoffman et al., 2019)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation, Schedule, Update, Window
from jmcmc.core.arrays import AnyArray, replace, to_host
from jmcmc.core.chart import Chart
from jmcmc.core.staging import stage
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.base import Kernel, State, as_kernel
from jmcmc.kernels.euclidean import Vector
from jmcmc.kernels.positions import as_position
from jmcmc.kernels.transport_maps import InvertibleMap
from jmcmc.kernels.views import Transformed


class TransportState(NamedTuple):
    position: PyTree
    latent: State
    """The inner kernel's state."""

    @property
    def logdensity(self) -> Scalar:
        """Of the latent target, if the inner kernel keeps it."""
        return self.latent.logdensity


class LatentTarget(Transformed):
    """The target, pulled back through a map."""

    logdensity: LogDensity
    chart: Chart
    map: InvertibleMap

    def __call__(self, latent: Vector) -> Scalar:
        coordinates, log_det = self.map.forward_and_log_det(latent)
        return self.chart.logdensity(self.logdensity, coordinates) + log_det

    def latent(self, position: PyTree) -> Vector:
        return self.map.inverse(self.chart.coordinates(position)).astype(self.chart.dtype)

    def position(self, latent: Vector) -> PyTree:
        return self.chart.position(self.map.forward(latent))

    def state(self, latent: State) -> TransportState:
        return TransportState(self.position(latent.position), latent)


class Transport(Kernel):
    """Run ``kernel`` on latent vectors, which ``map`` carries to positions.

    The chain is exact whatever the map; a good one makes the latent target nearly a standard
    normal. ``jmcmc.tune`` fits the map. Warm-up tunes the inner kernel and leaves the map alone.

    >>> kernel = Transport(jmcmc.MALA(), jmcmc.CouplingFlow(jax.random.key(0), 10))
    """

    kernel: Kernel
    map: InvertibleMap

    def __init__(self, kernel: Kernel, map: InvertibleMap) -> None:
        if not isinstance(map, InvertibleMap):
            raise TypeError(
                "map must be a jmcmc.CouplingFlow, or your own subclass of jmcmc.InvertibleMap, "
                f"but it is of type {type(map).__name__}."
            )
        self.kernel, self.map = as_kernel(kernel), map

    @property
    def is_outermost(self) -> bool:
        return getattr(self.kernel, "is_outermost", False)

    def latent_target(self, logdensity: LogDensity, position: PyTree) -> LatentTarget:
        return LatentTarget(logdensity, Chart.of(logdensity, position), self.map)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> TransportState:
        position = as_position(position)
        target = self.latent_target(logdensity, position)
        return TransportState(position, self.kernel.init(key, target, target.latent(position)))

    def step(
        self, key: Array, logdensity: LogDensity, state: TransportState
    ) -> tuple[TransportState, PyTree]:
        target = self.latent_target(logdensity, state.position)
        latent, info = self.kernel.step(key, target, state.latent)
        return target.state(latent), info

    def refresh(
        self, logdensity: LogDensity, state: TransportState, position: PyTree
    ) -> TransportState:
        target = self.latent_target(logdensity, position)
        latent = self.kernel.refresh(target, state.latent, target.latent(position))
        return TransportState(position, latent)

    def _has_own_refresh(self) -> bool:
        return self.kernel._has_own_refresh()

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        target = self.latent_target(logdensity, position)
        latent = jax.ShapeDtypeStruct((target.chart.dimension,), target.chart.dtype)
        inner = self.kernel.adaptation(target, latent)
        return _TransportAdaptation(inner, stage(target.position, latent))

    def default_num_chains(self, size: int) -> int:
        return self.kernel.default_num_chains(size)


@jax.jit
def _for_each_chain(function: Callable[[Vector], PyTree], latents: AnyArray) -> PyTree:
    return jax.vmap(function)(latents)


class _TransportAdaptation(Adaptation):
    """That of the inner kernel."""

    inner: Adaptation
    position: Callable[[Vector], PyTree]

    def schedule(self, num_chains: int) -> Schedule:
        return self.inner.schedule(num_chains)

    def prepare(self, kernel: Any) -> Any:
        return replace(kernel, kernel=self.inner.prepare(kernel.kernel))

    def start(
        self, kernel: Any, states: PyTree, init: Callable[[PyTree], PyTree]
    ) -> tuple[Any, PyTree]:
        def positions(latents: AnyArray) -> PyTree:
            return to_host(_for_each_chain(self.position, latents))

        inner, latent = self.inner.start(
            kernel.kernel, states.latent, lambda latents: init(positions(latents)).latent
        )
        return replace(kernel, kernel=inner), TransportState(positions(latent.position), latent)

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        return replace(kernel, kernel=self.inner.nudge(kernel.kernel, infos, gain))

    def observe(self, state: PyTree, info: PyTree) -> PyTree:
        return self.inner.observe(state.latent, info)

    def log_volume(self, kernel: Any, window: Window) -> AnyArray | None:
        return self.inner.log_volume(kernel.kernel, window)

    def update(self, kernel: Any, window: Window) -> Update:
        update = self.inner.update(kernel.kernel, window)
        return update._replace(kernel=replace(kernel, kernel=update.kernel))

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return self.inner.transitions_per_draw(kernel.kernel, window)
