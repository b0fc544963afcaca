"""Invertible maps for ``Transport``: the protocol, and affine couplings (Dinh et al., 2017)."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, cast_like, matmul, replace, select
from jmcmc.core.inputs import as_count, as_key
from jmcmc.core.target import Scalar
from jmcmc.kernels.euclidean import Vector

_MAX_INPUT = 10.0
_MAX_LOG_STRETCH = 12.0


class InvertibleMap(eqx.Module):
    """A smooth bijection from latent vectors to the flat, unconstrained coordinates of a position.

    Subclasses need only ``forward`` and ``inverse``. Determinants then come from automatic
    differentiation, at a cost of dimension³: override the other two methods if they are known.
    """

    @abc.abstractmethod
    def forward(self, latent: Vector) -> Vector: ...

    @abc.abstractmethod
    def inverse(self, coordinates: Vector) -> Vector: ...

    def forward_and_log_det(self, latent: Vector) -> tuple[Vector, Scalar]:
        return self.forward(latent), jnp.linalg.slogdet(jax.jacfwd(self.forward)(latent))[1]

    def inverse_and_log_det(self, coordinates: Vector) -> tuple[Vector, Scalar]:
        latent = self.inverse(coordinates)
        return latent, -self.forward_and_log_det(latent)[1]


class _Layer(NamedTuple):
    """A network that reads some coordinates, and shifts and stretches the others.

    Few draws reach the tails, so there the network should be simple. It is a linear map, which
    straightens a funnel, plus squares, which straighten a banana, plus bounded units for the rest.
    """

    input_weights: Float[Array, "dimension width"]
    input_biases: Float[Array, " width"]
    output_weights: Float[Array, "dimension+width 2*dimension"]

    def __call__(self, vector: Vector, is_read: Array) -> tuple[Vector, Vector]:
        read = jnp.clip(vector, -_MAX_INPUT, _MAX_INPUT) * is_read
        hidden = matmul(read, self.input_weights) + self.input_biases
        units = jnp.where(np.arange(len(hidden)) % 2, hidden**2 / 2, jnp.tanh(hidden))
        # The divisions let one learning rate suit every size.
        features = jnp.concatenate([read / len(read) ** 0.5, units / len(units)])
        shift, log_stretch = matmul(features, self.output_weights).reshape(2, -1) * ~is_read
        return shift, jnp.clip(log_stretch, -_MAX_LOG_STRETCH, _MAX_LOG_STRETCH)


class CouplingFlow(InvertibleMap):
    """Layers that each shift and stretch half of the coordinates, by a network of the other half.

    It starts as the identity.

    Args:
        key: For the networks' first weights.
        dimension: The number of unconstrained coordinates.
        num_layers: By default, enough for every coordinate to be moved by every other.
        width: Of each network's hidden layer.

    >>> flow = CouplingFlow(jax.random.key(0), 10)
    """

    layers: _Layer
    """Stacked along a leading axis."""
    shift: Vector
    log_scale: Vector

    def __init__(
        self, key: Array, dimension: int, *, num_layers: int | None = None, width: int = 16
    ) -> None:
        dimension, width = as_count("dimension", dimension), as_count("width", width)
        if num_layers is None:
            num_layers = 2 * _num_bits(dimension)
        num_layers = as_count("num_layers", num_layers)
        normal = jax.random.normal(as_key(key), (num_layers, dimension + 1, width))
        zeros = jnp.zeros((num_layers, dimension + width, 2 * dimension))
        self.layers = _Layer(normal[:, 1:] * (2 / dimension) ** 0.5, normal[:, 0], zeros)
        self.shift = self.log_scale = jnp.zeros(dimension)

    def forward(self, latent: Vector) -> Vector:
        return self.forward_and_log_det(latent)[0]

    def inverse(self, coordinates: Vector) -> Vector:
        return self.inverse_and_log_det(coordinates)[0]

    def forward_and_log_det(self, latent: Vector) -> tuple[Vector, Scalar]:
        def apply(vector: Vector, pair: tuple[_Layer, Array]) -> tuple[Vector, Scalar]:
            layer, is_read = pair
            shift, log_stretch = layer(vector, is_read)
            return (vector * jnp.exp(log_stretch) + shift).astype(vector.dtype), log_stretch.sum()

        vector, log_dets = jax.lax.scan(apply, latent, self._stack(latent))
        return self.shift + jnp.exp(self.log_scale) * vector, log_dets.sum() + self.log_scale.sum()

    def inverse_and_log_det(self, coordinates: Vector) -> tuple[Vector, Scalar]:
        def undo(vector: Vector, pair: tuple[_Layer, Array]) -> tuple[Vector, Scalar]:
            layer, is_read = pair
            shift, log_stretch = layer(vector, is_read)
            return (vector - shift) * jnp.exp(-log_stretch), log_stretch.sum()

        stack = self._stack(coordinates)
        vector = (coordinates - self.shift) * jnp.exp(-self.log_scale)
        latent, log_dets = jax.lax.scan(undo, vector, stack, reverse=True)
        return latent, -log_dets.sum() - self.log_scale.sum()

    def standardised(self, coordinates: Float[Array, "chains dimension"]) -> "CouplingFlow":
        """With the mean and the spread of these points, unless the flow has been trained."""
        offsets = coordinates - coordinates[0]  # Exactly zero where no chain has moved.
        spread = offsets.std(0)
        log_scale = jnp.where(spread > 0, jnp.log(spread), self.log_scale)
        fitted = replace(self, shift=coordinates[0] + offsets.mean(0), log_scale=log_scale)
        return select(self.layers.output_weights.any(), self, cast_like(fitted, self))

    def _stack(self, vector: Vector) -> tuple[_Layer, AnyArray]:
        """Each layer splits the coordinates by one bit of their indices, so all pairs get split."""
        num_layers, dimension, _ = self.layers.input_weights.shape
        if len(vector) != dimension:
            raise ValueError(
                f"The flow's dimension is {dimension}, but the position has {len(vector)} "
                "unconstrained coordinates."
            )
        layer = np.arange(num_layers)[:, None]
        bits = np.arange(dimension) >> (layer // 2 % _num_bits(dimension))
        # The layers' effects add up, so this lets one learning rate suit every depth.
        weights = self.layers.output_weights * (2 / num_layers)
        return self.layers._replace(output_weights=weights), bits % 2 == layer % 2


def _num_bits(dimension: int) -> int:
    return max((dimension - 1).bit_length(), 1)
