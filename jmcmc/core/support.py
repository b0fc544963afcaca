"""Where each leaf of a position lives.

Pass these to ``sample`` as ``support``, in the shape of the position. Densities, proposals and
draws stay in the constrained space; continuous kernels move in unconstrained coordinates, and add
the Jacobian themselves. Leading axes of a leaf hold independent copies.

>>> support = {"scale": positive, "weights": simplex, "share": interval(0, 1)}
"""

import abc
from typing import Any

import jax
import numpy as np

from jmcmc.core.arrays import AnyArray, is_floating, is_traced, namespace, to_host
from jmcmc.core.inputs import as_float_array
from jmcmc.core.module import Module

__all__ = [
    "Support",
    "correlation_cholesky",
    "interval",
    "ordered",
    "positive",
    "real",
    "simplex",
]

Shape = tuple[int, ...]


class Support(Module):
    """A set, with a smooth bijection onto it from unconstrained coordinates.

    Methods accept any leading batch axes. Their per-element results may have any trailing shape:
    callers reduce them.
    """

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of a leaf's coordinates. Raises ``ValueError`` if the leaf cannot fit."""
        return shape

    @abc.abstractmethod
    def constrain(self, free: AnyArray) -> AnyArray: ...

    @abc.abstractmethod
    def unconstrain(self, value: AnyArray) -> AnyArray: ...

    @abc.abstractmethod
    def log_jacobian(self, free: AnyArray) -> AnyArray:
        """Terms that sum to the log determinant of the derivative of ``constrain``."""

    @abc.abstractmethod
    def contains(self, value: AnyArray) -> AnyArray:
        """Conditions that all hold when ``value`` is in the set, and not on its boundary."""


class Real(Support):
    """No constraint."""

    def constrain(self, free: AnyArray) -> AnyArray:
        return free

    def unconstrain(self, value: AnyArray) -> AnyArray:
        return value

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        return np.zeros((), free.dtype)

    def contains(self, value: AnyArray) -> AnyArray:
        return np.True_


class Positive(Support):
    """Numbers above zero."""

    def constrain(self, free: AnyArray) -> AnyArray:
        return namespace(free).exp(free)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        return namespace(value).log(value)

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        return free

    def contains(self, value: AnyArray) -> AnyArray:
        return (value > 0) & (value < np.inf)


class Interval(Support):
    """Numbers between two bounds. See ``interval``."""

    lower: AnyArray
    upper: AnyArray

    def free_shape(self, shape: Shape) -> Shape:
        if np.broadcast_shapes(self.lower.shape, self.upper.shape, shape) != shape:
            raise ValueError("the interval's bounds have more elements than the leaf")
        return shape

    def _bounds(self, like: AnyArray) -> tuple[Any, AnyArray, AnyArray, AnyArray, AnyArray]:
        """Infinite bounds get finite stand-ins, which keep NaN out of unused branches."""
        xp = namespace(like, self)
        lower, upper = self.lower.astype(like.dtype), self.upper.astype(like.dtype)
        has_lower, has_upper = lower != -np.inf, upper != np.inf
        return (
            xp,
            has_lower,
            has_upper,
            xp.where(has_lower, lower, 0),
            xp.where(has_upper, upper, 0),
        )

    def constrain(self, free: AnyArray) -> AnyArray:
        xp, has_lower, has_upper, lower, upper = self._bounds(free)
        is_bounded = has_lower & has_upper
        # Measuring from the nearer bound keeps the precision that floats have there.
        from_lower = xp.where(is_bounded, free < 0, has_lower)
        gap = xp.exp(xp.where(has_lower | has_upper, xp.where(from_lower, free, -free), 0))
        gap = xp.where(is_bounded, (upper - lower) * gap / (1 + gap), gap)
        return xp.where(from_lower, lower + gap, xp.where(has_upper, upper - gap, free))

    def unconstrain(self, value: AnyArray) -> AnyArray:
        xp, has_lower, has_upper, lower, upper = self._bounds(value)
        above = xp.log(xp.where(has_lower, value - lower, 1))
        below = xp.log(xp.where(has_upper, upper - value, 1))
        return xp.where(has_lower | has_upper, above - below, value)

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        xp, has_lower, has_upper, lower, upper = self._bounds(free)
        is_bounded = has_lower & has_upper
        log_width = xp.log(xp.where(is_bounded, upper - lower, 1))
        one_sided = xp.where(has_lower, free, xp.where(has_upper, -free, 0))
        return xp.where(is_bounded, log_width + free - 2 * xp.logaddexp(free, 0), one_sided)

    def contains(self, value: AnyArray) -> AnyArray:
        if not is_floating(value):
            return (value >= self.lower) & (value <= self.upper)
        return (value > self.lower.astype(value.dtype)) & (value < self.upper.astype(value.dtype))


def _require_vector(shape: Shape, name: str) -> None:
    if not shape or shape[-1] < 1:
        raise ValueError(f"{name} needs a vector")


def _sums_to_one(terms: AnyArray) -> AnyArray:
    # Wide enough for values that were rounded to float32 or typed to five decimals.
    return abs(terms.sum(-1, keepdims=True) - 1) < 1e-4


