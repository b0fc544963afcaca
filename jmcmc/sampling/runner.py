"""Driving the loop: in one piece under tracing, and in paced calls in an eager run."""

from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, cast_like, is_traced, to_host
from jmcmc.core.trees import leading_size, num_scalars
from jmcmc.sampling import devices, loop
from jmcmc.sampling.checkpoint import Checkpoint
from jmcmc.sampling.engine import Chains, Row
from jmcmc.sampling.job import Job, Plan
from jmcmc.sampling.loop import Phase
from jmcmc.sampling.progress import Pacer
from jmcmc.sampling.storage import Storage, allocate

T = TypeVar("T")

_MIN_STAGGERED_CHAINS = 16
# JAX 0.10 has an older CPU code generator, which compiles in 60% of the time. Its code is as fast
# for small models, but up to 1.7 times slower over many rows of data.
_OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_MOST_SCALARS_OF_A_SMALL_MODEL = 2**13


class Runner:
    """Runs the phases of one call under tracing."""

    def __init__(self, plan: Plan, job: Job, states: PyTree) -> None:
        self._mesh = plan.mesh
        self._storage, self.blank_infos = allocate(plan, job, states)
        engine = job.engine._replace(begin=None)
        is_staggered = engine.steps is not None and self._is_batch(leading_size(states))
        self._loop: loop.Loop = loop.staggered if is_staggered else loop.in_step
        if not is_staggered:
            engine = engine._replace(steps=None)
        self._engine, self._seed = devices.replicate((engine, job.seed), plan.mesh)

    def _is_batch(self, num_chains: int) -> bool:
        """A few chains gain nothing from staggering, unless they are part of a ``vmap``."""
        may_be_mapped = is_traced(self._storage) and not devices.maps_in_turn()
        return may_be_mapped or num_chains >= _MIN_STAGGERED_CHAINS

    def restored(self, chains: Chains, warmup: T) -> tuple[Chains, T]:
        """The chains and the state of warm-up, or those of an earlier try of the same call."""
        return chains, warmup

    def remember(self, chains: Chains, warmup: PyTree) -> None:
        """Called after each window, with what ``restored`` may return to a later try."""

    def window(self, chains: Chains, phase: Phase) -> tuple[Chains, Row]:
        chains, storage = self._whole(chains, Storage(None, self._storage.window), phase)
        return chains, storage.window

    def draws(self, chains: Chains, phase: Phase) -> tuple[Chains, Storage]:
        return self._whole(chains, self._storage._replace(window=None), phase)

    def _whole(self, chains: Chains, storage: Storage, phase: Phase) -> tuple[Chains, Storage]:
        return self._loop(
            self._engine, self._seed, self._placed(chains), storage, _typed(phase), None
        )

    def _placed(self, chains: Chains) -> Chains:
        kernel = devices.replicate(chains.kernel, self._mesh)
        return Chains(kernel, *devices.divide(chains[1:], self._mesh))


class _Snapshot(NamedTuple):
    """What a checkpoint holds. The paths to its leaves are names in the file."""

    chains: Chains
    warmup: PyTree
    time: AnyArray
    """Transitions since warm-up."""
    storage: Storage


def _advance(run: loop.Loop, storage: Storage, before: tuple, after: tuple) -> tuple:
    engine, seed, chains = before
    return run(engine, seed, chains, storage, *after)


_compile = partial(jax.jit, _advance, static_argnums=0, donate_argnums=1)
_advance_large, _advance_small = _compile(), _compile(compiler_options=_OLDER_GENERATOR)


class EagerRunner(Runner):
    """Keeps all stores in every phase, so that one compiled program serves them all."""

    def __init__(
        self, pacer: Pacer, checkpoint: Checkpoint | None, plan: Plan, job: Job, states: PyTree
    ) -> None:
        super().__init__(plan, job, states)
        self._pacer, self._checkpoint, self._time = pacer, checkpoint, 0
        is_small = num_scalars(job.target) <= _MOST_SCALARS_OF_A_SMALL_MODEL
        self._advance = _advance_small if is_small else _advance_large

    def restored(self, chains: Chains, warmup: T) -> tuple[Chains, T]:
        self._warmup = warmup
        if self._checkpoint and (saved := self._checkpoint.load(self._snapshot(chains))):
            chains, self._warmup, self._time = saved.chains, saved.warmup, int(saved.time)
            self._storage = saved.storage._replace(window=self._storage.window)
        return chains, self._warmup

    def remember(self, chains: Chains, warmup: PyTree) -> None:
        self._warmup = warmup
        if self._checkpoint and self._checkpoint.is_due:
            self._checkpoint.save(self._snapshot(chains))

    def window(self, chains: Chains, phase: Phase) -> tuple[Chains, Row]:
        for begin, end in self._pacer.spans("warm-up", 0, int(phase.length)):
            chains = self._span(chains, phase, begin, end)
        # A copy, because the next call takes over this memory.
        return to_host(chains), jax.tree.map(np.array, self._storage.window)

    def draws(self, chains: Chains, phase: Phase) -> tuple[Chains, Storage]:
        length = int(phase.length)
        for begin, end in self._pacer.spans("sampling", self._time, length):
            chains, self._time = self._span(chains, phase, begin, end), end
            if self._checkpoint and (self._checkpoint.is_due or end == length):
                self._checkpoint.save(self._snapshot(chains))
        return jax.device_put((chains, self._storage._replace(window=None)))

    def _span(self, chains: Chains, phase: Phase, begin: int, end: int) -> Chains:
        span = (_typed(phase._replace(length=end)), np.uint32(begin))
        before = (self._engine, self._seed, self._placed(chains))
        chains, self._storage = self._advance(self._loop, self._storage, before, span)
        self._storage.draws.logdensity.block_until_ready()
        return chains

    def _snapshot(self, chains: Chains) -> _Snapshot:
        storage = self._storage._replace(window=None)
        return _Snapshot(chains, self._warmup, np.uint32(self._time), storage)


def _typed(phase: Phase) -> Phase:
    count = np.uint32(0)
    return cast_like(phase, Phase(count, count, None if phase.stride is None else count))
