"""Warm-up: windows of transitions, between which the kernel retunes itself."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation import restart
from jmcmc.adaptation.base import Adaptation, Schedule, Window
from jmcmc.core.arrays import AnyArray, cast_like, cond, namespace, while_loop
from jmcmc.core.trees import leading_size, num_scalars, take
from jmcmc.sampling.engine import FIRST_TRANSITION_COUNTER, Chains, Row
from jmcmc.sampling.health import MANY_CHAINS
from jmcmc.sampling.loop import Phase
from jmcmc.sampling.runner import Runner

_MAX_REPEATS = 16
_FIRST_GAIN = 0.25
_LEAST_GAIN = 0.1


class WarmupReport(NamedTuple):
    """What warm-up did."""

    num_transitions: AnyArray = np.int32(0)
    """Of each chain."""
    num_restarts: AnyArray = np.int32(0)
    """Times that a chain was moved out of a mode of negligible mass."""
    transitions_per_draw: AnyArray = np.int32(1)
    """Multiplied by ``thin``, this is the distance between draws."""


class _Next(NamedTuple):
    """The next window. Warm-up ends when its length is zero."""

    length: AnyArray
    is_closing: AnyArray
    num_repeats: AnyArray


class _Progress(NamedTuple):
    report: WarmupReport
    next: _Next
    landmark: PyTree
    """For many chains, their positions before the latest window that retuned."""


def warm_up(
    runner: Runner,
    chains: Chains,
    adaptation: Adaptation | None,
    num_warmup: int | None,
    is_valid: AnyArray,
) -> tuple[Chains, WarmupReport, PyTree]:
    """Run for ``num_warmup`` transitions, or with ``None`` for as long as the kernel needs.

    Returns the chains, a report, and the landmark that the checks need for many chains.
    """
    positions = chains.states.position
    num_chains, size = leading_size(positions), num_scalars(positions, leading_axes=1)

    def landmark_of(chains: Chains) -> PyTree:
        return chains.states.position if num_chains >= MANY_CHAINS else None

    if adaptation is None:
        return runner.restored(chains, None)[0], WarmupReport(), landmark_of(chains)
    xp, schedule = namespace(is_valid), adaptation.schedule(num_chains)

    def run_window(carry: tuple[Chains, _Progress]) -> tuple[Chains, _Progress]:
        before, progress = carry
        report, current, landmark = progress
        stride = xp.maximum(-(-current.length // schedule.rows), 1)
        counter = FIRST_TRANSITION_COUNTER + report.num_transitions
        least_gain = xp.where(current.is_closing, 0, _LEAST_GAIN)
        chains, rows = runner.window(
            before, Phase(counter, current.length, stride, _FIRST_GAIN, least_gain)
        )
        is_filled = xp.arange(schedule.rows) * stride < current.length
        window = Window(rows.values, xp.broadcast_to(is_filled, rows.logdensity.shape), stride)
        report = report._replace(num_transitions=report.num_transitions + current.length)

        def close() -> tuple[Chains, _Progress]:
            spacing = adaptation.transitions_per_draw(chains.kernel, window)
            closed = (report._replace(transitions_per_draw=spacing), current._replace(length=0))
            return chains, _Progress(*cast_like(closed, progress[:2]), landmark)

        def retune() -> tuple[Chains, _Progress]:
            retuned, num_restarts, is_settled, is_lost = _retune(
                adaptation, chains, rows, window, size
            )
            counted = report._replace(num_restarts=report.num_restarts + num_restarts)
            upcoming = _after(current, schedule, is_settled, is_lost, num_warmup is None)
            upcoming = _within_budget(upcoming, schedule, num_warmup, report.num_transitions)
            typed = cast_like((counted, upcoming), progress[:2])
            return retuned, _Progress(*typed, landmark_of(before))

        carry = cond(current.is_closing, close, retune)
        runner.remember(*carry)
        return carry

    first = _Next(np.int32(schedule.first), np.False_, np.int32(0))
    first = cast_like(_within_budget(first, schedule, num_warmup, np.int32(0)), first)
    first = first._replace(length=first.length * is_valid)
    start = runner.restored(chains, _Progress(WarmupReport(), first, landmark_of(chains)))
    chains, progress = while_loop(lambda carry: carry[1].next.length > 0, run_window, start)
    return chains, progress.report, progress.landmark


def _retune(
    adaptation: Adaptation, chains: Chains, rows: Row, window: Window, size: int
) -> tuple[Chains, AnyArray, AnyArray, AnyArray]:
    """New chains, how many were restarted, and whether the kernel is settled, or lost."""
    xp = namespace(window)
    early, late = (half.mean(rows.logdensity, axis=1) for half in window.halves())
    states, is_dropped = chains.states, xp.zeros(len(late), bool)
    log_volume = adaptation.log_volume(chains.kernel, window) if len(late) > 1 else None
    if log_volume is not None:
        is_dropped = restart.is_negligible(late, log_volume, size)
        states = cond(
            is_dropped.any(),
            lambda: take(chains.states, restart.donors(is_dropped)),
            lambda: chains.states,
        )
        window = window.within(~is_dropped[:, None])
    update = adaptation.update(chains.kernel, window)
    # In equilibrium the log density wanders by about √(size / 2).
    drift = xp.where(is_dropped, 0, late - early).sum() / (~is_dropped).sum()
    is_lost = update.is_lost | is_dropped.any() | ~(abs(drift) < 2 + math.sqrt(size))
    retuned = Chains(cast_like(update.kernel, chains.kernel), states, chains.infos)
    return retuned, is_dropped.sum(), update.is_settled, is_lost


def _after(
    current: _Next, schedule: Schedule, is_settled: AnyArray, is_lost: AnyArray, may_close: bool
) -> _Next:
    xp = namespace(current, is_settled, is_lost)
    is_repeated = is_lost & (current.num_repeats < _MAX_REPEATS)
    is_enough = is_settled & (current.length >= schedule.shortest_last)
    is_closing = may_close & ~is_repeated & (is_enough | (current.length >= schedule.longest))
    # Some targets look lost in any short window, so repeats lengthen too, but slowly.
    is_kept = is_repeated & ((current.num_repeats % 4 < 3) | (current.length >= schedule.longest))
    length = xp.where(is_kept, current.length, 2 * current.length)
    return _Next(
        xp.where(is_closing, schedule.closing, length),
        is_closing,
        current.num_repeats + is_repeated,
    )


def _within_budget(
    upcoming: _Next, schedule: Schedule, num_warmup: int | None, spent: AnyArray
) -> _Next:
    """Stretch the last window, and close, so that warm-up takes exactly ``num_warmup``."""
    if num_warmup is None:
        return upcoming
    xp = namespace(upcoming, spent)
    available = num_warmup - spent - min(schedule.closing, num_warmup // 2)
    length = xp.where(available < 3 * upcoming.length, available, upcoming.length)
    is_closing = available <= 0
    return _Next(xp.where(is_closing, num_warmup - spent, length), is_closing, upcoming.num_repeats)
