import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jmcmc
from jmcmc import proposals, support

KEY = jax.random.key(0)
WIDE = proposals.Independent(lambda key: 10 * jax.random.normal(key, (2,)), lambda x: -x @ x / 200)
SMALL = {"kernel": jmcmc.RandomWalk(), "num_particles": 1000}
# The error comes from 16 groups, so errors in its units follow Student's t.
LIMIT = stats.t.isf(1e-4, 15)


def bump(x, centre, width):
    return jnp.sum(jax.scipy.stats.norm.logpdf(x, centre, width))


def bump_evidence(centre, width):
    return 2 * stats.norm.logpdf(centre, 0, np.hypot(10, width))


def assert_evidence(particles, exact):
    assert particles.ok
    assert abs(particles.log_evidence - exact) < LIMIT * particles.log_evidence_stderr


def test_defaults_on_a_conjugate_model_with_support():
    counts = np.array([40, 3, 17])
    prior = proposals.Independent(
        lambda key: {"shares": jax.random.dirichlet(key, jnp.ones(3))}, lambda position: 0.0
    )
    particles = jmcmc.smc(
        KEY,
        lambda position, counts: counts @ jnp.log(position["shares"]),
        prior,
        args=(counts,),
        support={"shares": support.simplex},
    )
    assert_evidence(particles, np.log(2) + special.gammaln(counts + 1).sum() - special.gammaln(63))
    assert particles.log_evidence_stderr < 0.1
    assert particles.betas[-1] == 1
    exact = stats.dirichlet(counts + 1)
    error = abs(particles.draws["shares"].mean(0) - exact.mean())
    # Allowing for duplicates, a quarter of the particles are effective.
    assert (error < 4.5 * np.sqrt(exact.var() / 1000)).all()


def test_the_evidence_is_unbiased_and_its_error_is_calibrated():
    keys, exact = jax.random.split(KEY, 60), bump_evidence(3.0, 0.3)
    runs = [jmcmc.smc(key, bump, WIDE, args=(3.0, 0.3), **SMALL) for key in keys]
    errors, stderrs = np.array(
        [(run.log_evidence - exact, run.log_evidence_stderr) for run in runs]
    ).T
    assert stats.ttest_1samp(np.exp(errors), 1).pvalue > 1e-4
    ratio = np.mean(errors**2) / np.mean(stderrs**2)
    assert stats.f.ppf(1e-4, 60, 900) < ratio < stats.f.isf(1e-4, 60, 900)


def test_far_modes_of_unequal_width_keep_their_weights():
    def loglikelihood(x):
        return jnp.logaddexp(np.log(0.3) + bump(x, 8, 0.3), np.log(0.7) + bump(x, -8, 1))

    # One run's weight has a standard deviation of 0.013, so 0.03 is 4.5 of those of this mean.
    keys = jax.random.split(KEY, 4)
    runs = [jmcmc.smc(key, loglikelihood, WIDE, num_particles=16_000) for key in keys]
    parts = np.log([0.3, 0.7]) + np.array([bump_evidence(8, 0.3), bump_evidence(-8, 1)])
    assert_evidence(runs[0], special.logsumexp(parts))
    weight = np.mean([run.draws[:, 0] > 0 for run in runs])
    assert abs(weight - special.softmax(parts)[0]) < 0.03


def test_a_discrete_state_a_hard_constraint_and_changing_closed_over_data():
    field = np.full(12, 1.0)
    prior = proposals.Independent(lambda key: jax.random.bernoulli(key, shape=(12,)), lambda x: 0.0)
    flip = proposals.Symmetric(
        lambda key, x: x ^ (np.arange(12) == jax.random.randint(key, (), 0, 12))
    )

    def loglikelihood(bits):
        return jnp.where(bits[0], -jnp.inf, bits @ field)

    for strength in (1.0, -2.0):
        field = np.full(12, strength)
        particles = jmcmc.smc(
            KEY, loglikelihood, prior, kernel=jmcmc.Metropolis(flip), num_particles=1001
        )
        assert_evidence(particles, 11 * np.logaddexp(0, strength) - 12 * np.log(2))
        assert particles.draws.shape == (1001, 12)
        assert not particles.draws[:, 0].any()


def test_a_kernel_that_does_not_suit_the_particles_is_refused():
    def run():
        dice = proposals.Independent(lambda key: jax.random.randint(key, (), 0, 6), lambda x: 0.0)
        kernel = jmcmc.Metropolis(proposals.Flip())
        return jmcmc.smc(KEY, lambda x: -1.0 * x, dice, kernel=kernel, num_particles=256)

    with pytest.raises(ValueError, match="one of two values"):
        run()
    traced = jax.jit(run)()
    assert np.isnan(traced.log_evidence)
    assert "cannot start" in traced.problems[0]


def test_under_jit_and_vmap_one_bad_member_spoils_only_itself():
    def run(centre):
        return jmcmc.smc(KEY, bump, WIDE, args=(centre, 0.3), **SMALL)

    batch = jax.jit(jax.vmap(run))(np.array([3.0, np.nan]))
    good, bad = (jax.tree.map(lambda leaf, i=i: leaf[i], batch) for i in range(2))
    assert_evidence(good, bump_evidence(3.0, 0.3))
    assert not bad.ok
    assert np.isnan(bad.log_evidence)
    assert np.isnan(bad.draws).all()
    with pytest.raises(jmcmc.NotDifferentiableError):
        jax.eval_shape(jax.grad(lambda centre: run(centre).log_evidence), 3.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_stages": 2}, "Raise max_stages"),
        ({"max_moves": 1, "ess_fraction": 0.01, "args": (3.0, 1e-3)}, "disagree"),
        ({"prior": proposals.Independent(lambda k: WIDE.draw(k) / 2, WIDE.logdensity)}, "prior's"),
    ],
)
def test_failures_are_reported(options, message):
    with pytest.warns(jmcmc.SamplingWarning, match=message):
        particles = jmcmc.smc(KEY, bump, **{"prior": WIDE, "args": (3.0, 0.3), **SMALL, **options})
    assert not particles.ok
    assert "NOT ok" in repr(particles)


def test_bad_input():
    with pytest.raises(TypeError, match="Independent"):
        jmcmc.smc(KEY, bump, WIDE.logdensity)
    with pytest.raises(TypeError, match="approximate"):
        jmcmc.smc(KEY, bump, WIDE, kernel=jmcmc.RandomScan([jmcmc.MALA(), jmcmc.SGLD()]))
    with pytest.raises(ValueError, match="num_particles"):
        jmcmc.smc(KEY, bump, WIDE, num_particles=10)
    with pytest.raises(ValueError, match="not finite at any draw"):
        jmcmc.smc(KEY, bump, WIDE, args=(np.nan, 0.3), **SMALL)
    with pytest.raises(ValueError, match="outside support"):
        jmcmc.smc(KEY, bump, WIDE, args=(3.0, 0.3), support=support.positive, **SMALL)
