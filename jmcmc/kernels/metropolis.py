"""Metropolis-Hastings on any state space (Metropolis et al., 1953; Hastings, 1970)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import is_floating
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, Kernel
from jmcmc.kernels.proposals import Proposal


class MetropolisState(NamedTuple):
    position: PyTree
    logdensity: Scalar


class Metropolis(Kernel):
    """Propose a move, and accept it with the probability that keeps the target invariant.

    >>> coin = Metropolis(jmcmc.proposals.Symmetric(lambda key, side: 1 - side))
    """

    proposal: Proposal

    def __check_init__(self) -> None:
        if not isinstance(self.proposal, Proposal):
            raise TypeError(
                f"proposal must come from jmcmc.proposals, but it is {self.proposal!r:.60}. Write "
                "Symmetric(draw), Asymmetric(draw, logdensity) or Independent(draw, logdensity), "
                "so that the Hastings correction is known."
            )

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> MetropolisState:
        position = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), position)
        value = logdensity(position)
        return MetropolisState(position, jnp.asarray(value, jnp.result_type(value, float)))

    def step(
        self, key: Array, logdensity: LogDensity, state: MetropolisState
    ) -> tuple[MetropolisState, Info]:
        seed = noise.seed_of(key)
        position, log_correction = self.proposal.propose(noise.keys(seed, 0, 0), state.position)
        proposed = self.init(key, logdensity, conform(position, state.position, "The proposal"))
        return accept_or_reject(
            noise.uniform(noise.threefry(seed, 0, 1), state.logdensity.dtype),
            state,
            proposed,
            log_ratio=proposed.logdensity - state.logdensity + log_correction,
            logdensity=proposed.logdensity,
        )


def conform(drawn: PyTree, position: PyTree, source: str) -> PyTree:
    """``drawn`` in the dtypes of ``position``. Raises if that would change its meaning."""
    if jax.tree.structure(drawn) != jax.tree.structure(position):
        raise TypeError(
            f"{source} returned {jax.tree.structure(drawn)}, "
            f"but the position is {jax.tree.structure(position)}."
        )

    def cast(path: tuple, new: Array, old: Array) -> Array:
        new, name = jnp.asarray(new), f"position{jax.tree_util.keystr(path)}"
        if new.shape != old.shape:
            raise ValueError(f"{source} gave {name} shape {new.shape}, but it has {old.shape}.")
        if (is_floating(new) and not is_floating(old)) or (old.dtype == bool != new.dtype):
            raise TypeError(
                f"{source} gave {name} dtype {new.dtype}, but it has {old.dtype}. If it is "
                "continuous, write floats in the start (0.0, not 0)."
            )
        return new.astype(old.dtype)

    return jax.tree.map_with_path(cast, drawn, position)
