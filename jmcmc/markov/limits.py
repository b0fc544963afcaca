"""Where a chain ends up from a given start, whatever its classes and periods."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jmcmc.core.arrays import any_in_batch, cond, is_traced, spoil
from jmcmc.markov import checks, graph, linear
from jmcmc.markov.chain import Chain, DenseChain, PerState
from jmcmc.markov.equilibrium import (
    class_equilibrium,
    group_by_closed_class,
    group_totals,
    stationary_of,
)
from jmcmc.markov.evolution import evolve
from jmcmc.markov.graph import Classes, Cycles

_SPARSE_STEPS_TO_SETTLE = 4_096


def limiting(P: Any, initial: Any, *, time_average: bool = False) -> Float[Array, " n"]:
    """The limit of ``distribution(P, initial, steps)``; ``initial`` is a state or a distribution.

    A periodic chain that keeps cycling has no limit, and is refused. With ``time_average`` the
    result is the long-run share of time in each state, which always exists.
    """
    chain = checks.read(P, initial=initial)
    initial = checks.read_initial("initial", initial, chain)
    classes = graph.find_classes(chain)
    if classes.has_one_visible_closed_class and not is_traced(initial):
        average = stationary_of(chain)
    else:
        average = _time_average(chain, classes, initial)
        average = average if is_traced(initial) else checks.solved(average, chain)
    if time_average or chain.is_continuous:
        return average
    cycles = graph.find_cycles(chain, classes)
    if not is_traced(cycles) and cycles.period.max() == 1:
        return average

    def comes_to_rest() -> Bool[Array, ""]:
        steps = 2**62 if isinstance(chain, DenseChain) else _SPARSE_STEPS_TO_SETTLE
        late = evolve(*lax.stop_gradient((chain, initial)), steps)
        return _is_at_rest(late, classes, cycles)

    may_cycle = ((cycles.period > 1) & (average > 0)).any()
    is_checked = any_in_batch(may_cycle) if is_traced(may_cycle) else may_cycle
    has_limit = ~may_cycle | cond(is_checked, comes_to_rest, lambda: jnp.bool(True))
    if not is_traced(has_limit) and not has_limit:
        raise ValueError(
            f"P is periodic, with period {cycles.period[np.asarray(average) > 0].max()}, and from "
            "initial its distribution keeps cycling, so there is no limit. Pass "
            "time_average=True for the long-run share of time in each state."
        )
    return spoil(average, has_limit)


@jax.jit
def _time_average(chain: Chain, classes: Classes, initial: PerState) -> PerState:
    mass, solver = class_equilibrium(chain, classes)
    # Stopping on entering a class would do, but the anchors share the factors already made.
    arrivals = linear.occupation(chain, solver, initial, jnp.zeros_like(chain.values))
    shares = group_totals(jnp.where(solver.is_stopped, arrivals, 0), group_by_closed_class(classes))
    return shares * mass


@jax.jit
def _is_at_rest(late: PerState, classes: Classes, cycles: Cycles) -> Bool[Array, ""]:
    """Whether each closed class holds the same mass in every phase of its cycle."""
    periods = jnp.where(classes.is_closed_root, cycles.period, 0)
    slots = (jnp.cumsum(periods) - periods)[classes.root] + cycles.phase
    held = jnp.where(classes.is_closed, late, 0)
    in_phase = group_totals(held, slots)
    excess = jnp.where(
        classes.is_closed, in_phase - group_totals(held, classes.root) / cycles.period, 0
    )
    return abs(excess).max() + (late - held).sum() < 256 * np.finfo(late.dtype).eps
