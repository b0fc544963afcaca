import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import cauchy, norm

import jmcmc
from jmcmc import NUTS, Conditional, Gibbs, Metropolis, ParallelTempering, RandomWalk, Sitewise
from jmcmc.adaptation.modes import Modes
from jmcmc.kernels.hop import hop
from jmcmc.kernels.proposals import Flip, Step
from tests.invariance import assert_invariant
from tests.kernels import finite, mixed

KEY = jax.random.key(0)
BETAS = np.array([1, 0.75, 0.5])


def from_exact_replicas(kernel, draw_hot):
    """An ``init`` whose hot replicas are exact draws too."""

    def init(key, target, position):
        hot = jax.vmap(draw_hot)(jax.random.split(key, len(BETAS) - 1), BETAS[1:])
        replicas = jax.tree.map(lambda cold, hot: jnp.concatenate([cold[None], hot]), position, hot)
        return kernel.init(key, target, position)._replace(replicas=replicas)

    return init


def draw_mixed(key, beta):
    keys = jax.random.split(key, 3)
    bits = jax.random.bernoulli(keys[0], jax.nn.sigmoid(beta * mixed.LOG_ODDS))
    # By inversion, which is far cheaper than jax.random.gamma.
    grid = np.geomspace(1e-6, 80, 4096)
    rate = jnp.interp(jax.random.uniform(keys[1]), jax.scipy.special.gammainc(3 * beta, grid), grid)
    x = bits * mixed.EFFECTS + jax.random.normal(keys[2], (2,)) / jnp.sqrt(rate)
    return {"bits": bits, "rate": rate / beta, "x": x}


@pytest.mark.parametrize(
    "blocks",
    [
        [("bits", Metropolis(Flip())), (("rate", "x"), NUTS(0.5, max_depth=3))],
        [
            ("bits", mixed.FLIP_WITH_CHANGE),
            ("bits", Sitewise(Flip(), mixed.bit_terms)),
            ("rate", Conditional(mixed.draw_rate)),
        ],
    ],
    ids=["NUTS and flips", "kernels that never read the density"],
)
def test_tempered_gibbs_is_invariant(blocks):
    kernel = ParallelTempering(Gibbs([*blocks, ("x", RandomWalk())]), inverse_temperatures=BETAS)
    init = from_exact_replicas(kernel, draw_mixed)
    options = {"support": mixed.SUPPORT, "init": init, "num_chains": 20_000}
    run = assert_invariant(kernel, mixed.logdensity, mixed.draw, **options)
    assert run.info.swap_probability.mean() > 0.3


def test_a_reference_is_invariant():
    kernel = ParallelTempering(
        RandomWalk(), inverse_temperatures=BETAS, reference=lambda x: -((x - 3) ** 2) / 2
    )
    init = from_exact_replicas(kernel, lambda key, beta: 3 - 3 * beta + jax.random.normal(key))
    assert_invariant(kernel, lambda x: -(x**2) / 2, lambda rng, n: rng.normal(size=n), init=init)


def test_hops_between_misjudged_modes_are_invariant():
    modes = Modes(
        jnp.array([[0.0, 1], [1, 0.5], [1.5, 1], [9, 9]]),
        jnp.log(jnp.array([[1, 0.3], [0.5, 1], [0.2, 0.4], [9, 9]])),
        jnp.array([True, True, True, False]),
    )

    class Hop(RandomWalk):
        def step(self, key, logdensity, state):
            position, _ = hop(1 - jax.random.uniform(key, (2,)), modes, logdensity, state)
            return self.refresh(logdensity, state, position), None

    assert_invariant(
        Hop(),
        lambda x: jnp.sum(2 * jnp.log(x) - x),
        lambda rng, n: rng.gamma(3, size=(n, 2)),
        support=jmcmc.support.positive,
    )


def two_modes(x, width):
    narrow, wide = norm.logpdf(x, -10, width).sum(), norm.logpdf(x, 10, 1).sum()
    return logsumexp(jnp.stack([narrow + np.log(0.3), wide + np.log(0.7)]))


def assert_weights(samples):
    is_narrow = np.mean(samples.draws, 2) < 0
    finite.assert_mean(is_narrow, 0.3)
    assert 3.5 * jmcmc.diagnostics.mcse(is_narrow.astype(float)) < 0.03
    assert abs(is_narrow.mean() - 0.3) < 0.03


@pytest.mark.parametrize("start", [-10.0, 10.0], ids=["from the narrow one", "from the wide one"])
def test_weights_of_unequal_modes(start):
    options = {"kernel": ParallelTempering(), "args": (0.2,), "num_draws": 1200}
    assert_weights(jmcmc.sample(KEY, two_modes, np.full(2, start), **options))


def test_hops_leave_a_mode_that_heat_cannot():
    # When hot, the narrow mode holds 1e-4 of the mass.
    kernel = ParallelTempering(RandomWalk())

    @jax.jit
    def run(key):
        return jmcmc.sample(
            key, two_modes, np.full(4, -10.0), kernel=kernel, args=(0.1,), num_draws=2000
        )

    samples = run(KEY)
    assert samples.ok and samples.info.has_hopped.any()
    assert_weights(samples)


