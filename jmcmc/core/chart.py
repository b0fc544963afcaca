"""Positions as flat, unconstrained vectors: the space that continuous kernels move in."""

import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from jmcmc.core.arrays import AnyArray, is_floating, namespace
from jmcmc.core.module import Module
from jmcmc.core.support import Shape, Support
from jmcmc.core.target import LogDensity, Scalar, Target, as_target

Coordinates = Float[AnyArray, "*batch dimension"]

# Far enough out, a constrained value rounds onto its boundary. The mass there is real but cannot
# be reached, so it gets a finite density: proposals to it count as divergent, and are reported.
LOG_DENSITY_BEYOND_PRECISION = -1e30


class Chart(Module):
    """The map between positions and coordinates. Both may have leading batch axes."""

    supports: list[Support]
    structure: Any = eqx.field(static=True)
    shapes: tuple[Shape, ...] = eqx.field(static=True)
    dtypes: tuple[Any, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, logdensity: LogDensity, position: PyTree) -> "Chart":
        """The chart for positions like this one. Refuses leaves that are not floating."""
        leaves, structure = jax.tree.flatten_with_path(position)
        dtypes = tuple(jnp.result_type(leaf) for _, leaf in leaves)
        for (path, _), dtype in zip(leaves, dtypes, strict=True):
            if not is_floating(np.empty(0, dtype)):
                raise TypeError(
                    f"position{jax.tree_util.keystr(path)} has dtype {dtype}, but this kernel "
                    "moves continuously. Write floats (0.0, not 0), or for a discrete state "
                    "use jmcmc.Metropolis with a proposal."
                )
        shapes = tuple(np.shape(leaf) for _, leaf in leaves)
        return cls(as_target(logdensity, position).supports, structure, shapes, dtypes)

    @property
    def dtype(self) -> Any:
        """Wide enough for every leaf, and at least float32."""
        return np.dtype(np.float64 if np.float64 in self.dtypes else np.float32)

    @property
    def free_shapes(self) -> list[Shape]:
        pairs = zip(self.supports, self.shapes, strict=True)
        return [support.free_shape(shape) for support, shape in pairs]

    @property
    def dimension(self) -> int:
        return sum(map(math.prod, self.free_shapes))

    def coordinates(self, position: PyTree) -> Coordinates:
        xp = namespace(position, self)
        parts = []
        for support, shape, free_shape, leaf in zip(
            self.supports, self.shapes, self.free_shapes, jax.tree.leaves(position), strict=True
        ):
            batch = np.shape(leaf)[: np.ndim(leaf) - len(shape)]
            free = support.unconstrain(xp.asarray(leaf, self.dtype))
            parts.append(free.reshape(*batch, math.prod(free_shape)))
        return xp.concatenate(parts, -1)

    def position(self, coordinates: Coordinates) -> PyTree:
        return self.structure.unflatten(
            support.constrain(free).astype(dtype)
            for (support, free), dtype in zip(self._parts(coordinates), self.dtypes, strict=True)
        )

    def logdensity(self, logdensity: LogDensity, coordinates: Coordinates) -> Scalar:
        """The density of one vector of coordinates, Jacobian included."""
        position = self.position(coordinates)
        if not (isinstance(logdensity, Target) and logdensity.is_constrained):
            return jnp.asarray(logdensity(position))
        terms = (jnp.sum(support.log_jacobian(free)) for support, free in self._parts(coordinates))
        value = logdensity.logdensity(position) + sum(terms)
        return jnp.where(logdensity.contains(position), value, LOG_DENSITY_BEYOND_PRECISION)

    def _parts(self, coordinates: Coordinates) -> Iterator[tuple[Support, AnyArray]]:
        start = 0
        for support, shape in zip(self.supports, self.free_shapes, strict=True):
            stop = start + math.prod(shape)
            yield support, coordinates[..., start:stop].reshape(coordinates.shape[:-1] + shape)
            start = stop
