"""What continuous kernels share: flat coordinates, a step size and a preconditioner."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from jmcmc.adaptation.preconditioner import Preconditioner, log_of_positive
from jmcmc.core.chart import Chart
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.base import Kernel
from jmcmc.kernels.positions import as_position

Vector = Float[Array, " dimension"]


class Point(NamedTuple):
    """Unconstrained coordinates, and the density there with its Jacobian."""

    coordinates: Vector
    logdensity: Scalar
    gradient: Vector | None


class EuclideanState(NamedTuple):
    position: PyTree
    point: Point

    @property
    def logdensity(self) -> Scalar:
        return self.point.logdensity


class Landscape(NamedTuple):
    """The target, as a function of flat, unconstrained coordinates."""

    logdensity: LogDensity
    chart: Chart
    has_gradient: bool

    def point(self, coordinates: Vector) -> Point:
        def evaluate(coordinates: Vector) -> Scalar:
            value = self.chart.logdensity(self.logdensity, coordinates)
            return value.astype(jnp.promote_types(value.dtype, coordinates.dtype))

        if not self.has_gradient:
            return Point(coordinates, evaluate(coordinates), None)
        value, gradient = jax.value_and_grad(evaluate)(coordinates)
        # Any force field leaves a corrected kernel exact, whereas rejecting NaN gradients would
        # cut regions of finite density out of the target.
        return Point(coordinates, value, jnp.where(jnp.isfinite(gradient), gradient, 0))

    def state(self, point: Point) -> EuclideanState:
        return EuclideanState(self.chart.position(point.coordinates), point)


class EuclideanKernel(Kernel):
    """A kernel that takes steps of a given size in whitened coordinates."""

    log_step_size: Scalar
    preconditioner: Preconditioner

    uses_gradient: ClassVar[bool] = True

    @property
    def step_size(self) -> Scalar:
        return jnp.exp(self.log_step_size)

    def landscape(self, logdensity: LogDensity, position: PyTree) -> Landscape:
        chart = Chart.of(logdensity, position)
        self.preconditioner.check_dimension(chart.dimension)
        return Landscape(logdensity, chart, self.uses_gradient)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> EuclideanState:
        position = as_position(position)
        landscape = self.landscape(logdensity, position)
        return EuclideanState(position, landscape.point(landscape.chart.coordinates(position)))


def log_of_step_size(step_size: Any) -> Scalar:
    log_step_size = log_of_positive("step_size", step_size)
    if log_step_size.shape:
        raise ValueError(
            f"step_size must be one number, but it has shape {log_step_size.shape}. "
            "Pass sizes for each coordinate as scale."
        )
    return log_step_size


def jittered(step_size: Scalar, jitter: ArrayLike | None, uniform: Scalar) -> Scalar:
    """Varying the step breaks resonances, and its small values reach into stiff regions."""
    step_size = step_size.astype(uniform.dtype)
    return step_size if jitter is None else step_size * (1 + jitter * (2 * uniform - 1))


def as_fraction(name: str, value: float, exceeds: float = -np.inf) -> float:
    if not (0 <= value < 1 and value > exceeds):
        raise ValueError(f"{name} must be between 0 and 1, but it is {value}.")
    return float(value)
