"""Driving the loop: in one piece under tracing, and in paced calls in an eager run."""

import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import cast_like, to_host
from jmcmc.core.noise import Seed
from jmcmc.sampling.engine import QUICK_COMPILATION, Chains, Engine, Row
from jmcmc.sampling.loop import Phase, Storage, advance, allocate, row_shapes
from jmcmc.sampling.progress import Pacer

_COUNTER_LIMIT = 2**32
_advance_eagerly = jax.jit(advance, donate_argnames="storage", compiler_options=QUICK_COMPILATION)


class Runner:
    """Runs the phases of one call. ``pacer`` is ``None`` under tracing.

    An eager run keeps both stores in every phase, so that one compiled program serves them all.
    """

    def __init__(
        self,
        engine: Engine,
        seed: Seed,
        kernel: PyTree,
        states: PyTree,
        *,
        num_draws: int,
        window_rows: int,
        pacer: Pacer | None,
    ) -> None:
        self._engine, self._seed, self._pacer = engine._replace(begin=None), seed, pacer
        shapes = row_shapes(self._engine, kernel, states, seed)
        self._storage = Storage(
            allocate(shapes.draws, num_draws, like=seed),
            allocate(shapes.window, window_rows, like=seed) if window_rows else None,
        )
        self.initial = Chains(kernel, states, allocate(shapes.draws.infos, None, like=seed))

    def window(self, chains: Chains, phase: Phase) -> tuple[Chains, Row]:
        if self._pacer is None:
            chains, storage = self._whole(chains, self._storage._replace(draws=None), phase)
            return chains, storage.window
        chains = self._paced("warm-up", chains, phase)
        # A copy, because the next call takes over this memory.
        return to_host(chains), jax.tree.map(np.array, self._storage.window)

    def draws(self, chains: Chains, phase: Phase) -> tuple[Chains, Row]:
        if self._pacer is None:
            chains, storage = self._whole(chains, self._storage._replace(window=None), phase)
            return chains, storage.draws
        chains = self._paced("sampling", chains, phase)
        return chains, self._storage.draws

    def _whole(self, chains: Chains, storage: Storage, phase: Phase) -> tuple[Chains, Storage]:
        return advance(self._engine, self._seed, chains, storage, _typed(phase), None)

    def _paced(self, name: str, chains: Chains, phase: Phase) -> Chains:
        assert self._pacer is not None
        if int(phase.counter) + int(phase.length) >= _COUNTER_LIMIT:
            raise ValueError(
                f"A chain can take at most {_COUNTER_LIMIT:,} transitions from one key. Lower "
                "thin or num_draws, or start a new run from the last positions."
            )
        typed = _typed(phase)

        def run(begin: int, end: int) -> None:
            nonlocal chains
            part = typed._replace(length=np.uint32(end))
            chains, self._storage = _advance_eagerly(
                self._engine, self._seed, chains, self._storage, part, np.uint32(begin)
            )
            self._storage.draws.logdensity.block_until_ready()

        self._pacer.run(name, int(phase.length), run)
        return chains


def _typed(phase: Phase) -> Phase:
    count = np.uint32(0)
    return cast_like(phase, Phase(count, count, None if phase.stride is None else count))
