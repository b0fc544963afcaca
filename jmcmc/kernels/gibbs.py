"""Kernels that move a position one block at a time (Geman and Geman, 1984; Tierney, 1994)."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.blocks import BlockAdaptation
from jmcmc.adaptation.preconditioner import log_of_positive
from jmcmc.core import noise
from jmcmc.core.arrays import computed_once, select
from jmcmc.core.target import LogDensity
from jmcmc.core.trees import nodes_in
from jmcmc.kernels.base import Kernel, State, as_kernel, refreshed
from jmcmc.kernels.ensemble import Ensemble
from jmcmc.kernels.positions import as_position
from jmcmc.kernels.views import Block, conditioned, parts_of


class BlocksState(NamedTuple):
    position: PyTree
    blocks: tuple[State, ...]
    """As each kernel left it. Later moves make it stale, so it is refreshed before use."""


class BlocksInfo(NamedTuple):
    blocks: tuple[PyTree, ...]
    """What each kernel reported."""
    chosen: Int[Array, ""] | None = None
    """In a random scan, the kernel whose move was kept."""


class _Composite(Kernel):
    kernels: tuple[Kernel, ...]
    blocks: tuple[Block, ...] = eqx.field(static=True)

    def _take(self, entries: Any, argument: str) -> None:
        entries = list(entries.items()) if isinstance(entries, dict) else entries
        if not isinstance(entries, list | tuple) or not entries:
            raise TypeError(
                f"{argument} must be a list such as [('x', kernel), (('y', 'z'), kernel)], but it "
                f"is {entries!r:.80}."
            )
        pairs = [_as_pair(entry, f"{argument}[{index}]") for index, entry in enumerate(entries)]
        self.blocks, self.kernels = zip(*pairs, strict=True)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> BlocksState:
        position = as_position(position)
        self._check_names(position)
        states = (
            kernel.init(
                noise.keys(noise.seed_of(key), 0, index),
                conditioned(logdensity, position, block),
                block.pick(position),
            )
            for index, (block, kernel) in enumerate(zip(self.blocks, self.kernels, strict=True))
        )
        return BlocksState(position, tuple(states))

    def refresh(self, logdensity: LogDensity, state: BlocksState, position: PyTree) -> BlocksState:
        return state._replace(position=position)

    def _move_block(
        self, index: int, seed: noise.Seed, logdensity: LogDensity, state: BlocksState
    ) -> tuple[BlocksState, PyTree]:
        block, kernel = self.blocks[index], self.kernels[index]
        target = conditioned(logdensity, state.position, block)
        part, refresh_key = block.pick(state.position), noise.keys(seed, 2, index)
        inner = refreshed(kernel, refresh_key, target, state.blocks[index], part)
        inner, info = kernel.step(noise.keys(seed, 0, index), target, inner)
        return self.with_block(index, state, inner), info

    def with_block(self, index: int, state: BlocksState, inner: State) -> BlocksState:
        """``state``, after one block's kernel has reached ``inner``."""
        states = (*state.blocks[:index], inner, *state.blocks[index + 1 :])
        return BlocksState(self.blocks[index].put(state.position, inner.position), states)

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        self._check_names(position)
        adaptations = (
            kernel.adaptation(conditioned(logdensity, position, block), block.pick(position))
            for block, kernel in zip(self.blocks, self.kernels, strict=True)
        )
        return BlockAdaptation(tuple(adaptations), self.blocks)

    def default_num_chains(self, size: int) -> int:
        return max(kernel.default_num_chains(size) for kernel in self.kernels)

    def _check_names(self, position: PyTree) -> None:
        parts, owner = parts_of(position), type(self).__name__
        named = [name for block in self.blocks for name in block.members]
        unknown = [name for name in named if name is not None and name not in parts]
        missing = [name for name in parts if name not in named and jax.tree.leaves(parts[name])]
        problems = []
        if unknown:
            known = list(parts) or "no named parts; make it a dictionary"
            problems.append(f"{owner} names {unknown}, but the position has {known}.")
        if missing and None not in named:
            problems.append(
                f"{owner} has no kernel for {missing}. Add a block, or pass what is fixed as args."
            )
        if problems:
            raise ValueError(" ".join(problems))


