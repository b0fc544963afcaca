"""A run from start to checks, written once for eager and for traced calls.

Under tracing it is one compiled program. Eagerly, only the start and the loop are compiled, and the
small computations between them run in NumPy, which halves the time of a first call.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.sharding import Mesh
from jaxtyping import PyTree

from jmcmc.core.arrays import (
    AnyArray,
    is_floating,
    is_staging,
    is_traced,
    namespace,
    select,
    spoil,
    to_host,
    without_derivative,
)
from jmcmc.sampling import checks, devices, health, meshes
from jmcmc.sampling.checkpoint import Checkpoint
from jmcmc.sampling.engine import FIRST_TRANSITION_COUNTER, Chains, Engine, Row, Started, call
from jmcmc.sampling.holes import has_no_holes
from jmcmc.sampling.job import Job, Plan
from jmcmc.sampling.loop import Phase
from jmcmc.sampling.progress import Pacer
from jmcmc.sampling.runner import EagerRunner, Runner
from jmcmc.sampling.samples import Bookmark, Outcome
from jmcmc.sampling.starts import explain_invalid
from jmcmc.sampling.warmup import WarmupReport, warm_up

MakeRunner = Callable[[Plan, Job, PyTree], Runner]
Run = Callable[[Plan, MakeRunner, Job, PyTree], Outcome]

_MAX_COUNTER = np.uint32(2**32 - 1)
# From here on, improving the starts in NumPy would take longer than compiling that.
_MIN_CHAINS_FOR_COMPILED_START = 512


def execute(
    run: Run,
    plan: Plan,
    job: Job,
    start: PyTree,
    progress: bool | None,
    checkpoint: Callable[[], Checkpoint] | None,
) -> Outcome:
    """``run``, with derivatives stopped."""
    # Only staging has revealed the arrays that closures hold.
    if meshes.explicit_mesh_in(job):
        with meshes.advice_on_closures(True):
            return execute(run, plan, meshes.loosened(job), start, progress, checkpoint)
    # Under an eager grad this leaves concrete values, which take the eager path.
    job, start = without_derivative((job, start))
    is_distributed = meshes.spans_processes(plan.mesh)
    if is_traced(job, start) or is_staging() or is_distributed:
        if checkpoint is not None:
            raise ValueError(
                "checkpoint needs an eager call in one process: a compiled run cannot write files."
            )
        meshes.require_unchecked_variance((job, start))
        if is_distributed and not is_staging():
            meshes.require_same_in_all_processes((job, start))
        return _compiled(run, plan, job, start)
    # Inside an eager grad or vmap, each call to compiled code would take JAX's slow path.
    with jax.core.eval_context(), Pacer(progress) as pacer, np.errstate(all="ignore"):
        outcome = run(plan, partial(EagerRunner, pacer, checkpoint and checkpoint()), job, start)
    return outcome._replace(ok=jax.device_put(outcome.ok))


@jax.jit(static_argnums=(0, 1))
def _compiled(run: Run, plan: Plan, job: Job, start: PyTree) -> Outcome:
    whole = partial(run, plan, Runner)
    with np.errstate(all="ignore"):
        outcome = (sequential_vmap(whole) if devices.maps_in_turn() else whole)(job, start)
    # A process can read only what its own devices hold.
    return devices.replicate(outcome, plan.mesh) if meshes.spans_processes(plan.mesh) else outcome


def run_from_positions(plan: Plan, make_runner: MakeRunner, job: Job, positions: PyTree) -> Outcome:
    started = _begin(plan.mesh, job, positions)
    is_valid, num_chains = _validate(job, started, positions), len(started.is_valid)
    runner = make_runner(plan, job, started.states)
    kernel, states = to_host(job.kernel), started.states
    if job.adaptation is not None:
        is_large = num_chains >= _MIN_CHAINS_FOR_COMPILED_START
        kernel, states = to_host((_compiled_start if is_large else _start)(plan.mesh, job, states))
    chains = Chains(kernel, states, runner.blank_infos)
    chains, report, landmark = warm_up(
        runner, chains, to_host(job.adaptation), plan.num_warmup, is_valid
    )
    stride = None
    if job.adaptation is not None or plan.thin > 1:
        spacing = report.transitions_per_draw.astype(np.uint32)
        # A stride that would overflow stays large enough to be refused.
        thin = namespace(spacing).minimum(np.uint32(min(plan.thin, 2**31)), _MAX_COUNTER // spacing)
        stride = spacing * thin
    counter = report.num_transitions.astype(np.uint32) + np.uint32(FIRST_TRANSITION_COUNTER)
    if landmark is not None:
        landmark = _recorded(job.engine._replace(begin=None), landmark)
    bookmark = Bookmark(job.seed, counter, stride, landmark)
    return _draw(plan, job, runner, chains, bookmark, report, is_valid)


def _begin(mesh: Mesh | None, job: Job, positions: PyTree) -> Started:
    return to_host(call(job.engine.begin, job.kernel, job.seed, devices.divide(positions, mesh)))


def _start(mesh: Mesh | None, job: Job, states: PyTree) -> tuple[PyTree, PyTree]:
    kernel, adaptation = to_host((job.kernel, job.adaptation))
    assert adaptation is not None
    return adaptation.start(kernel, states, lambda positions: _begin(mesh, job, positions).states)


_compiled_start = jax.jit(_start, static_argnums=0)
_recorded = jax.jit(Engine.recorded)


def run_from_outcome(plan: Plan, make_runner: MakeRunner, job: Job, earlier: Outcome) -> Outcome:
    """``earlier.draws`` holds only the last log density."""
    started = to_host(call(job.engine.begin, job.kernel, earlier.states))
    is_valid = _validate(job, started, earlier.states.position)
    # Refreshing rounds differently, so only an untouched state continues the unbroken run.
    before = to_host(earlier.draws.logdensity)
    rounding = 0.01 + 16 * jnp.finfo(before.dtype).eps * abs(before)
    is_same_target = (abs(started.logdensity - before) <= rounding).all()
    states = select(is_same_target, to_host(earlier.states), started.states)
    runner = make_runner(plan, job, states)
    chains, _ = runner.restored(Chains(job.kernel, states, runner.blank_infos), None)
    return _draw(plan, job, runner, chains, to_host(earlier.bookmark), earlier.warmup, is_valid)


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


def _draw(
    plan: Plan,
    job: Job,
    runner: Runner,
    chains: Chains,
    bookmark: Bookmark,
    report: WarmupReport,
    is_valid: AnyArray,
) -> Outcome:
    stride = np.uint32(1) if bookmark.stride is None else bookmark.stride
    is_eager, num_draws = not is_traced(is_valid), np.uint32(min(plan.num_draws, 2**32 - 1))
    is_valid &= (_MAX_COUNTER - bookmark.counter) // stride > num_draws
    if is_eager and not is_valid:
        raise ValueError(
            f"A chain can take at most {_MAX_COUNTER:,} transitions from one key. Lower "
            "thin or num_draws, or start a new run from the last positions."
        )
    length = num_draws * stride * is_valid.astype(np.uint32)
    chains, storage = runner.draws(chains, Phase(bookmark.counter, length, bookmark.stride))
    draws, moments, states = storage.draws, storage.stream and storage.stream.moments, chains.states
    if not is_eager:
        draws, moments, states = spoil((draws, moments, states), is_valid)
    is_position = job.engine.record is None
    visited = draws.values if is_position else jax.tree.map(_as_one_draw, states.position)
    findings = judge(draws, bookmark, is_position)
    findings = findings.requiring(has_no_holes(job.target, visited, draws.infos))
    ok = is_valid & checks.is_healthy(findings)
    bookmark = bookmark._replace(counter=bookmark.counter + length)
    return Outcome(draws, moments, chains.kernel, states, bookmark, report, findings, ok)


def _as_one_draw(leaf: AnyArray) -> AnyArray:
    return to_host(leaf)[:, None]


def judge(draws: Row, bookmark: Bookmark, is_position: bool) -> health.Health:
    spacing = 1 if bookmark.stride is None else bookmark.stride
    return health.examine(draws, bookmark.landmark, is_position, spacing)
