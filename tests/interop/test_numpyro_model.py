import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS
from scipy import stats

import jmcmc
from jmcmc import diagnostics
from tests.interop import models

KEY = jax.random.key(0)
Z = 5  # Each of some 150 comparisons fails by chance once in a million.


def assert_same_mean(draws, others):
    error = np.hypot(diagnostics.mcse(draws), diagnostics.mcse(others))
    assert np.all(abs(draws.mean((0, 1)) - others.mean((0, 1))) <= Z * error)


def assert_mean(draws, exact):
    draws = np.asarray(draws, float)
    assert np.all(abs(draws.mean((0, 1)) - exact) <= Z * diagnostics.mcse(draws) + 1e-6)


@pytest.fixture(scope="module")
def reference():
    """NumPyro's NUTS on all the models at once: they are independent, and it compiles only once."""

    def together():
        for model, data in models.DATA.items():
            model(*data)

    run = MCMC(NUTS(together), num_warmup=500, num_samples=3000, progress_bar=False)
    return jax.device_get(jax.jit(lambda: run.run(KEY) or run.get_samples(group_by_chain=True))())


@pytest.mark.parametrize(
    ("model", "sites"),
    [
        (models.hierarchy, "mean spread effect effect_decentered"),
        (models.logistic_regression, "slopes odds"),
        (models.mixture, "weights centres"),
        (models.state_space, "memory state"),
        (models.partial_pooling, "ceiling rate"),
    ],
)
def test_posteriors_match_numpyros(model, sites, reference):
    samples = jmcmc.from_numpyro(model, *models.DATA[model]).sample(KEY)
    assert samples.ok and set(samples.draws) == set(sites.split())
    for name, draws in jax.device_get(samples.draws).items():
        centre = reference[name].mean((0, 1))
        assert_same_mean(draws, reference[name])
        assert_same_mean(abs(draws - centre), abs(reference[name] - centre))


def test_the_three_fields_sample_matrices_and_moving_bounds():
    def prior():
        numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
        numpyro.sample("covariance", dist.Wishart(6.0, scale_tril=np.eye(2)))
        numpyro.sample("contrast", dist.ZeroSumNormal(1.0, (3,)))
        numpyro.sample("below", dist.Uniform(0, numpyro.sample("top", dist.Gamma(20.0, 10.0))))

    target = jmcmc.from_numpyro(prior)
    draws = jmcmc.sample(
        KEY, target.logdensity, target.initial_position, support=target.support, num_draws=3000
    ).draws
    draws = jax.device_get(draws)
    assert_mean(draws["factor"][..., 1, 0] ** 2, 1 / 5)
    assert_mean(draws["covariance"], 6 * np.eye(2))
    assert_mean(draws["contrast"] ** 2, 2 / 3)
    assert_mean(draws["below"], 1)
    assert_mean(draws["top"], 2)


def test_only_the_bounds_that_are_fixed_become_supports():
    def step(before, _):
        numpyro.sample("fixed", dist.Uniform(-1, 1))
        return numpyro.sample("chained", dist.Uniform(before, 9)), None

    def model():
        count = numpyro.sample("count", dist.Binomial(4, 0.5))
        numpyro.sample("above", dist.TruncatedNormal(low=count + 0.5))
        scan(step, 0.0, None, length=2)

    with numpyro.validation_enabled(False):
        target = jmcmc.from_numpyro(model)
        density, start = jax.jit(target.logdensity), jax.device_get(target.initial_position)
        assert np.isfinite(density(start))
        assert density(start | {"chained": start["chained"][::-1]}) == -np.inf
    bounds = {name: (np.max(s.lower), np.max(s.upper)) for name, s in target.support.items()}
    assert bounds == {
        "count": (0, 4),
        "above": (-np.inf, np.inf),
        "fixed": (-1, 1),
        "chained": (-np.inf, 9),
    }
    with pytest.raises(TypeError, match=r"\['count'\] are discrete"):
        target.sample(KEY)


def test_a_discrete_site_beside_a_moving_bound_is_sampled_by_gibbs():
    def model():
        top = numpyro.sample("top", dist.Beta(2, 2))
        coin = numpyro.sample("coin", dist.Bernoulli(numpyro.sample("bias", dist.Uniform(0, top))))
        numpyro.deterministic("faces", {"heads": coin, "tails": 1 - coin})

    flip = jmcmc.Metropolis(jmcmc.proposals.Flip())
    kernel = jmcmc.Gibbs([(("top", "bias (unconstrained)"), jmcmc.MAMS()), ("coin", flip)])
    draws = jmcmc.from_numpyro(model).sample(KEY, kernel=kernel, num_draws=2000).draws
    assert_mean(draws["bias"], 1 / 4)
    assert_mean(draws["faces"]["tails"], 3 / 4)


def test_a_start_is_found_where_the_centre_has_no_density():
    def model():
        top = numpyro.sample("top", dist.ImproperUniform(constraints.positive, (), ()))
        numpyro.sample("y", dist.Uniform(0, top), obs=jnp.float32([1, 4]))
        numpyro.factor("prior", -top)

    target = jmcmc.from_numpyro(model)
    start = target.initial_position
    assert start["top"] > 4
    (name, terms), *others = jax.jit(target.log_likelihood)(start).items()
    assert name == "y" and not others
    np.testing.assert_allclose(terms, stats.uniform.logpdf([1, 4], 0, start["top"]), rtol=1e-5)
    with pytest.raises(ValueError, match="'top' is missing"):
        target.logdensity({})


def test_a_target_can_be_built_from_traced_data():
    def model(top):
        numpyro.sample("x", dist.Uniform(0, top))

    def upper_and_start(top):
        target = jmcmc.from_numpyro(model, top=top)
        return jnp.stack([target.support["x"].upper, target.initial_position["x"]])

    np.testing.assert_allclose(jax.jit(jax.jacfwd(upper_and_start))(3.0), [1, 0.5])


def test_models_that_cannot_be_sampled_are_refused():
    def subsampled():
        with numpyro.plate("rows", 10, subsample_size=2):
            numpyro.sample("x", dist.Normal())

    with pytest.raises(NotImplementedError, match="'rows' subsamples"):
        jmcmc.from_numpyro(subsampled)
    with pytest.raises(ValueError, match="no latent sites"):
        jmcmc.from_numpyro(lambda: numpyro.sample("y", dist.Normal(), obs=1.0))
    with pytest.raises(TypeError, match="must be a function"):
        jmcmc.from_numpyro(KEY, subsampled)


@pytest.mark.parametrize("container", [list, pd.Series])
def test_data_that_numpyro_cannot_take_gets_a_remedy(container):
    def indexed(groups):
        numpyro.factor("fit", numpyro.sample("effect", dist.Normal().expand([2]))[groups])

    with pytest.raises((TypeError, IndexError), match=r"numpy\.asarray"):
        jmcmc.from_numpyro(indexed, container([0, 1]))

    def model(x):
        numpyro.sample("y", dist.Normal(x * numpyro.sample("slope", dist.Normal())), obs=x)

    with pytest.raises(TypeError, match=r"numpy\.asarray"):
        jmcmc.from_numpyro(model, container([1.0, 2.0]))
