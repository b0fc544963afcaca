from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import MALA, MAMS, Conditional, Gibbs, Metropolis, RandomScan, RandomWalk, Sitewise
from jmcmc.kernels.proposals import Flip, Resample, Symmetric
from tests.invariance import assert_invariant, check_invariance
from tests.kernels import finite, mixed

KEY = jax.random.key(0)
FLIP = Metropolis(Flip())


@pytest.mark.parametrize(
    "kernel",
    [
        Gibbs([("bits", Sitewise(Flip(), mixed.bit_terms)), (("rate", "x"), MAMS(0.4, 2))]),
        Gibbs(
            [
                ("rate", Conditional(mixed.draw_rate)),
                (["bits", "x"], Gibbs({"bits": mixed.FLIP_WITH_CHANGE, "x": MALA(0.5)})),
            ]
        ),
        RandomScan(
            [("bits", FLIP), (("x", "rate"), RandomWalk(0.7)), ("x", RandomWalk())], [1, 2, 3]
        ),
    ],
    ids=["Gibbs", "nested", "RandomScan"],
)
def test_invariance(kernel):
    assert_invariant(kernel, mixed.logdensity, mixed.draw, support=mixed.SUPPORT)


def test_a_stale_density_would_be_noticed():
    class Forgetful(RandomWalk):
        def refresh(self, logdensity, state, position):
            return state

    kernel = Gibbs([("bits", FLIP), (("rate", "x"), Forgetful())])
    run = check_invariance(kernel, mixed.logdensity, mixed.draw, support=mixed.SUPPORT)
    assert "Not invariant" in run.problems[0]


def test_a_kernel_without_refresh_gets_new_random_numbers():
    class State(NamedTuple):
        position: jax.Array
        momentum: jax.Array

    class Rotation:
        def init(self, key, logdensity, position):
            return State(position, jax.random.normal(key))

        def step(self, key, logdensity, state):
            return State(*(np.array([[0.6, 0.8], [-0.8, 0.6]]) @ jnp.stack(state))), None

    assert_invariant(Gibbs([Rotation()]), lambda x: -(x**2) / 2, lambda rng, n: rng.normal(size=n))


@pytest.mark.parametrize("composite", [Gibbs, RandomScan])
def test_a_repeated_run_with_nuts_compiles_nothing(composite, caplog):
    def run(shift):
        kernel = composite([("x", jmcmc.NUTS()), ("y", RandomWalk())])
        logdensity = lambda at, shift: -(jnp.sum(at["x"] ** 2) + (at["y"] - shift) ** 2) / 2  # noqa: E731
        start = {"x": np.zeros(6), "y": 0.0}
        return jmcmc.sample(KEY, logdensity, start, kernel=kernel, args=(shift,), thin=8)

    run(1.0)
    with jax.log_compiles():
        samples = run(5.0)
    assert "Compiling" not in caplog.text
    finite.assert_mean(samples.draws["y"], 5)


@pytest.mark.parametrize("fault", [np.nan, -1.0])
def test_a_rare_invalid_draw_fails_the_run(fault):
    def draw(key, at):
        value = jax.random.exponential(key)
        return jnp.where(value > 6, fault, value)

    kernel = Conditional(draw)
    with pytest.warns(jmcmc.SamplingWarning, match="Conditional's draw"):
        samples = jmcmc.sample(
            KEY, lambda x: -x, 1.0, kernel=kernel, support=jmcmc.support.positive
        )
    assert not samples.ok and np.min(samples.draws) > 0


def test_a_random_scan_keeps_its_weights():
    states = finite.every_state(range(3), ())
    forwards = Metropolis(Symmetric(lambda key, x: 2 - x))
    kernel = RandomScan([forwards, Metropolis(Resample(3))], weights=np.array([1, 3]))
    draw = finite.exact_draws(lambda x: 0.5 * x, states)
    run = assert_invariant(kernel, lambda x: 0.5 * x, draw, num_steps=1)
    offered = np.eye(3)[::-1] / 4 + (1 - np.eye(3)) * 3 / 8
    finite.assert_transitions(run, states, jmcmc.markov.metropolis(0.5 * states, offered))
    assert run.info.chosen.mean() == pytest.approx(0.75, abs=4.5 * (3 / 16 / 50_000) ** 0.5)


def test_each_block_tunes_itself_and_the_run_resumes():
    def logdensity(at):
        return mixed.logdensity(at) - ((at["far"] - 3e3) / 100) ** 2 / 2

    kernel = Gibbs([("bits", FLIP), (("rate", "x"), MAMS()), ("far", RandomWalk())])
    start = mixed.START | {"far": 0.0}
    samples = jmcmc.sample(KEY, logdensity, start, kernel=kernel, support=mixed.SUPPORT, thin=4)
    assert samples.kernel.kernels[0].num_moves == 2
    for run in (samples, jmcmc.resume(logdensity, samples)):
        mixed.assert_follows(run.draws)
        finite.assert_mean((np.asarray(run.draws["far"]) - 3e3) ** 2, 100**2)


