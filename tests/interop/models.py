"""NumPyro models of the usual kinds, on simulated data. No two share the name of a site."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam


def hierarchy(y):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    with numpyro.plate("group", y.shape[1]):
        with numpyro.handlers.reparam(config={"effect": LocScaleReparam(0)}):
            effect = numpyro.sample("effect", dist.Normal(mean, spread))
        with numpyro.plate("member", y.shape[0]):
            numpyro.sample("score", dist.Normal(effect, 3), obs=y)


def logistic_regression(x, y):
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([x.shape[1]]).to_event(1))
    numpyro.deterministic("odds", jnp.exp(slopes[0]))
    numpyro.sample("label", dist.Bernoulli(logits=x @ slopes), obs=y)


def mixture(y):
    weights = numpyro.sample("weights", dist.Dirichlet(np.full(2, 2.0)))
    centres = numpyro.sample("centres", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("prior", -jnp.sum(centres**2) / 8)
    parts = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(centres, 1))
    numpyro.sample("point", parts, obs=y)


def state_space(y):
    memory = numpyro.sample("memory", dist.Uniform(-1, 1))

    def step(before, observed):
        state = numpyro.sample("state", dist.Normal(memory * before, 1))
        numpyro.sample("reading", dist.Normal(state, 0.5), obs=observed)
        return state, None

    scan(step, 0.0, y)


def partial_pooling(trials, successes):
    """The rates have a bound that is itself unknown."""
    ceiling = numpyro.sample("ceiling", dist.Beta(2, 2))
    with numpyro.plate("player", len(trials)):
        rate = numpyro.sample("rate", dist.Uniform(0, ceiling))
        numpyro.sample("successes", dist.Binomial(trials, rate), obs=successes)


_rng = np.random.default_rng(0)
_x = _rng.normal(size=(60, 2))
DATA = {
    hierarchy: (_rng.normal(size=5) + _rng.normal(1, 3, (3, 5)),),
    logistic_regression: (_x, _x @ [1, -1] > _rng.logistic(size=60)),
    mixture: (_rng.normal(np.repeat([-2, 2], [15, 30])),),
    state_space: (_rng.normal(size=8).cumsum(),),
    partial_pooling: (np.full(8, 10), _rng.binomial(10, _rng.uniform(0, 0.6, 8))),
}
