"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation, Window
from jmcmc.adaptation.gradient import GradientAdaptation
from jmcmc.core import noise
from jmcmc.core.arrays import (
    AnyArray,
    cast_like,
    cond,
    is_staging,
    is_traced,
    namespace,
    replace,
    spoil,
    to_host,
    while_loop,
)
from jmcmc.core.code import is_library_code, split_code
from jmcmc.core.guard import poison_derivative, sensitivity
from jmcmc.core.guarded import Guarded
from jmcmc.core.inputs import as_count, as_key, require_callable
from jmcmc.core.staging import shape_of, stage
from jmcmc.core.status import warn
from jmcmc.core.target import LogDensity, Target, stage_target
from jmcmc.core.trees import take
from jmcmc.kernels.accept import is_nan_density
from jmcmc.kernels.base import Kernel, as_kernel
from jmcmc.kernels.euclidean import as_fraction
from jmcmc.kernels.langevin import SGHMC, SGLD
from jmcmc.kernels.mams import MAMS
from jmcmc.kernels.proposals import Independent
from jmcmc.kernels.requirement import Requirement, all_met
from jmcmc.sampling.engine import call
from jmcmc.sampling.smc_result import REFUSAL, Findings, Particles, failures
from jmcmc.sampling.smc_stage import NUM_GROUPS, NUM_PILOT_GROUPS, Population, Stage, resample
from jmcmc.sampling.starts import initial_positions

_MIN_GROUP_SIZE = 16
_POOL_COUNTER = 1
# An adaptation sees the pilots as one chain, whose rows are too far apart to be correlated.
_PILOT_STRIDE = np.int32(2**16)


def smc(
    key: Array,
    loglikelihood: Callable[..., Any],
    prior: Independent,
    *,
    kernel: Kernel | None = None,
    args: tuple[Any, ...] = (),
    support: PyTree = None,
    num_particles: int = 4000,
    ess_fraction: float = 0.7,
    max_moves: int = 256,
    max_stages: int = 500,
) -> Particles:
    """Carry particles from the prior to the posterior, and estimate the evidence on the way.

    The temperatures, the kernel's settings and the number of moves are chosen as it runs. Like
    ``sample`` it is pure, and a run that fails its checks has ``ok`` false and, if eager, warns.

    Args:
        key: A PRNG key.
        loglikelihood: ``loglikelihood(position, *args)``. Its constants count in the evidence.
        prior: ``jmcmc.proposals.Independent(draw, logdensity)``. Its constants do not.
        kernel: Moves the particles. The default, ``MAMS()``, needs differentiable densities.
        args: Data for ``loglikelihood``.
        support: Constraints, as for ``sample``.
        num_particles: The number of draws. A quarter as many again tune the run.
        ess_fraction: Each rise in temperature leaves this fraction of the particles effective.
        max_moves: The most transitions in one stage.
        max_stages: The most temperatures.

    >>> prior = jmcmc.proposals.Independent(jax.random.normal, lambda x: -x**2 / 2)
    >>> particles = jmcmc.smc(jax.random.key(0), lambda x: -((x - 1) ** 2), prior)
    >>> particles.draws.shape
    (4000,)
    """
    seed = to_host(noise.seed_of(as_key(key)))
    require_callable("loglikelihood", loglikelihood, "loglikelihood(position, *args)")
    if not isinstance(prior, Independent):
        raise TypeError(
            "prior must be jmcmc.proposals.Independent(draw, logdensity), but it is of type "
            f"{type(prior).__name__}."
        )
    kernel = MAMS() if kernel is None else as_kernel(kernel)
    if any(map(_is_approximate, jax.tree.leaves(kernel, is_leaf=_is_approximate))):
        raise TypeError(
            "SGLD and SGHMC are approximate, and would bias the evidence. smc reads all the data "
            "in any case, so pass an exact kernel, such as jmcmc.MALA()."
        )
    num_particles = as_count("num_particles", num_particles, NUM_GROUPS * _MIN_GROUP_SIZE)
    sizes = _Sizes(num_particles, as_count("max_stages", max_stages))
    settings = (
        np.float32(as_fraction("ess_fraction", ess_fraction, exceeds=0)),
        np.uint32(as_count("max_moves", max_moves)),
    )

    count = (NUM_PILOT_GROUPS + NUM_GROUPS) * math.ceil(num_particles / NUM_GROUPS)
    positions = initial_positions(
        seed, lambda key: prior.draw(key), count, None, kernel.default_num_chains
    )
    position = shape_of(positions, leading_axes=1)
    logprior = stage_target(prior.logdensity, position, support=support)
    likelihood = stage_target(loglikelihood, position, args).logdensity
    adaptation = kernel.adaptation(logprior, position)
    kernel = adaptation.prepare(to_host(kernel))
    arrays, code = split_code(kernel)

    dtype = jax.dtypes.canonicalize_dtype(float)
    log_evidence = np.zeros(NUM_PILOT_GROUPS + NUM_GROUPS, dtype)
    population = Population(arrays, positions, np.zeros((), dtype), log_evidence)
    advance: Callable[..., Any] = Stage(logprior, likelihood, code, adaptation, *settings)
    if not is_library_code(kernel):
        # A user's code may read data that has changed since the last call.
        advance = stage(advance, seed, np.uint32(0), population)
    job = _Job(advance, adaptation, logprior, likelihood, seed, population)
    if is_traced(job) or is_staging():
        findings, ok = _compiled_run(sizes, jax.lax.stop_gradient(job))
    else:
        findings, ok = jax.device_put(_run(sizes, job))
    token = sensitivity(job)
    particles = Particles(Guarded(poison_derivative(findings, token, REFUSAL), token, REFUSAL), ok)
    if not is_traced(findings, ok) and not ok:
        warn(particles.problems, stacklevel=2)
    return particles


