"""The forms of a chain: what users pass, and the weighted graph that algorithms see."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmcmc.core.arrays import AnyArray, is_traced, matmul, namespace, replace, to_host
from jmcmc.core.inputs import as_count, as_float_array
from jmcmc.markov import labels, lanes, segments

PerState = Float[AnyArray, " n"]
PerEdge = Float[AnyArray, "..."]
"""Shaped like a chain's values: a matrix if it is dense, and a vector if it is sparse."""
Mask = Bool[AnyArray, " n"]


class Sparse(eqx.Module):
    """A matrix with ``values[k]`` at ``(rows[k], cols[k])``. Repeated entries add up.

    Unlike a SciPy matrix it is a pytree, so its values can be traced and differentiated.
    """

    rows: Int[AnyArray, " entries"]
    cols: Int[AnyArray, " entries"]
    values: Float[AnyArray, " entries"]
    num_states: int = eqx.field(static=True)

    def __init__(self, rows: Any, cols: Any, values: Any, num_states: int) -> None:
        self.num_states = as_count("num_states", num_states)
        self.rows = as_states("rows", rows, self.num_states)
        self.cols = as_states("cols", cols, self.num_states)
        self.values = as_entries("values", values)
        shapes = self.rows.shape, self.cols.shape, self.values.shape
        if len(set(shapes)) > 1 or self.values.ndim != 1:
            raise ValueError(
                f"rows, cols and values must be vectors of one length, but have shapes {shapes}. "
                "For a batch of chains, build the Sparse inside jax.vmap."
            )

    def to_scipy(self) -> Any:
        """The same matrix as a ``scipy.sparse.csr_array``."""
        from scipy import sparse

        values, rows, cols = to_host((self.values, self.rows, self.cols))
        return sparse.csr_array((values, (rows, cols)), shape=(self.num_states,) * 2)


class Rates(eqx.Module):
    """A chain in continuous time. Its generator ``Q``, dense or sparse, has rows that sum to 0."""

    Q: Any

    def __init__(self, Q: Any) -> None:
        self.Q = as_matrix("Q", Q)


def is_scipy(matrix: Any) -> bool:
    return hasattr(matrix, "tocoo")  # Asking SciPy itself would import it.


def as_matrix(name: str, matrix: Any) -> Any:
    """A ``Sparse`` or a square floating array."""
    if isinstance(matrix, Sparse):
        return matrix
    array = matrix if is_scipy(matrix) else as_entries(name, matrix)
    shape = array.shape
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        remedy = " For a batch of chains use jax.vmap." if len(shape) > 2 else ""
        raise ValueError(f"{name} must be a square matrix, but it has shape {shape}.{remedy}")
    if not is_scipy(matrix):
        labels.require_aligned_axes(name, matrix)
        return array
    entries = matrix.tocoo(copy=False)
    return Sparse(entries.row, entries.col, as_entries(name, entries.data), shape[0])


def as_entries(name: str, value: Any) -> AnyArray:
    """A floating array of at least single precision, in which no entry has vanished."""
    if not isinstance(value, jax.Array | np.ndarray) and not is_traced(value):
        try:
            value = np.asarray(value)
        except ValueError:
            raise ValueError(f"The rows of {name} must all have the same length.") from None
    entries = as_float_array(name, value)
    if entries.dtype.itemsize < 4:
        entries = entries.astype(np.float32)
    if isinstance(value, np.ndarray) and entries.dtype == np.float32:
        is_zero = np.abs(entries) < np.finfo(np.float32).tiny
        if np.count_nonzero(value) + np.count_nonzero(is_zero) > value.size:
            lost = value[is_zero & (value != 0)][0]
            raise ValueError(f"{name} holds {lost:.3g}, which is 0 in float32. {USE_FLOAT64}")
    return np.asarray(entries) if isinstance(entries, np.ndarray) else entries


def as_states(name: str, value: Any, num_states: int) -> Int[AnyArray, "..."]:
    """Indices of states, checked if they can be seen."""
    states = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if states.dtype.kind not in "iu" and states.size:
        raise TypeError(
            f"{name} must hold integers that index states, but its dtype is {states.dtype}. "
            "Number the states from 0, as np.unique(labels, return_inverse=True) does."
        )
    if not is_traced(states) and states.size and (states.min() < 0 or states.max() >= num_states):
        outside = states.min() if states.min() < 0 else states.max()
        raise ValueError(f"{name} holds {outside}, but the states are 0 to {num_states - 1}.")
    return states.astype(np.int32, copy=False)


def are_states(states: AnyArray, num_states: int) -> Bool[AnyArray, "..."]:
    return (states >= 0) & (states < num_states)


USE_FLOAT64 = 'Use float64 inputs, after jax.config.update("jax_enable_x64", True).'