class Gibbs(_Composite):
    """Move each block in turn by its own kernel, with the others held still.

    Args:
        blocks: Pairs (names, kernel). Names are the position's keys, fields or indices. Given one
            name, a kernel's position is that part; given a tuple of them, a dictionary. Blocks may
            overlap, and must cover the position. A kernel without names moves all of it.

    >>> kernel = Gibbs([("x", jmcmc.NUTS()), ("z", jmcmc.Metropolis(jmcmc.proposals.Flip()))])
    """

    def __init__(self, blocks: Any) -> None:
        self._take(blocks, "blocks")

    def step(
        self, key: Array, logdensity: LogDensity, state: BlocksState
    ) -> tuple[BlocksState, BlocksInfo]:
        infos = []
        for index in range(len(self.blocks)):
            state, info = self._move_block(index, noise.seed_of(key), logdensity, state)
            infos.append(info)
        return state, BlocksInfo(tuple(infos))


class RandomScan(_Composite):
    """Move by one of several kernels, chosen at random in each transition.

    Chains choose apart but run together, so a transition computes every kernel's move and keeps
    one. Where the order does not matter, ``Gibbs`` keeps them all for the same cost.

    Args:
        kernels: Kernels of the whole position, or pairs (names, kernel) as for ``Gibbs``.
        weights: Positive, and equal by default.

    >>> kernel = RandomScan([jmcmc.RandomWalk(), jmcmc.MALA()], weights=[1, 3])
    """

    log_weights: Float[Array, " kernels"]

    def __init__(self, kernels: Any, weights: Any = None) -> None:
        self._take(kernels, "kernels")
        if nodes_in(self.kernels, Ensemble):
            raise TypeError(
                "Ensemble is exact only if all chains move by it together. Use Gibbs in place of "
                "RandomScan."
            )
        count = len(self.kernels)
        self.log_weights = log_of_positive("weights", [1] * count if weights is None else weights)
        if self.log_weights.shape != (count,):
            raise ValueError(
                f"weights needs one entry for each of {count} kernels, but it has shape "
                f"{self.log_weights.shape}."
            )

    def step(
        self, key: Array, logdensity: LogDensity, state: BlocksState
    ) -> tuple[BlocksState, BlocksInfo]:
        seed = noise.seed_of(key)
        chosen, kept, infos = self.choose(key), state, []
        for index in range(len(self.blocks)):
            moved, info = self._move_block(index, seed, logdensity, state)
            kept = select(chosen == index, moved, kept)
            infos.append(info)
        return kept, BlocksInfo(tuple(infos), chosen)

    def choose(self, key: Array) -> Int[Array, ""]:
        uniform = noise.uniform(noise.threefry(noise.seed_of(key), 1, 0), np.float32)
        # Copied into the choice of every leaf, the generator can take XLA for ever to compile.
        return jnp.sum(jnp.cumsum(jax.nn.softmax(self.log_weights))[:-1] < computed_once(uniform))


def _as_pair(entry: Any, name: str) -> tuple[Block, Kernel]:
    names, kernel = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (None, entry)
    if isinstance(names, tuple | list | set | frozenset):
        names = tuple(sorted(names, key=str) if isinstance(names, set | frozenset) else names)
    block = Block(names)
    is_named = block.members and all(isinstance(item, str | int) for item in block.members)
    if names is not None and not is_named:
        raise TypeError(
            f"{name} must be a pair (names, kernel), whose names are a key of the position or a "
            f"tuple of them, but its names are {names!r:.60}."
        )
    return block, as_inner_kernel(kernel, name)


def as_inner_kernel(kernel: Any, name: str) -> Kernel:
    kernel = as_kernel(kernel, name)
    if getattr(kernel, "is_outermost", False):
        raise TypeError(
            f"{name} runs ParallelTempering, whose replicas would be left behind by other moves. "
            "Put it outside instead: ParallelTempering(Gibbs(...))."
        )
    return kernel
