"""A random walk on the nodes of a graph, with the correction for their degrees."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int, PyTree

from jmcmc.core.arrays import AnyArray, is_traced, namespace, to_host
from jmcmc.core.inputs import as_float_array
from jmcmc.kernels.proposals.local import SiteProposal, are_labels
from jmcmc.kernels.requirement import Requirement

# Each node deals this many tickets to its edges. Whole numbers make the correction exact for the
# probabilities that are really used, and keep an optimiser from taking them for parameters.
_NUM_TICKETS = 2**30


class Neighbour(SiteProposal):
    """Move one site, whose value is a node of a graph, along an edge.

    Args:
        adjacency: A square matrix, dense or SciPy sparse. Edges are chosen in proportion to its
            entries, and each needs an entry for the way back.
        change: As for ``Resample``.

    >>> kernel = jmcmc.Metropolis(Neighbour([[0, 1, 1], [1, 0, 0], [1, 0, 0]]))
    """

    first_edge: Int[Array, " nodes+1"]
    heads: Int[Array, " edges"]
    ticket_ends: Int[Array, " edges"]
    """Within each node's edges, the running total of ``tickets``."""
    tickets: Int[Array, " edges"]
    return_tickets: Int[Array, " edges"]
    is_valid: Array
    max_degree: int = eqx.field(static=True)

    def __init__(self, adjacency: Any, *, change: Callable[..., Any] | None = None) -> None:
        self._take_change(change)
        num_nodes, tails, heads, weights = _edges(adjacency)
        xp = namespace(weights)
        codes, return_codes = tails * num_nodes + heads, heads * num_nodes + tails
        returns = np.minimum(np.searchsorted(codes, return_codes), len(codes) - 1)
        has_return = (codes[returns] == return_codes) & (weights[returns] > 0)
        is_faulty = ~((weights == 0) | ((weights > 0) & (weights < np.inf) & has_return))
        if not is_traced(weights) and is_faulty.any():
            edge = is_faulty.argmax()
            raise ValueError(
                "adjacency needs finite entries of at least 0, and a way back along every edge, "
                f"but adjacency[{tails[edge]}, {heads[edge]}] is {weights[edge]}. For edges that "
                "are listed once, pass adjacency + adjacency.T."
            )
        degrees = np.bincount(tails, minlength=num_nodes)
        first_edge = np.concatenate([[0], np.cumsum(degrees)])
        shares = weights / xp.bincount(tails, weights)[tails]
        tickets = xp.where(weights > 0, 1 + shares * (_NUM_TICKETS - degrees[tails]), 0)
        tickets = tickets.astype(np.uint32)
        running = xp.cumsum(tickets, dtype=np.uint32)  # Differences survive its wrapping round.
        ticket_ends = running - (running - tickets)[first_edge[tails]]
        tables = (first_edge, heads, ticket_ends, tickets, tickets[returns])
        self.first_edge, self.heads, self.ticket_ends, self.tickets, self.return_tickets = (
            jax.device_put(table.astype(np.int32)) for table in tables
        )
        self.is_valid = jax.device_put(~is_faulty.any())
        self.max_degree = int(degrees.max())

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        num_nodes = len(self.first_edge) - 1
        message = (
            f"Neighbour needs a valid graph, and a start among its nodes, 0 to {num_nodes - 1}."
        )
        return None, (Requirement(self.is_valid & are_labels(position, num_nodes), message),)

    def redraw(self, words: Array, values: Array, notes: Any) -> tuple[Array, ArrayLike]:
        def at(table: AnyArray, index: Array) -> Array:
            return jnp.take(table, index, mode="clip")

        node, ticket = values.astype(np.int32), (words >> 2).astype(np.int32)
        edge, stop = at(self.first_edge, node), at(self.first_edge, node + 1)
        for bit in reversed(range(self.max_degree.bit_length())):
            last = edge + (2**bit - 1)
            edge = jnp.where((last < stop) & (at(self.ticket_ends, last) <= ticket), last + 1, edge)
        has_edge = edge < stop
        log_correction = jnp.log(at(self.return_tickets, edge) / at(self.tickets, edge))
        head = jnp.where(has_edge, at(self.heads, edge), node)
        return head.astype(values.dtype), jnp.where(has_edge, log_correction, 0)


def _edges(adjacency: Any) -> tuple[int, np.ndarray, np.ndarray, AnyArray]:
    """The number of nodes, and tails, heads and weights in row order. Traced zeros are kept."""
    if not hasattr(adjacency, "tocsr"):
        adjacency = to_host(as_float_array("adjacency", adjacency))
    shape = adjacency.shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"adjacency must be a square matrix, but it has shape {shape}.")
    if is_traced(adjacency):
        tails, heads = np.indices(shape).reshape(2, -1)
        return shape[0], tails, heads, jax.lax.stop_gradient(adjacency).ravel()
    from scipy import sparse

    edges = sparse.coo_array(adjacency, dtype=float, copy=True)
    edges.sum_duplicates()
    if not edges.nnz:
        raise ValueError("adjacency must have at least one edge, but all its entries are 0.")
    return shape[0], edges.row.astype(np.int64), edges.col.astype(np.int64), edges.data
