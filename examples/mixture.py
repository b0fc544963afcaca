"""A Gaussian mixture by Gibbs sampling: ``python examples/mixture.py``.

Each block has the kernel that suits it: all labels move at once, the weights are drawn exactly,
and the means and scales follow their gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jmcmc
from jmcmc import support

TRUTH = {"weights": [0.2, 0.5, 0.3], "means": [-4.0, 0.0, 5.0], "scales": [0.6, 1.0, 1.4]}


def main(num_points=300, thin=3):
    rng = np.random.default_rng(0)
    sources = rng.choice(3, num_points, p=TRUTH["weights"])
    points = rng.normal(np.take(TRUTH["means"], sources), np.take(TRUTH["scales"], sources))

    def label_terms(position):
        weights, means, scales = (position[name][position["labels"]] for name in TRUTH)
        return jnp.log(weights) + norm.logpdf(points, means, scales)

    def logdensity(position):
        prior = norm.logpdf(position["means"], 0, 10) - (position["scales"] - 1) ** 2
        return label_terms(position).sum() + prior.sum() + jnp.log(position["scales"]).sum()

    def draw_weights(key, position):
        return jax.random.dirichlet(key, 1.0 + jnp.bincount(position["labels"], length=3))

    kernel = jmcmc.Gibbs(
        [
            ("labels", jmcmc.Sitewise(jmcmc.proposals.Resample(3), label_terms)),
            ("weights", jmcmc.Conditional(draw_weights)),
            (("means", "scales"), jmcmc.MAMS()),
        ]
    )
    means = np.quantile(points, [0.1, 0.5, 0.9])
    labels = abs(points[:, None] - means).argmin(1)
    samples = jmcmc.sample(
        jax.random.key(0),
        logdensity,
        {"labels": labels, "weights": np.ones(3) / 3, "means": means, "scales": np.ones(3)},
        kernel=kernel,
        support={
            "weights": support.simplex,
            "means": support.ordered,  # Otherwise the components could trade names.
            "scales": support.positive,
        },
        thin=thin,
        record=lambda position: {name: position[name] for name in TRUTH},
    )
    print(samples, "\nThe data came from", TRUTH)
    return samples


if __name__ == "__main__":
    main()
