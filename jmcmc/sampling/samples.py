"""The result of a run."""

import html
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float, PyTree

from jmcmc import diagnostics
from jmcmc.core.arrays import AnyArray, is_traced, to_host
from jmcmc.core.code import Code
from jmcmc.core.guarded import Guarded
from jmcmc.core.noise import Seed
from jmcmc.kernels.base import Kernel, State
from jmcmc.sampling import checks
from jmcmc.sampling.engine import Row
from jmcmc.sampling.health import Health
from jmcmc.sampling.streaming import Moments, is_moments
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
    landmark: PyTree
    """What the checks expect many chains to forget."""


class Outcome(NamedTuple):
    """The arrays that a run produces."""

    draws: Row
    moments: PyTree[Moments]
    """Of all draws, when only a few are stored for the checks. Otherwise ``None``."""
    kernel: PyTree
    states: State
    bookmark: Bookmark
    warmup: WarmupReport
    health: Health
    ok: Bool[Array, ""]


class Settings(eqx.Module):
    """What ``resume`` needs beside the outcome."""

    support: PyTree
    kernel: Code
    record: tuple[PyTree, Code]
    was_warmed_up: bool = eqx.field(static=True)
    store_draws: bool = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def recorder(self) -> Callable[[PyTree], PyTree] | None:
        arrays, code = self.record
        return code.join(arrays)


class Samples(eqx.Module):
    """The draws of a run, with its checks and all that ``resume`` needs. A pytree of arrays."""

    guarded: Guarded[Outcome]
    settings: Settings

    @property
    def draws(self) -> PyTree:
        """Like the position, or the result of ``record``, with leaves (chains, draws, ...)."""
        return self.guarded.read(self._rows.values)

    @property
    def logdensity(self) -> Float[Array, "chains draws"]:
        """What the kernel targets, at each draw. Continuous kernels add the support's Jacobian."""
        return self.guarded.read(self._rows.logdensity)

    @property
    def info(self) -> PyTree:
        """What the kernel's ``step`` reported, with leaves (chains, draws, ...)."""
        return self.guarded.read(self._rows.infos)

    @property
    def mean(self) -> PyTree:
        """Over all chains and draws, shaped like one draw. It needs no stored draws."""
        return self._pooled(Moments.pooled_mean)

    @property
    def variance(self) -> PyTree:
        """As ``mean``."""
        return self._pooled(Moments.pooled_variance)

    @property
    def state(self) -> State:
        """The last state of each chain."""
        return self.guarded.read(self._outcome.states)

    @property
    def kernel(self) -> Kernel:
        """The kernel as warm-up left it."""
        return self.settings.kernel.join(self.guarded.read(self._outcome.kernel))

    @property
    def warmup(self) -> WarmupReport:
        return self._outcome.warmup

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the run passed its checks. Usable under ``jit``."""
        return self._outcome.ok

    @property
    def problems(self) -> list[str]:
        """Why ``ok`` is false, and what to do. For one run, outside ``jit``."""
        self._require_one_run()
        return checks.problems(to_host(self._outcome.health), self._outcome.draws.values)

    def summary(self) -> "diagnostics.Summary":
        """The mean, spread, quantiles, ESS and R-hat of each scalar. It prints as a table."""
        self._require_one_run()
        return diagnostics.summary(self.draws)

    @property
    def _outcome(self) -> Outcome:
        return self.guarded.contents

    @property
    def _rows(self) -> Row:
        if not self.settings.store_draws:
            raise ValueError(
                "With store_draws=False there are no draws. Read samples.mean and samples.variance."
            )
        return self._outcome.draws

    def _pooled(self, statistic: Callable[[Moments], AnyArray]) -> PyTree:
        def pool(outcome: Outcome) -> PyTree:
            moments = to_host(outcome.moments)
            if self.settings.store_draws:
                moments = jax.tree.map(Moments.of, to_host(outcome.draws.values))
            return jax.device_put(jax.tree.map(statistic, moments, is_leaf=is_moments))

        for _ in self.ok.shape:
            pool = jax.vmap(pool)
        return self.guarded.read(pool(self._outcome))

    def _require_one_run(self) -> None:
        if self.ok.shape:
            raise ValueError(
                "These samples hold a batch of runs. Pick one with "
                "jax.tree.map(lambda leaf: leaf[index], samples)."
            )

    def __repr__(self) -> str:
        if self.ok.shape or is_traced(self):
            return f"Samples({' × '.join([*map(str, self.ok.shape), self._size])})"
        return "\n".join([self._heading, *map(repr, self._tables), *self._notes])

    def _repr_html_(self) -> str | None:
        if self.ok.shape:
            return None
        heading, *notes = (f"<p>{html.escape(text)}</p>" for text in (self._heading, *self._notes))
        return "".join([heading, *(table._repr_html_() or "" for table in self._tables), *notes])

    @property
    def _size(self) -> str:
        num_chains, num_draws = self._outcome.draws.logdensity.shape[-2:]
        stored = f" × {num_draws} draws" if self.settings.store_draws else ", moments only"
        return f"{num_chains} chains{stored}"

    @property
    def _heading(self) -> str:
        return f"{self._size}, {'ok' if self.ok else 'NOT ok'}"

    @property
    def _tables(self) -> "list[diagnostics.Summary]":
        has_numbers = self.settings.store_draws and jax.tree.leaves(self.draws)
        return [self.summary()] if has_numbers else []

    @property
    def _notes(self) -> list[str]:
        restarts = int(self.warmup.num_restarts)
        note = f"Warm-up moved {restarts} chains out of modes of negligible mass."
        return [note, *self.problems] if restarts else self.problems