def _is_approximate(node: Any) -> bool:
    return isinstance(node, SGLD | SGHMC)


class _Sizes(NamedTuple):
    num_particles: int
    max_stages: int


class _Job(NamedTuple):
    advance: Callable[..., Any]
    adaptation: Adaptation
    prior: Target
    loglikelihood: LogDensity
    seed: noise.Seed
    population: Population


class _Progress(NamedTuple):
    population: Population
    index: AnyArray
    is_finished: AnyArray
    betas: AnyArray
    num_moves: AnyArray
    prior_drift: AnyArray
    logdensity_size: AnyArray
    suits_kernel: AnyArray


@np.errstate(all="ignore")
def _run(sizes: _Sizes, job: _Job) -> tuple[Findings, AnyArray]:
    """In an eager run the stages are compiled, and the tuning between them runs in NumPy."""
    is_valid, num_nan = _validate(job)
    xp = namespace(is_valid)

    def run_stage(old: _Progress) -> _Progress:
        population, report = to_host(call(job.advance, job.seed, old.index, old.population))
        observations = jax.tree.map(lambda leaf: leaf[None], report.observations)
        num_pilots = NUM_PILOT_GROUPS * math.ceil(sizes.num_particles / NUM_GROUPS)
        window = Window(observations, xp.ones((1, num_pilots), bool), _PILOT_STRIDE)
        kernel = _tuned(to_host(job.adaptation), population.kernel, window, old.index == 0)
        new = _Progress(
            population._replace(kernel=kernel),
            index=old.index + 1,
            is_finished=old.population.beta >= 1,
            betas=xp.where(
                np.arange(sizes.max_stages) + 1 >= old.index, population.beta, old.betas
            ),
            num_moves=old.num_moves + report.num_moves,
            prior_drift=xp.where(old.index == 1, report.drift, old.prior_drift),
            logdensity_size=report.logdensity_size,
            suits_kernel=old.suits_kernel & _require(report.requirements),
        )
        return to_host(cast_like(new, old))

    def is_running(progress: _Progress) -> AnyArray:
        has_room = (progress.index <= sizes.max_stages) | (progress.population.beta >= 1)
        return ~progress.is_finished & has_room

    zero = to_host(job.population.beta)
    betas = xp.zeros(sizes.max_stages, zero.dtype)
    first = _Progress(
        job.population, np.uint32(0), ~is_valid, betas, np.int32(0), zero, zero, np.True_
    )
    last = while_loop(is_running, run_stage, to_host(first))
    draws, log_evidence, stderr = to_host(_pool(job.seed, last.population, sizes.num_particles))
    is_finished = last.is_finished & is_valid
    is_usable = is_finished & last.suits_kernel
    if is_traced(is_usable) or not is_usable:
        draws, log_evidence, stderr = spoil((draws, log_evidence, stderr), is_usable)
    findings = Findings(
        draws,
        log_evidence,
        stderr,
        betas=last.betas,
        num_moves=last.num_moves,
        prior_drift=last.prior_drift,
        logdensity_size=last.logdensity_size,
        num_nan=num_nan,
        is_finished=is_finished,
        suits_kernel=last.suits_kernel,
    )
    return findings, ~xp.stack(list(failures(findings).values())).any()


