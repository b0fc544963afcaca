"""GTH by cyclic reduction, for chains such as queues that only move between nearby states.

Blocks as wide as the longest move touch only their two neighbours, so every other block can be
eliminated at once. Blocks run along the last axis. Each row holds the time that has been rerouted
through its state, then its rates to the block below, to the block above and within its own.
"""

import numpy as np

from jmcmc.markov.sparse import topology
from jmcmc.markov.sparse.topology import Matrix

_WIDEST = 8
_BLOCKS_AT_ONCE = 512
_LONGEST_STAY = 1e280
"""A rate lost to underflow matters only if the chain stays long enough to have used it."""


def stationary(rates: Matrix) -> np.ndarray | None:
    """Unnormalised. ``None`` if the chain is too wide, or has two wells that it cannot link."""
    width = topology.bandwidth(rates)
    if not 0 < width <= _WIDEST:
        return None
    blocks, levels = _blocks(rates, width), []
    stays: list[float] = []
    while blocks.shape[-1] > 1:
        # The block that is hardest to leave stays, since its exits may underflow.
        first = 1 - blocks[:, 1:-width].sum((0, 1)).argmin() % 2
        blocks, trios = _halved(blocks, first, stays)
        levels.append((first, trios))
    last = np.delete(blocks, np.s_[1:-width], 1)
    _eliminate(last, 1, stays)
    if not np.max(stays, initial=0) < _LONGEST_STAY:
        return None
    mass = _filled(np.ones((1, 1)), last[:, 2:])
    for first, entries in reversed(levels):
        sides = _with_spares(mass, first, entries.shape[-1])
        between = _filled(np.concatenate([sides[:, :-1], sides[:, 1:]]), entries)[-width:]
        kept, mass = mass, np.empty((width, mass.shape[1] + between.shape[1]))
        mass[:, first::2], mass[:, 1 - first :: 2] = between, kept
    return mass.T.ravel()[: rates.shape[0]]


def _blocks(rates: Matrix, width: int) -> np.ndarray:
    size = rates.shape[0]
    count = -(-size // width)
    blocks = np.zeros((width, 3 * width + 1, count))
    block, row = np.divmod(np.arange(size), width)
    lengths = np.diff(rates.indptr)
    columns = 1 + np.arange(3 * width).reshape(3, width)[[0, 2, 1]].ravel()
    column = columns.take(rates.indices - np.repeat((block - 1) * width, lengths))
    blocks.ravel()[np.repeat(row * blocks[0].size + block, lengths) + column * count] = rates.data
    blocks[row[-1] + 1 :, -width, -1] = 1  # States that fill the last block are transient.
    blocks[:, 0] = max(rates.data.max(), 1)
    return blocks


def _with_spares(kept: np.ndarray, first: int, num_gone: int) -> np.ndarray:
    """With empty blocks at the ends, so that the i-th to go lies between i and i + 1."""
    sides = np.zeros((*kept.shape[:-1], num_gone + 1))
    sides[..., 1 - first :][..., : kept.shape[-1]] = kept
    return sides


def _halved(blocks: np.ndarray, first: int, stays: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """Without every other block from ``first`` on, and the entries that give those their mass."""
    width, gone, kept = len(blocks), blocks[..., first::2], blocks[..., 1 - first :: 2]
    down, up, own = (slice(1 + part * width, 1 + (part + 1) * width) for part in range(3))
    sides = _with_spares(kept, first, gone.shape[-1])
    entries = np.empty((3 * width, width, gone.shape[-1]))
    for start in range(0, gone.shape[-1], _BLOCKS_AT_ONCE):
        span = np.s_[..., start : start + _BLOCKS_AT_ONCE]
        below, above = sides[..., :-1][span], sides[..., 1:][span]
        trios = np.zeros((3 * width, *below.shape[1:]))
        lower, upper, middle = trios.reshape(3, *below.shape)
        lower[:, own], upper[:, own], middle[:] = below[:, up], above[:, down], gone[span]
        _eliminate(trios, 2 * width, stays)
        entries[span] = trios[:, own]
        for side, gains, itself, other in ((below, lower, down, up), (above, upper, up, down)):
            side[:, 0] += gains[:, 0]
            side[:, own] += gains[:, itself]
            side[:, other] = gains[:, other]
    return sides[..., 1 - first :][..., : kept.shape[-1]], entries


def _eliminate(table: np.ndarray, num_kept: int, stays: list[float]) -> None:
    """In place, from the last state. Its column becomes its mass per unit of each other's."""
    for state in reversed(range(num_kept, len(table))):
        exits, entries = table[state, : state + 1], table[:state, state + 1]
        pivot = exits[1:].sum(0)
        entries /= pivot
        table[:state, : state + 1] += entries[:, None] * exits
        stays.append((exits[0] / pivot).max())


def _filled(mass: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """``mass``, and after it that of the states whose columns are ``entries``."""
    for column in entries.swapaxes(0, 1):
        mass = np.concatenate([mass, (mass * column[: len(mass)]).sum(0, keepdims=True)])
    return mass
