"""A run from start to checks, written once for eager and for traced calls.

Under tracing it is one compiled program. Eagerly, only the start and the loop are compiled, and the
small computations between them run in NumPy, which halves the time of a first call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.core.arrays import (
    AnyArray,
    is_floating,
    is_staging,
    is_traced,
    namespace,
    select,
    spoil,
    to_host,
)
from jmcmc.core.noise import Seed
from jmcmc.core.target import Target
from jmcmc.sampling import checks
from jmcmc.sampling.engine import FIRST_TRANSITION_COUNTER, Chains, Engine, Started, call
from jmcmc.sampling.loop import Phase
from jmcmc.sampling.progress import Pacer
from jmcmc.sampling.runner import Runner
from jmcmc.sampling.samples import Bookmark, Outcome
from jmcmc.sampling.starts import explain_invalid
from jmcmc.sampling.warmup import WarmupReport, warm_up


class Lengths(NamedTuple):
    num_draws: int
    num_warmup: int | None = 0
    thin: int = 1


class Job(NamedTuple):
    """What every run needs. ``kernel`` is its arrays, and ``adaptation`` is None without warm-up."""

    engine: Engine
    target: Target
    adaptation: Adaptation | None
    kernel: PyTree
    seed: Seed


def execute(
    run: Callable[..., Outcome], lengths: Lengths, progress: bool | None, *inputs: PyTree
) -> Outcome:
    """``run(lengths, pacer, *inputs)``, with derivatives stopped."""
    if is_traced(inputs) or is_staging():
        return _compiled(run, lengths, *jax.lax.stop_gradient(inputs))
    with Pacer(progress) as pacer, np.errstate(all="ignore"):
        outcome = run(lengths, pacer, *inputs)
    return outcome._replace(ok=jax.device_put(outcome.ok))


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(run: Callable[..., Outcome], lengths: Lengths, *inputs: PyTree) -> Outcome:
    with np.errstate(all="ignore"):
        return run(lengths, None, *inputs)


def run_from_positions(
    lengths: Lengths, pacer: Pacer | None, job: Job, positions: PyTree
) -> Outcome:
    def init(positions: PyTree) -> Started:
        return to_host(call(job.engine.begin, job.kernel, job.seed, positions))

    started = init(positions)
    is_valid = _validate(job, started, positions)
    kernel, states, adaptation = to_host((job.kernel, started.states, job.adaptation))
    if adaptation is None:
        runner = _runner(lengths, pacer, job, kernel, states)
        chains, report = runner.initial, WarmupReport()
    else:
        kernel, states = adaptation.start(kernel, states, lambda positions: init(positions).states)
        runner = _runner(lengths, pacer, job, kernel, states)
        schedule = adaptation.schedule(len(started.is_valid))
        chains, report = warm_up(runner, adaptation, schedule, lengths.num_warmup, is_valid)
    stride = None
    if adaptation is not None or lengths.thin > 1:
        stride = report.transitions_per_draw.astype(np.uint32) * np.uint32(lengths.thin)
    counter = report.num_transitions.astype(np.uint32) + np.uint32(FIRST_TRANSITION_COUNTER)
    bookmark = Bookmark(job.seed, counter, stride)
    return _draw(lengths, job, runner, chains, bookmark, report, is_valid)


def run_from_outcome(lengths: Lengths, pacer: Pacer | None, job: Job, earlier: Outcome) -> Outcome:
    """``earlier.draws`` holds only the last log density."""
    started = to_host(call(job.engine.begin, job.kernel, earlier.states))
    is_valid = _validate(job, started, earlier.states.position)
    # Refreshing rounds differently, so only an untouched state continues the unbroken run.
    before = to_host(earlier.draws.logdensity)
    rounding = 0.01 + 16 * jnp.finfo(before.dtype).eps * abs(before)
    is_same_target = (abs(started.logdensity - before) <= rounding).all()
    states = select(is_same_target, to_host(earlier.states), started.states)
    runner = _runner(lengths, pacer, job, job.kernel, states)
    return _draw(
        lengths, job, runner, runner.initial, to_host(earlier.bookmark), earlier.warmup, is_valid
    )


def _validate(job: Job, started: Started, positions: PyTree) -> AnyArray:
    is_valid = started.is_valid.all()
    if not is_traced(is_valid) and not is_valid:
        raise ValueError(explain_invalid(started, positions, job.target))
    for leaf in filter(is_floating, jax.tree.leaves(to_host(job.kernel))):
        is_valid &= ~namespace(leaf).isnan(leaf).any()
    if not is_traced(is_valid) and not is_valid:
        raise ValueError(
            "The kernel has a NaN parameter. If it was tuned, lower the learning rate."
        )
    return is_valid


def _runner(lengths: Lengths, pacer: Pacer | None, job: Job, kernel: PyTree, states: Any) -> Runner:
    num_chains = len(jax.tree.leaves(states)[0])
    window_rows = 0 if job.adaptation is None else job.adaptation.schedule(num_chains).rows
    return Runner(
        job.engine,
        job.seed,
        kernel,
        states,
        num_draws=lengths.num_draws,
        window_rows=window_rows,
        pacer=pacer,
    )


def _draw(
    lengths: Lengths,
    job: Job,
    runner: Runner,
    chains: Chains,
    bookmark: Bookmark,
    report: WarmupReport,
    is_valid: AnyArray,
) -> Outcome:
    stride = 1 if bookmark.stride is None else bookmark.stride
    is_eager = not is_traced(is_valid)
    length = lengths.num_draws * (int(stride) if is_eager else stride * is_valid.astype(np.uint32))
    chains, draws = runner.draws(chains, Phase(bookmark.counter, length, bookmark.stride))
    states = chains.states
    if not is_eager:
        draws, states = spoil((draws, states), is_valid)
    health = checks.examine(to_host(draws), is_position=job.engine.record is None)
    ok = is_valid & checks.is_healthy(health, *draws.logdensity.shape)
    bookmark = bookmark._replace(counter=bookmark.counter + length)
    return Outcome(draws, chains.kernel, states, bookmark, report, health, ok)