@pytest.mark.parametrize("offset", [0, 1e4], ids=["good start", "far start"])
def test_placeholder_labels_neither_spoil_a_start_nor_hold_it_back(offset):
    centres = np.array([-8.0, 0, 8])
    points = np.repeat(centres, 10)

    def logdensity(at):
        misfit = jnp.sum((points - at["means"][at["labels"]]) ** 2)
        return -(misfit + jnp.sum((at["means"] / 10) ** 2) + (100 * at["other"]) ** 2) / 2

    start = {"labels": np.zeros(30, int), "means": centres, "other": offset + 0.0}
    kernel = Gibbs([("labels", Metropolis(Resample(3), 301)), ("means", MAMS()), ("other", MAMS())])
    draws = jmcmc.sample(KEY, logdensity, start, kernel=kernel).draws
    finite.assert_mean(draws["means"], centres / 1.001)
    finite.assert_mean((100 * np.asarray(draws["other"])) ** 2, 1)


def test_the_gradient_of_an_expectation_under_jit():
    kernel = Gibbs([("bits", FLIP), (("rate", "x"), RandomWalk())])

    def mean(key, tilt):
        return jmcmc.expectation(
            key,
            lambda at: at["bits"].sum(),
            lambda at: mixed.logdensity(at) + tilt * at["bits"].sum(),
            mixed.START,
            kernel=kernel,
            support=mixed.SUPPORT,
            thin=20,
        ).value

    slopes = jax.jit(jax.vmap(jax.grad(mean, 1), (0, None)))(jax.random.split(KEY, 16), 0.0)
    slopes, exact = np.asarray(slopes, float), (mixed.CHANCES * (1 - mixed.CHANCES)).sum()
    assert np.mean(slopes) == pytest.approx(exact, abs=5 * np.std(slopes, ddof=1) / 4)


class Pair(NamedTuple):
    first: float
    second: float


@pytest.mark.parametrize(
    ("position", "names", "draw"),
    [
        ({"a": 1.0, "b": 2.0}, "a", lambda key, at: at["b"]),
        ({"a": 1.0, "b": 2.0}, "a", lambda key, at: {"a": at["b"]}),
        ({"a": 1.0, "b": 2.0}, "a", lambda key, at: at | {"a": at["b"] + 0}),
        ({"a": 1.0, "b": 3.0}, ("b", "a"), lambda key, at: (at["a"], 2)),
        (Pair(1.0, 2.0), "first", lambda key, at: at._replace(first=2)),
        ((1.0, 2.0), 0, lambda key, at: at[1]),
    ],
    ids=["value", "by name", "whole position", "in order", "named tuple", "index"],
)
def test_forms_of_a_conditional_draw(position, names, draw):
    kernel = Gibbs([(names, Conditional(draw)), Conditional(lambda key, at: at)])

    @jax.jit
    def step(key):
        return kernel.step(key, lambda at: 0.0, kernel.init(key, lambda at: 0.0, position))

    assert jax.tree.leaves(step(KEY)[0].position)[0] == 2


@pytest.mark.parametrize(
    ("blocks", "error", "message"),
    [
        ([("x", MALA())], ValueError, r"no kernel for \['bits', 'rate'\]"),
        ([("y", MALA()), FLIP], ValueError, r"names \['y'\].*\['bits', 'rate', 'x'\]"),
        ([(("bits", "rate", "x"), MALA())], TypeError, r"\['bits'\] has dtype"),
        (
            [("bits", FLIP), ("x", MALA()), ("rate", Conditional(lambda key, at: {"x": 1.0}))],
            ValueError,
            r"\['rate'\] alone",
        ),
        ([("x", Conditional(lambda key, at: 1.0)), FLIP], ValueError, r"shape \(\), but it has"),
        ([("bits", Conditional(lambda key, at: at["x"])), FLIP], TypeError, "dtype float32"),
    ],
)
def test_blocks_that_do_not_fit(blocks, error, message):
    with pytest.raises(error, match=message):
        jmcmc.sample(KEY, mixed.logdensity, mixed.START, kernel=Gibbs(blocks), num_warmup=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Gibbs([]), TypeError, "must be a list"),
        (lambda: Gibbs([(MALA(), "x")]), TypeError, r"pair \(names, kernel\)"),
        (lambda: Gibbs([("x", Flip())]), TypeError, "Wrap a proposal"),
        (lambda: Gibbs([("x", jmcmc.ParallelTempering())]), TypeError, "Put it outside"),
        (
            lambda: Gibbs([jmcmc.Transport(jmcmc.ParallelTempering(), jmcmc.CouplingFlow(KEY, 2))]),
            TypeError,
            "Put it outside",
        ),
        (lambda: RandomScan([FLIP, FLIP], [1]), ValueError, "each of 2 kernels"),
        (lambda: RandomScan([FLIP, FLIP], [1, -1]), ValueError, "weights"),
        (lambda: RandomScan([jmcmc.Ensemble()]), TypeError, "Use Gibbs"),
        (lambda: Conditional(None), TypeError, "draw must be a function"),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()