# Plain dataclasses: building and reading a module would take longer than solving a small chain.
@dataclass(frozen=True, eq=False)
class Chain(ABC):
    """A weighted graph. Off its diagonal, a transition matrix is a generator like any other."""

    values: PerEdge
    is_valid: Bool[AnyArray, ""]
    """False for bad input that could not be seen, and so raised no error."""
    num_states: int = field(metadata={"static": True})
    is_continuous: bool = field(metadata={"static": True})

    @abstractmethod
    def at_source(self, per_state: AnyArray) -> AnyArray: ...

    @abstractmethod
    def at_target(self, per_state: AnyArray) -> AnyArray: ...

    @abstractmethod
    def sum_out(self, per_edge: AnyArray) -> AnyArray: ...

    @abstractmethod
    def sum_in(self, per_edge: AnyArray) -> AnyArray: ...

    @abstractmethod
    def carrier(self, weights: PerEdge) -> Callable[[PerState], PerState]:
        """A function that gives what arrives at each state when mass moves along ``weights``."""

    @abstractmethod
    def transposed(self) -> "Chain": ...

    @abstractmethod
    def with_diagonal(self, weights: PerEdge, diagonal: PerState) -> "Chain":
        """The chain on these edges with other entries. ``weights`` are 0 on loops."""

    @abstractmethod
    def matrix(self) -> Any:
        """The entries as users hold them."""

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def states(self) -> Int[AnyArray, " n"]:
        return namespace(self).arange(self.num_states, dtype=np.int32)

    @property
    @abstractmethod
    def is_loop(self) -> AnyArray: ...

    @property
    def weights(self) -> PerEdge:
        """The entries with loops set to 0, by a subtraction that lets a NaN gradient through."""
        return self.values - namespace(self).where(self.is_loop, self.values, 0)

    @property
    def diagonal(self) -> PerState:
        return self.sum_out(namespace(self).where(self.is_loop, self.values, 0))

    @property
    def staying(self) -> PerState:
        """The diagonal, with the derivative of what the rest of its row leaves over."""
        leaving, fixed = self.sum_out(self.weights), jax.lax.stop_gradient
        return fixed(self.diagonal) - (leaving - fixed(leaving))

    def any_out(self, per_edge: AnyArray) -> Mask:
        return self.sum_out(per_edge.astype(np.int32)) > 0

    def differences(self, per_state: PerState) -> PerEdge:
        return self.at_target(per_state) - self.at_source(per_state)

    def gap_of(self, eigenvalues: AnyArray) -> AnyArray:
        """The spectral gap that each eigenvalue of Q, or of P − I, would set."""
        if self.is_continuous:
            return -eigenvalues.real
        square = eigenvalues.real**2 + eigenvalues.imag**2
        return -(2 * eigenvalues.real + square) / (1 + abs(1 + eigenvalues))

    def public(self) -> Any:
        return Rates(self.matrix()) if self.is_continuous else self.matrix()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DenseChain(Chain):
    def at_source(self, per_state: AnyArray) -> AnyArray:
        return per_state[:, None]

    def at_target(self, per_state: AnyArray) -> AnyArray:
        return per_state[None, :]

    def sum_out(self, per_edge: AnyArray) -> AnyArray:
        return per_edge.sum(1) if per_edge.ndim == 2 else lanes.total(per_edge, axis=1)

    def sum_in(self, per_edge: AnyArray) -> AnyArray:
        return per_edge.sum(0)

    def any_out(self, per_edge: AnyArray) -> Mask:
        return per_edge.any(1) if per_edge.ndim == 2 else lanes.total(per_edge, jnp.logical_or, 1)

    @property
    def diagonal(self) -> PerState:
        return lanes.diagonal(self.values)

    @property
    def is_loop(self) -> AnyArray:
        """It broadcasts against values with trailing batch axes too."""
        is_loop = self.states[:, None] == self.states
        return is_loop.reshape(is_loop.shape + (1,) * (self.values.ndim - 2))

    def carrier(self, weights: PerEdge) -> Callable[[PerState], PerState]:
        return lambda mass: matmul(mass, weights)

    def transposed(self) -> Chain:
        return replace(self, values=self.values.T)

    def with_diagonal(self, weights: PerEdge, diagonal: PerState) -> Chain:
        return replace(self, values=weights + jnp.diag(diagonal))

    def matrix(self) -> AnyArray:
        return self.values


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseChain(Chain):
    rows: Int[AnyArray, " entries"]
    cols: Int[AnyArray, " entries"]

    def at_source(self, per_state: AnyArray) -> AnyArray:
        return per_state[self.rows]

    def at_target(self, per_state: AnyArray) -> AnyArray:
        return per_state[self.cols]

    def sum_out(self, per_edge: AnyArray) -> AnyArray:
        if namespace(per_edge, self) is np:
            return np.bincount(self.rows, per_edge, self.num_states)
        return segments.total(per_edge, self.rows, self.num_states)

    def sum_in(self, per_edge: AnyArray) -> AnyArray:
        return self.transposed().sum_out(per_edge)

    def carrier(self, weights: PerEdge) -> Callable[[PerState], PerState]:
        sum_in = segments.summer(self.cols, self.num_states, self.dtype)
        return lambda mass: sum_in(self.at_source(mass) * weights)

    @property
    def is_loop(self) -> AnyArray:
        return self.rows == self.cols

    def transposed(self) -> Chain:
        return replace(self, rows=self.cols, cols=self.rows)

    def with_diagonal(self, weights: PerEdge, diagonal: PerState) -> Chain:
        rows, cols = (jnp.concatenate([ends, self.states]) for ends in (self.rows, self.cols))
        return replace(self, rows=rows, cols=cols, values=jnp.concatenate([weights, diagonal]))

    def matrix(self) -> Sparse:
        return Sparse(self.rows, self.cols, self.values, self.num_states)


def as_chain(P: Any, name: str = "P") -> Chain:
    """Any accepted form as a ``Chain``. Its entries are not yet checked."""
    is_continuous = isinstance(P, Rates)
    matrix = as_matrix(name, P.Q if is_continuous else P)
    if isinstance(matrix, Sparse):
        edges = matrix.rows, matrix.cols
        return SparseChain(matrix.values, np.True_, matrix.num_states, is_continuous, *edges)
    return DenseChain(matrix, np.True_, len(matrix), is_continuous)
