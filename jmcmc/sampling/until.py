"""Sampling until the draws are precise enough."""

import math
import numbers
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jmcmc import diagnostics
from jmcmc.core.arrays import is_traced, to_host
from jmcmc.core.inputs import as_count
from jmcmc.core.status import SamplingWarning
from jmcmc.kernels.requirement import Requirement
from jmcmc.sampling import checks, devices, health
from jmcmc.sampling.meshes import with_automatic_axes
from jmcmc.sampling.run import judge
from jmcmc.sampling.sample import checked, resume, sample
from jmcmc.sampling.samples import Outcome, Samples

_MAX_GROWTH = 4


@with_automatic_axes
def sample_until(
    key: Array,
    logdensity: Callable[..., Any],
    initial_position: Any,
    *,
    min_ess: float | None = None,
    max_mcse: float | None = None,
    max_draws: int = 100_000,
    num_draws: int = 1000,
    checkpoint: str | os.PathLike | None = None,
    **sample_options: Any,
) -> Samples:
    """Run ``sample``, and add draws until every scalar is precise enough and the checks pass.

    The length of the result depends on the draws, so this cannot run under ``jit`` or ``vmap``.

    Args:
        key, logdensity, initial_position, sample_options: As for ``sample``.
        min_ess: The least bulk effective sample size.
        max_mcse: The largest Monte Carlo standard error of a mean.
        max_draws: Of each chain. A run that stops here short of its goal has ``ok`` false.
        num_draws: Draws are added so many at a time.
        checkpoint: As for ``sample``. Each addition has its own file, with a number appended.

    >>> samples = jmcmc.sample_until(jax.random.key(0), lambda x: -x**2 / 2, 0.0, max_mcse=0.01)
    """
    goals = [goal for goal in (min_ess, max_mcse) if goal is not None]
    if not goals or not all(isinstance(goal, numbers.Real) and goal > 0 for goal in goals):
        raise ValueError("Give min_ess, max_mcse or both, as positive numbers.")
    if not sample_options.get("store_draws", True):
        raise ValueError("sample_until measures stored draws, so store_draws must be true.")
    max_draws = as_count("max_draws", max_draws)
    num_draws = min(as_count("num_draws", num_draws), max_draws)
    shared = {name: sample_options[name] for name in ("args", "progress") if name in sample_options}

    with warnings.catch_warnings(action="ignore", category=SamplingWarning):
        sample_options.update(num_draws=num_draws, checkpoint=checkpoint)
        samples, total = sample(key, logdensity, initial_position, **sample_options), num_draws
        if is_traced(samples):
            raise TypeError("sample_until cannot run under jit, vmap or grad. Use sample there.")
        while total < max_draws:
            growth = _shortfall(samples.draws, min_ess, max_mcse)
            if checks.needs_more_draws(samples.guarded.contents.health):
                growth = max(growth, 2)
            if growth <= 1:
                break
            growth = min(growth, _MAX_GROWTH)
            # Joining the parts holds two copies.
            needed = 2 * growth * devices.num_bytes(samples.guarded.contents.draws)
            devices.require_memory(math.ceil(needed), None)
            parts, wanted = [samples], min(total * growth, max_draws)
            while total < wanted:
                count, path = (
                    min(num_draws, max_draws - total),
                    checkpoint and f"{checkpoint}.{total}",
                )
                parts.append(
                    resume(logdensity, parts[-1], num_draws=count, checkpoint=path, **shared)
                )
                total += count
            samples = _joined(parts)

    outcome = samples.guarded.contents
    if total == max_draws and (growth := _shortfall(samples.draws, min_ess, max_mcse)) > 1:
        message = f"The goal needs about {growth:.2g} times as many draws as max_draws allows."
        outcome = _judged(outcome, outcome.health.requiring(Requirement(np.False_, message)))
    return checked(outcome, samples.settings, samples.guarded.token)


def _shortfall(draws: PyTree, min_ess: float | None, max_mcse: float | None) -> float:
    """How many times as many draws the goal needs. Constant scalars need none."""
    draws, ratios = to_host(draws), []
    if min_ess is not None:
        ratios += [min_ess / ess for ess in jax.tree.leaves(diagnostics.ess(draws))]
    if max_mcse is not None:
        ratios += [(mcse / max_mcse) ** 2 for mcse in jax.tree.leaves(diagnostics.mcse(draws))]
    known = [ratio for leaf in ratios for ratio in np.ravel(leaf) if not np.isnan(ratio)]
    return float(max(known, default=np.inf))


def _joined(parts: list[Samples]) -> Samples:
    last, outcomes = parts[-1], [part.guarded.contents for part in parts]
    rows = to_host([outcome.draws for outcome in outcomes])
    draws = jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *rows)
    findings = judge(draws, outcomes[-1].bookmark, is_position=last.settings.recorder() is None)
    findings = findings._replace(requirements=outcomes[-1].health.requirements)
    joined = _judged(outcomes[-1]._replace(draws=jax.device_put(draws)), findings)
    return Samples(last.guarded.holding(joined), last.settings)


def _judged(outcome: Outcome, findings: health.Health) -> Outcome:
    return outcome._replace(health=findings, ok=jax.device_put(checks.is_healthy(findings)))
