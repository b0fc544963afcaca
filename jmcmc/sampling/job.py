"""What a run is asked to do."""

from typing import NamedTuple

from jax.sharding import Mesh
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.core.noise import Seed
from jmcmc.core.target import Target
from jmcmc.sampling.engine import Engine


class Plan(NamedTuple):
    """The settings that shape the compiled program."""

    num_draws: int
    num_warmup: int | None = 0
    thin: int = 1
    store_draws: bool = True
    mesh: Mesh | None = None


class Job(NamedTuple):
    """The arrays. ``kernel`` has only its own, and ``adaptation`` is None without warm-up."""

    engine: Engine
    target: Target
    adaptation: Adaptation | None
    kernel: PyTree
    seed: Seed
