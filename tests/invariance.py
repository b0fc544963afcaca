"""Does a kernel leave its target invariant?

Many independent chains start at exact draws and take a few steps. If the kernel is right, then for
any set of positions a chain is as likely to have entered it as to have left it, reversible or not.
Given the number that crossed, the number that entered is therefore binomial with probability 1/2.
That exact test is made on tails of every scalar and of the log density, with Bonferroni's bound,
so a right kernel fails with probability at most ``false_failure_rate``, whatever the seed.

    run = assert_invariant(kernel, lambda x: -x @ x / 2, lambda rng, n: rng.normal(size=(n, 3)))
    run.info.is_accepted.mean()
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import bdtr

from jmcmc.core.inputs import as_array_tree
from jmcmc.core.staging import shape_of
from jmcmc.core.target import stage_target

TAIL_PROBABILITIES = (0.003, 0.03, 0.12, 0.3, 0.5)


class Run(NamedTuple):
    """Chains before and after their steps, as NumPy arrays, and the verdict on them."""

    before: Any
    after: Any
    info: Any
    """What ``step`` returned, with leading axes (chains, steps)."""
    p_value: float
    problems: list[str]
    """Empty if the kernel passed."""


def assert_invariant(kernel, logdensity, draw, **options):
    """Fail unless the kernel passes ``check_invariance``, whose result this returns."""
    run = check_invariance(kernel, logdensity, draw, **options)
    assert not run.problems, "\n".join(run.problems)
    return run


def check_invariance(
    kernel,
    logdensity,
    draw,
    *,
    support=None,
    args=(),
    statistics=None,
    init=None,
    num_chains=50_000,
    num_steps=5,
    min_moved=0.1,
    false_failure_rate=1e-4,
    seed=0,
):
    """Run the chains and judge them.

    Args:
        kernel: Anything with ``init`` and ``step``, whose states have a ``position``.
        logdensity, support, args: As for ``sample``.
        draw: ``draw(rng, n)`` gives n exact, independent draws from a NumPy generator: a pytree
            like the position, with a leading axis. Dtypes are kept as far as JAX keeps them.
        statistics: Maps one position to a pytree of further quantities to test.
        init: Replaces ``kernel.init``, for a state with other parts, such as tempered replicas,
            that must start at exact draws too. It gets (key, target, position).
        min_moved: The fraction of chains that must have moved. Unless it is 0, every scalar that
            varies under the target must also have changed in some chain.
    """
    rng = np.random.default_rng(seed)
    before, reference = (as_array_tree("draw", draw(rng, num_chains)) for _ in range(2))
    target = stage_target(logdensity, shape_of(before, 1), args, support)

    def run_chain(key_data, position):
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        state = (init or kernel.init)(keys[0], target, position)
        state, info = jax.lax.scan(lambda old, key: kernel.step(key, target, old), state, keys[1:])
        return state.position, info

    @jax.jit
    @jax.vmap
    def measure(position):
        return {"logdensity": target(position), "statistics": statistics and statistics(position)}

    key_data = rng.integers(2**32, size=(num_chains, num_steps + 1, 2), dtype=np.uint32)
    after, info = jax.device_get(jax.jit(jax.vmap(run_chain))(key_data, before))
    assert shape_of(after) == shape_of(before), "The position changed its shapes or dtypes."
    start, end, exact = (
        _scalars({"position": positions, **measure(positions)})
        for positions in (before, after, reference)
    )
    assert np.isfinite(start["logdensity"]).all(), "Some exact draws have no finite density."

    p_value, finding = _least_balanced(start, end, exact)
    problems = [f"Not invariant: {finding}"] if p_value < false_failure_rate else []
    if not np.isfinite(end["logdensity"]).all():
        problems.append("Some chains ended where the density is not finite.")
    if min_moved:
        problems += _stillness(start, end, min_moved)
    return Run(jax.device_get(before), after, info, p_value, problems)


def _scalars(trees):
    """One named vector over chains for each scalar."""
    scalars = {}
    for name, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(jax.device_get(tree)):
            leaf = leaf if leaf.dtype.kind == "f" else leaf.astype(np.float64)
            for index in np.ndindex(leaf.shape[1:]):
                label = name + jax.tree_util.keystr(path) + (str(list(index)) if index else "")
                scalars[label] = np.ascontiguousarray(leaf[:, *index])
    return scalars


def _rounding(values):
    """Keeps a scalar that is constant, but for rounding, from seeming to move."""
    return 16 * np.finfo(values.dtype).eps * np.abs(values)


def _events(scalars, ordered):
    """Sets of positions, fixed by independent draws, and which chains are in each."""
    neighbour = None
    for name, values in scalars.items():
        for probability in TAIL_PROBABILITIES:
            rank = int(probability * len(values))
            low, high = ordered[name][rank], ordered[name][-1 - rank]
            is_low, is_high = values < low - _rounding(low), values > high + _rounding(high)
            yield f"{name} < {low:.4g}", is_low
            yield f"{name} > {high:.4g}", is_high
            yield f"{name} outside [{low:.4g}, {high:.4g}]", is_low | is_high
        if neighbour:
            yield f"{name} and {neighbour[0]} on one side of their medians", is_high == neighbour[1]
        neighbour = name, is_high


def _least_balanced(start, end, exact):
    """The least p-value, adjusted for the number of tests, and what it found."""
    ordered = {name: np.sort(values) for name, values in exact.items()}
    tests = []
    pairs = zip(_events(start, ordered), _events(end, ordered), strict=True)
    for (event, was_inside), (_, is_inside) in pairs:
        entered = np.count_nonzero(is_inside & ~was_inside)
        left = np.count_nonzero(was_inside & ~is_inside)
        p_value = 2 * bdtr(min(entered, left), entered + left, 0.5)
        tests.append((p_value, f"{entered} chains entered {event}, and {left} left"))
    p_value, finding = min(tests)
    p_value = min(1.0, p_value * len(tests))
    return p_value, f"{finding} (p = {p_value:.2g})."


def _stillness(start, end, min_moved):
    has_changed = {
        name: np.abs(end[name] - values) > _rounding(values)
        for name, values in start.items()
        if name.startswith("position") and np.ptp(values) > _rounding(values[0])
    }
    moved = np.mean(np.any(list(has_changed.values()), axis=0))
    if moved < min_moved:
        return [f"Frozen: only {moved:.1%} of the chains moved."]
    frozen = [name for name, changes in has_changed.items() if not changes.any()]
    return [f"Frozen: no chain changed {', '.join(frozen)}."] if frozen else []
