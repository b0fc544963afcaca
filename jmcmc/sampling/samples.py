"""The result of a run."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jmcmc import diagnostics
from jmcmc.core.arrays import AnyArray, is_traced, to_host
from jmcmc.core.code import Code
from jmcmc.core.guard import refuse_derivative
from jmcmc.core.noise import Seed
from jmcmc.kernels.base import Kernel, State
from jmcmc.sampling import checks
from jmcmc.sampling.engine import Row
from jmcmc.sampling.warmup import WarmupReport

REFUSAL = (
    "The draws of a Markov chain cannot be differentiated: an accept step has no derivative, so "
    "the result would be wrong. Use jmcmc.expectation for the gradient of an expectation, "
    "jmcmc.tune for that of a kernel's parameters, or jax.lax.stop_gradient(samples).draws to "
    "treat the draws as data."
)


class Bookmark(NamedTuple):
    """Where a run stopped in its stream of random numbers, and how it goes on."""

    seed: Seed
    counter: AnyArray
    stride: AnyArray | None


class Outcome(NamedTuple):
    """The arrays that a run produces."""

    draws: Row
    kernel: PyTree
    states: State
    bookmark: Bookmark
    warmup: WarmupReport
    health: checks.Health
    ok: Bool[Array, ""]


class Settings(NamedTuple):
    """What ``resume`` needs beside the outcome."""

    support: PyTree
    kernel: Code
    record: tuple[PyTree, Code]


class Samples(eqx.Module):
    """The draws of a run, with its checks and all that ``resume`` needs. A pytree of arrays."""

    outcome: Outcome
    settings: Settings
    was_warmed_up: bool = eqx.field(static=True)
    token: AnyArray
    """Has a tangent when the draws depend on something that is being differentiated."""

    @property
    def draws(self) -> PyTree:
        """Like the position, or the result of ``record``, with leaves (chains, draws, ...)."""
        return self._guarded(self.outcome.draws.values)

    @property
    def logdensity(self) -> Float[Array, "chains draws"]:
        """What the kernel targets, at each draw. Continuous kernels add the support's Jacobian."""
        return self._guarded(self.outcome.draws.logdensity)

    @property
    def info(self) -> PyTree:
        """What the kernel's ``step`` reported, with leaves (chains, draws, ...)."""
        return self._guarded(self.outcome.draws.infos)

    @property
    def state(self) -> State:
        """The last state of each chain."""
        return self._guarded(self.outcome.states)

    @property
    def kernel(self) -> Kernel:
        """The kernel as warm-up left it."""
        return self.settings.kernel.join(self._guarded(self.outcome.kernel))

    @property
    def warmup(self) -> WarmupReport:
        return self.outcome.warmup

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the run passed its checks. Usable under ``jit``."""
        return self.outcome.ok

    @property
    def problems(self) -> list[str]:
        """Why ``ok`` is false, and what to do. For one run, outside ``jit``."""
        if self.ok.shape:
            raise ValueError(
                "These samples hold a batch of runs. Pick one with "
                "jax.tree.map(lambda leaf: leaf[index], samples)."
            )
        health, draws = to_host(self.outcome.health), self.outcome.draws
        return checks.problems(health, draws.values, *draws.logdensity.shape)

    def summary(self) -> "diagnostics.Summary":
        """The mean, spread, quantiles, ESS and R-hat of each scalar. It prints as a table."""
        return diagnostics.summary(self.draws)

    def _guarded(self, tree: PyTree) -> Any:
        return refuse_derivative(tree, self.token, REFUSAL)

    def __repr__(self) -> str:
        *batch, num_chains, num_draws = self.outcome.draws.logdensity.shape
        size = f"{num_chains} chains × {num_draws} draws"
        if batch or is_traced(self):
            return f"Samples({' × '.join([*map(str, batch), size])})"
        restarts = int(self.warmup.num_restarts)
        notes = [f"Warm-up moved {restarts} chains out of modes of negligible mass."] * (
            restarts > 0
        )
        heading = f"{size}, {'ok' if self.ok else 'NOT ok'}"
        table = repr(self.summary()) if jax.tree.leaves(self.draws) else ""
        return "\n".join([heading, table, *notes, *self.problems])