class Simplex(Support):
    """Positive vectors that sum to one. Densities are over all entries but the last."""

    def free_shape(self, shape: Shape) -> Shape:
        _require_vector(shape, "simplex")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: AnyArray) -> AnyArray:
        return namespace(free).exp(self.log_jacobian(free))

    def unconstrain(self, value: AnyArray) -> AnyArray:
        logs = namespace(value).log(value)
        return logs[..., :-1] - logs[..., -1:]

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        xp = namespace(free)
        logits = xp.concatenate([free, np.zeros((*free.shape[:-1], 1), free.dtype)], -1)
        logits = logits - logits.max(-1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))

    def contains(self, value: AnyArray) -> AnyArray:
        return (value > 0) & _sums_to_one(value)


class Ordered(Support):
    """Strictly increasing vectors."""

    def free_shape(self, shape: Shape) -> Shape:
        _require_vector(shape, "ordered")
        return shape

    def constrain(self, free: AnyArray) -> AnyArray:
        xp = namespace(free)
        return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], -1), -1)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        xp = namespace(value)
        return xp.concatenate([value[..., :1], xp.log(xp.diff(value))], -1)

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        return free[..., 1:]

    def contains(self, value: AnyArray) -> AnyArray:
        return value[..., 1:] > value[..., :-1]


class CorrelationCholesky(Support):
    """Lower Cholesky factors of correlation matrices, by their partial correlations.

    Densities are over the entries below the diagonal, as the LKJ density of a factor is.
    """

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
            raise ValueError("correlation_cholesky needs a square matrix of at least two rows")
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)

    def _expand(self, free: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Coordinates as a triangle, log sech of each, and the log length left in its row."""
        xp = namespace(free)
        size = round((1 + (1 + 8 * free.shape[-1]) ** 0.5) / 2)
        index = np.zeros((size, size), np.int32)
        index[np.tril_indices(size, -1)] = np.arange(free.shape[-1])
        triangle = xp.tril(free[..., index], -1)
        log_sech = xp.tril(float(np.log(2)) - xp.logaddexp(triangle, -triangle), -1)
        return triangle, log_sech, xp.cumsum(log_sech, -1) - log_sech

    def constrain(self, free: AnyArray) -> AnyArray:
        xp = namespace(free)
        triangle, _, log_remaining = self._expand(free)
        identity = np.eye(triangle.shape[-1], dtype=free.dtype)
        return (xp.tanh(triangle) + identity) * xp.exp(log_remaining)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        xp = namespace(value)
        rows, columns = np.tril_indices(value.shape[-1], -1)
        remaining = xp.cumsum(value[..., ::-1] ** 2, -1)[..., ::-1]
        return xp.arcsinh(value[..., rows, columns] / xp.sqrt(remaining[..., rows, columns + 1]))

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        _, log_sech, log_remaining = self._expand(free)
        return 2 * log_sech + namespace(free).tril(log_remaining, -1)

    def contains(self, value: AnyArray) -> AnyArray:
        xp = namespace(value)
        has_positive_diagonal = xp.diagonal(value, axis1=-2, axis2=-1)[..., None] > 0
        return (xp.triu(value, 1) == 0) & has_positive_diagonal & _sums_to_one(value**2)


def interval(lower: Any, upper: Any) -> Support:
    """Numbers between ``lower`` and ``upper``, which broadcast to the leaf and may be infinite.

    The bounds are excluded for a floating leaf and included for an integer one.
    """
    if lower is None or upper is None:
        raise TypeError("interval needs two bounds. For an open end, write -jnp.inf or jnp.inf.")
    lower, upper = to_host((as_float_array("lower", lower), as_float_array("upper", upper)))
    if not is_traced(lower, upper) and not np.all(lower < upper):
        raise ValueError(f"interval needs lower < upper, but they are {lower} and {upper}.")
    return Interval(lower, upper)


def is_support(node: Any) -> bool:
    return isinstance(node, Support)


def match(support: Any, position: Any, path: str = "") -> Any:
    """One ``Support`` for each leaf of ``position``.

    ``None`` and keys left out of a dictionary mean ``real``; one support may cover a subtree.
    """
    if support is None or is_support(support):
        return jax.tree.map(lambda _: real if support is None else support, position)
    if isinstance(support, dict) and isinstance(position, dict):
        if unknown := [name for name in support if name not in position]:
            raise ValueError(
                f"support{path} names {unknown}, but the position has only {list(position)}."
            )
        support = type(position)({name: support.get(name) for name in position})
    parts, structure = jax.tree.flatten_with_path(position, lambda node: node is not position)
    supports, given = jax.tree.flatten(support, lambda node: node is not support)
    if jax.tree_util.all_leaves([position]) or given != structure:
        raise TypeError(
            f"support{path} must match the position's structure, with leaves such as "
            f"jmcmc.support.positive, interval(0, 1) or None, but it is {support!r:.80}."
        )
    return structure.unflatten(
        match(inner, part, path + jax.tree_util.keystr(step))
        for inner, (step, part) in zip(supports, parts, strict=True)
    )


real = Real()
positive = Positive()
simplex = Simplex()
ordered = Ordered()
correlation_cholesky = CorrelationCholesky()