_compiled_run = jax.jit(_run, static_argnums=0)


def _tuned(adaptation: Adaptation, kernel: Any, window: Window, is_first: AnyArray) -> Any:
    kernel = adaptation.update(kernel, window).kernel
    if not isinstance(adaptation, GradientAdaptation):
        return kernel

    def restarted() -> Any:
        """An update keeps the step's old length, which at first may be tiny beside the prior."""
        unit_step = replace(kernel, log_step_size=0 * kernel.log_step_size)
        return adaptation.update(unit_step, window).kernel

    return cond(is_first, restarted, lambda: kernel)


def _validate(job: _Job) -> tuple[AnyArray, AnyArray]:
    """Whether the run can start, and how many of the first likelihoods are NaN."""
    counts = to_host(_count_faults(job.prior, job.loglikelihood, job.population.positions))
    num_outside, num_likely, num_nan = counts
    if not is_traced(counts) and num_outside:
        raise ValueError(
            f"{num_outside} of the prior's draws are outside support, or have a prior logdensity "
            "that is not finite. Check that draw, logdensity and support agree."
        )
    if not is_traced(counts) and not num_likely:
        raise ValueError(
            "The log likelihood is not finite at any draw from the prior. Check the data for NaN, "
            "and narrow the prior or raise num_particles."
        )
    return (num_outside == 0) & (num_likely > 0), num_nan


def _require(requirements: list[Requirement]) -> AnyArray:
    """Whether all are met. Raises if it can be seen that one is not."""
    if is_traced(requirements):
        return all_met(requirements)
    for requirement in requirements:
        if not requirement.is_met.all():
            raise ValueError(
                f"Each stage starts the kernel at the particles. {requirement.message}"
            )
    return np.True_


@jax.jit
def _count_faults(prior: Target, loglikelihood: LogDensity, positions: PyTree) -> tuple[Array, ...]:
    logprior, values = jax.vmap(prior)(positions), jax.vmap(loglikelihood)(positions)
    return (~jnp.isfinite(logprior)).sum(), jnp.isfinite(values).sum(), is_nan_density(values).sum()


@partial(jax.jit, static_argnums=2)
def _pool(seed: noise.Seed, population: Population, count: int) -> tuple[PyTree, Array, Array]:
    """Equally weighted draws from all groups but the pilots, the log evidence, and its error."""
    logs = population.log_evidence[NUM_PILOT_GROUPS:]
    group_size = math.ceil(count / NUM_GROUPS)
    uniform = noise.uniform(noise.threefry(seed, _POOL_COUNTER, 0), logs.dtype)
    chosen = resample(uniform, jnp.repeat(logs, group_size), count) + NUM_PILOT_GROUPS * group_size
    ratios = jnp.exp(logs - logs.max())
    stderr = ratios.std(ddof=1) / (math.sqrt(NUM_GROUPS) * ratios.mean())
    draws = take(population.positions, chosen)
    return draws, logs.max() + jnp.log(ratios.mean()), stderr
