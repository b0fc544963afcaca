"""A network learns how far to step at each place in a funnel, where no one step size will do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jmcmc

VARIANCE = 4.0


def funnel(x):
    return norm.logpdf(x[0], 0, VARIANCE**0.5) + norm.logpdf(x[1], 0, jnp.exp(x[0]))


class Steps(eqx.Module):
    """Gaussian steps, whose sizes depend on the position."""

    network: eqx.nn.MLP

    def __init__(self, key):
        self.network = eqx.nn.MLP(2, 2, 16, 1, key=key)

    def scales(self, position):
        return jnp.exp(self.network(jnp.arcsinh(position)))

    def draw(self, key, position):
        return position + self.scales(position) * jax.random.normal(key, position.shape)

    def logdensity(self, proposed, *, given):
        return norm.logpdf(proposed, given, self.scales(given)).sum()


def main(num_steps=3000, num_draws=4000):
    network_key, tune_key, sample_key = jax.random.split(jax.random.key(0), 3)
    steps = Steps(network_key)
    kernels = {
        "Fixed steps": jmcmc.RandomWalk(np.ones(2)),
        "Learned steps": jmcmc.Metropolis(jmcmc.proposals.Asymmetric(steps.draw, steps.logdensity)),
    }
    results = []
    for name, kernel in kernels.items():
        tuned, history = jmcmc.tune(tune_key, kernel, funnel, np.zeros(2), num_steps=num_steps)
        options = {"chain_axis": 0, "num_warmup": 0, "num_draws": num_draws, "thin": 4}
        samples = jmcmc.sample(sample_key, funnel, history.positions, kernel=tuned, **options)
        squares = np.asarray(samples.draws)[..., 0] ** 2
        ess, stderr = jmcmc.diagnostics.ess(squares), jmcmc.diagnostics.mcse(squares)
        print(f"{name}: variance {squares.mean():.2f} ± {stderr:.2f} of {VARIANCE}, ESS {ess:.0f}")
        results.append((squares.mean(), stderr, ess))
    return results


if __name__ == "__main__":
    main()
