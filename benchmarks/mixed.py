"""Models with discrete and continuous parts, against NumPyro's ``DiscreteHMCGibbs``.

    python -m benchmarks.mixed [mixture] [selection]

Each sampler runs four chains of 1,000 draws. The score is the least effective sample size over the
continuous parameters and the count of each label, per second, warm-up included. NumPyro gets the
best of its update rules and of its ways to run chains, and is compiled once for repeated calls.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, infer

import jmcmc
from benchmarks.timing import print_table, print_target, timed
from jmcmc.kernels.proposals import Resample

NUM_CHAINS = 4
NUM_DRAWS = 1000
NUMPYRO_WARMUP = 300


class Model(NamedTuple):
    """Uniform labels, ``x`` ~ N(centres, 1), and rows ~ N(predict(x, labels), 1)."""

    num_labels: int
    num_categories: int
    centres: np.ndarray
    predict: Callable
    rows: np.ndarray
    has_separate_labels: bool

    def terms(self, at):
        return -((self.rows - self.predict(at["x"], at["labels"])) ** 2) / 2

    def logdensity(self, at):
        return self.terms(at).sum() - jnp.sum((at["x"] - self.centres) ** 2) / 2

    def in_numpyro(self):
        labels = distributions.Categorical(logits=jnp.zeros(self.num_categories))
        with numpyro.plate("sites", self.num_labels):
            labels = numpyro.sample("labels", labels)
        x = numpyro.sample("x", distributions.Normal(self.centres).to_event(1))
        likelihood = distributions.Normal(self.predict(x, labels)).to_event(1)
        numpyro.sample("rows", likelihood, obs=self.rows)

    def least_ess(self, draws):
        counts = (np.asarray(draws["labels"])[..., None] == np.arange(self.num_categories)).sum(2)
        return float(jmcmc.diagnostics.ess(np.concatenate([draws["x"], counts], 2)).min())


def mixture(rng):
    """150 points from three overlapping Gaussians, whose means are kept in order."""

    def predict(x, labels):
        return jnp.stack([x[0] - jnp.exp(x[1]), x[0], x[0] + jnp.exp(x[2])])[labels]

    rows = rng.normal(rng.choice([-3, 0, 3], 150))
    return Model(150, 3, np.array([0.0, 1, 1]), predict, rows, True)


def selection(rng):
    """Which of 20 predictors belong in a regression of 100 rows."""
    design = rng.normal(size=(100, 20)) / 2
    rows = rng.normal(design[:, :4] @ [1.5, -1, 0.6, 0.3])
    return Model(20, 2, np.zeros(20), lambda x, labels: design @ (x * labels), rows, False)


def with_jmcmc(model, discrete):
    kernel = jmcmc.Gibbs([("labels", discrete), ("x", jmcmc.MAMS())])
    start = {"labels": np.zeros(model.num_labels, int), "x": model.centres}
    options = {"num_chains": NUM_CHAINS, "num_draws": NUM_DRAWS, "progress": False}
    return lambda key: jmcmc.sample(key, model.logdensity, start, kernel=kernel, **options).draws


def with_numpyro(model, is_modified, is_vectorised):
    def run_chain(key):
        kernel = infer.DiscreteHMCGibbs(infer.NUTS(model.in_numpyro), modified=is_modified)
        mcmc = infer.MCMC(
            kernel, num_warmup=NUMPYRO_WARMUP, num_samples=NUM_DRAWS, progress_bar=False
        )
        mcmc.run(key)
        return mcmc.get_samples()

    def run(key):
        keys = jax.random.split(key, NUM_CHAINS)
        return jax.vmap(run_chain)(keys) if is_vectorised else jax.lax.map(run_chain, keys)

    return jax.jit(run)


def samplers(model):
    proposal = Resample(model.num_categories)
    yield "jmcmc, Metropolis", with_jmcmc(model, jmcmc.Metropolis(proposal))
    if model.has_separate_labels:
        yield "jmcmc, Sitewise", with_jmcmc(model, jmcmc.Sitewise(proposal, model.terms))
    for is_modified, is_vectorised in itertools.product((False, True), repeat=2):
        name = "NumPyro" + ", modified" * is_modified + ", vectorised" * is_vectorised
        yield name, with_numpyro(model, is_modified, is_vectorised)


def score(model, name, run):
    runs = [timed(run, jax.random.key(seed)) for seed in range(2)]
    ess = np.mean([model.least_ess(draws) for draws, _ in runs])
    return (
        name,
        round(ess),
        ess / runs[0][1],
        ess / runs[1][1],
        float(runs[1][0]["x"][..., 0].mean()),
    )


def main():
    models = {"mixture": mixture, "selection": selection}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models))
    for name in parser.parse_args().models:
        model = models[name](np.random.default_rng(0))
        header = [name, "ESS", "ESS/s, first call", "ESS/s, repeated", "Mean of x[0]"]
        rows = print_table(header, (score(model, *sampler) for sampler in samplers(model)))
        for column in (2, 3):
            best = max(row[column] for row in rows if row[0].startswith("NumPyro"))
            print_target(f"{header[column]}, Metropolis over NumPyro", rows[0][column] / best, 2)
        print()


if __name__ == "__main__":
    main()
