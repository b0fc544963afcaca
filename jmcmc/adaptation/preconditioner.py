"""Linear changes of coordinates under which a target looks like a standard normal."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, is_traced, matmul, namespace, to_host
from jmcmc.core.inputs import as_float_array
from jmcmc.core.module import Module

Vectors = Float[AnyArray, "*batch dimension"]

MAX_DENSE_DIMENSION = 128
RANK = 32
_MAX_FUSED_DIMENSION = 16


def _product(vectors: Vectors, matrix: AnyArray) -> Vectors:
    if len(matrix) > _MAX_FUSED_DIMENSION or not is_traced(vectors, matrix):
        return matmul(vectors, matrix)
    # A call to a matrix library, which XLA also makes for a large sum, would stop it from
    # compiling a small loop into one piece.
    terms = (vectors[..., index, None] * row for index, row in enumerate(matrix))
    return functools.reduce(operator.add, terms)


class Dense(Module):
    """Any invertible matrix."""

    matrix: Float[AnyArray, "dimension dimension"]

    def push(self, vectors: Vectors) -> Vectors:
        return _product(vectors, self.matrix.astype(vectors.dtype).T)

    def pull(self, vectors: Vectors) -> Vectors:
        return _product(vectors, self.matrix.astype(vectors.dtype))

    def identity(self) -> "Dense":
        return Dense(np.eye(len(self.matrix), dtype=self.matrix.dtype))


class LowRank(Module):
    """The identity, stretched along a few orthonormal directions."""

    directions: Float[AnyArray, "dimension rank"]
    log_stretch: Float[AnyArray, " rank"]

    def push(self, vectors: Vectors) -> Vectors:
        def stretch() -> Vectors:
            directions = self.directions.astype(vectors.dtype)
            excess = namespace(self).expm1(self.log_stretch).astype(vectors.dtype)
            return vectors + matmul(matmul(vectors, directions) * excess, directions.T)

        if not is_traced(self):
            return stretch()
        # Often no direction stands out, and the products would cost more than the gradient.
        return jax.lax.cond(jnp.any(self.log_stretch != 0), stretch, lambda: vectors)

    def pull(self, vectors: Vectors) -> Vectors:
        return self.push(vectors)

    def identity(self) -> "LowRank":
        return LowRank(self.directions, 0 * self.log_stretch)


class Preconditioner(Module):
    """The matrix A = diag(exp(log_scale)) · mixing. Either factor may be absent.

    Kernels move in whitened coordinates w, with x = A w, so A Aᵀ stands for the covariance.
    """

    log_scale: Float[AnyArray, " dimension"] | None = None
    mixing: Dense | LowRank | None = None

    def push(self, velocity: Vectors) -> Vectors:
        """A v: a whitened direction in the target's coordinates."""
        return self._scale(velocity if self.mixing is None else self.mixing.push(velocity))

    def pull(self, gradient: Vectors) -> Vectors:
        """Aᵀ g: a gradient in whitened coordinates."""
        gradient = self._scale(gradient)
        return gradient if self.mixing is None else self.mixing.pull(gradient)

    def _scale(self, vectors: Vectors) -> Vectors:
        if self.log_scale is None:
            return vectors
        return vectors * namespace(self, vectors).exp(self.log_scale.astype(vectors.dtype))

    def check_dimension(self, dimension: int) -> None:
        if self.log_scale is not None and self.log_scale.shape not in ((), (dimension,)):
            raise ValueError(
                f"The kernel's scale is for {len(self.log_scale)} coordinates, but the position "
                f"has {dimension}. Coordinates are the flattened, unconstrained leaves in order."
            )

    def completed(self, dimension: int, dtype: Any, *, low_rank: bool) -> "Preconditioner":
        """The same map, with every array that warm-up will fill for this dimension."""
        xp = namespace(self)
        log_scale = 0.0 if self.log_scale is None else self.log_scale
        mixing = self.mixing
        if mixing is None and 1 < dimension <= MAX_DENSE_DIMENSION:
            mixing = Dense(np.eye(dimension))
        elif mixing is None and dimension > 1 and low_rank:
            mixing = LowRank(np.zeros((dimension, RANK)), np.zeros(RANK))
        complete = Preconditioner(xp.broadcast_to(log_scale, (dimension,)), mixing)
        return jax.tree.map(lambda leaf: leaf.astype(dtype), complete)


def log_of_positive(name: str, value: Any) -> AnyArray:
    """A setting as an unconstrained parameter. A traced one that is invalid becomes NaN."""
    value = to_host(as_float_array(name, value))
    is_valid = (value > 0) & (value < np.inf)
    if is_traced(value):
        return jnp.log(jnp.where(is_valid, value, jnp.nan))
    if not is_valid.all():
        raise ValueError(f"{name} must be positive and finite, but it is {value}.")
    return jax.device_put(np.log(value))


def from_scale(scale: Any) -> Preconditioner:
    """From nothing, a number, one number per coordinate, or a Cholesky factor of a covariance."""
    if scale is None or isinstance(scale, Preconditioner):
        return scale or Preconditioner()
    scale = to_host(as_float_array("scale", scale))
    if scale.ndim < 2:
        return Preconditioner(log_of_positive("scale", scale))
    if scale.ndim > 2 or scale.shape[0] != scale.shape[1]:
        raise ValueError(
            "scale must be a number, a vector or a square Cholesky factor, but it has shape "
            f"{scale.shape}."
        )
    xp = namespace(scale)
    is_factor = (xp.triu(scale, 1) == 0).all() & (xp.diagonal(scale) != 0).all()
    if not is_traced(scale) and not is_factor:
        raise ValueError(
            "A matrix scale must be lower triangular, with no zero on its diagonal. "
            "For a covariance, pass jnp.linalg.cholesky(covariance)."
        )
    row_lengths = xp.where(is_factor, xp.linalg.norm(scale, axis=1), xp.nan)
    log_scale = log_of_positive("scale", row_lengths)
    return Preconditioner(log_scale, Dense(jax.device_put(scale / row_lengths[:, None])))