def test_hops_move_the_continuous_blocks_of_gibbs():
    def logdensity(at):
        x = jnp.concatenate([at["a"], at["b"]])
        return two_modes(x, 0.1) + jax.nn.log_sigmoid((2 * at["bit"] - 1) * jnp.sign(x[0]))

    blocks = [("a", RandomWalk()), ("bit", Metropolis(Flip((0, 1)))), ("b", RandomWalk())]
    start = {"a": np.full(2, -10.0), "b": np.full(2, -10.0), "bit": 0.0}
    samples = jmcmc.sample(KEY, logdensity, start, kernel=ParallelTempering(Gibbs(blocks)))
    assert samples.info.has_hopped.any() and set(np.unique(samples.draws["bit"])) == {0, 1}
    finite.assert_mean(np.mean(samples.draws["a"], 2) < 0, 0.3)


@pytest.mark.parametrize("is_positive", [False, True], ids=["heavy tails", "positive"])
def test_targets_whose_powers_drift_away(is_positive):
    def logdensity(x):
        y = jnp.log(x) if is_positive else x / 8
        parts = (norm if is_positive else cauchy).logpdf(y, np.array([-3, 3]), np.array([0.1, 0.5]))
        return logsumexp(parts + np.log([0.3, 0.7])) - is_positive * y

    support = jmcmc.support.positive if is_positive else None
    kernel = ParallelTempering(RandomWalk())
    samples = jmcmc.sample(KEY, logdensity, 20.0, kernel=kernel, support=support)
    tails = np.arctan([0.1 / 3, 0.5 / 3]) / np.pi * (not is_positive)
    finite.assert_mean(samples.draws < int(is_positive), 0.3 + tails @ [-0.3, 0.7])


def magnet(spins):
    """Its two phases have odds of e to 1, across a barrier of 12."""
    return spins.sum() ** 2 / 12 + spins.mean() / 2


def test_the_ladder_evens_out_and_the_run_resumes():
    kernel = ParallelTempering(Metropolis(Flip((-1, 1))), 6)
    samples = jmcmc.sample(KEY, magnet, -np.ones(12), kernel=kernel)
    states = finite.every_state((-1, 1), (12,), np.float32)
    weights = np.exp(finite.log_weights(magnet, states))
    exact = weights @ states.mean(1) / weights.sum()
    more = jmcmc.resume(magnet, samples)
    again = jmcmc.sample(KEY, magnet, -np.ones(12), kernel=samples.kernel, num_warmup=0, thin=30)
    for run in (samples, more, again):
        finite.assert_mean(np.mean(run.draws, 2), exact)
        assert np.all(run.info.is_swapping)

    betas, swaps = (
        samples.kernel.inverse_temperatures,
        np.mean(samples.info.swap_probability, (0, 1)),
    )
    assert betas[0] == 1 and (np.diff(betas) < 0).all() and np.ptp(swaps) < 0.25
    trips = np.concatenate([samples.info.num_round_trips, more.info.num_round_trips], 1)
    assert (np.diff(trips) >= 0).all() and trips[:, -1].min() > 1000


def test_free_swaps_make_a_round_trip_in_every_second_transition():
    kernel = ParallelTempering(Metropolis(Step()), 5)
    samples = jmcmc.sample(
        KEY, lambda x: 0.0, 0, kernel=kernel, support=jmcmc.support.interval(0, 1), num_warmup=0
    )
    assert (np.diff(np.asarray(samples.info.num_round_trips)[:, 21::2]) == 1).all()


def test_a_ladder_that_nothing_crosses_is_flagged():
    kernel = ParallelTempering(Metropolis(Flip(), 5), inverse_temperatures=[1, 0])
    with pytest.warns(jmcmc.SamplingWarning, match="not travelling"):
        jmcmc.sample(KEY, lambda x: -2.0 * x.sum(), np.zeros(100, bool), kernel=kernel, num_draws=9)


@pytest.mark.parametrize(
    ("block", "reference", "message"),
    [
        (("rate", Conditional(lambda key, at: at["rate"])), None, "inverse_temperature"),
        (("bits", Sitewise(Flip(), mixed.bit_terms)), lambda at: -at["rate"], "reference"),
    ],
)
def test_a_kernel_that_cannot_see_its_target_is_refused(block, reference, message):
    blocks = [block, ("bits", Metropolis(Flip())), (("rate", "x"), RandomWalk())]
    kernel = ParallelTempering(Gibbs(blocks), 2, reference=reference)
    with pytest.raises(TypeError, match=message):
        jmcmc.sample(KEY, mixed.logdensity, mixed.START, kernel=kernel, num_warmup=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ParallelTempering(num_temperatures=1), ValueError, "at least 2"),
        (lambda: ParallelTempering(inverse_temperatures=[1, 2, 4]), ValueError, "falls from 1"),
        (lambda: ParallelTempering(NUTS(), 3, inverse_temperatures=[1, 0]), ValueError, "entries"),
        (lambda: ParallelTempering(reference=0.0), TypeError, "must be a function"),
        (lambda: ParallelTempering(Flip()), TypeError, "Wrap a proposal"),
        (lambda: ParallelTempering().inverse_temperatures, ValueError, "samples.kernel"),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()
