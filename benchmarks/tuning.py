"""How good are the kernels that ``tune`` finds? Run ``python -m benchmarks.tuning``."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc
from benchmarks.timing import print_table, print_target, timed

KEY = jax.random.key(0)
DIMENSION = 20


def correlated_factor(seed=0):
    """The Cholesky factor of a rotated Gaussian with standard deviations from 0.1 to 10."""
    rotation, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(DIMENSION, DIMENSION)))
    return np.linalg.cholesky(rotation * np.logspace(-2, 2, DIMENSION) @ rotation.T)


def gaussian_rows():
    factor = correlated_factor()
    whitener = np.float32(np.linalg.inv(factor))
    starts = np.random.default_rng(1).normal(size=(64, DIMENSION)) @ factor.T

    def logdensity(x):
        return -jnp.sum((whitener @ x) ** 2) / 2

    def least_ess(kernel, thin):
        options = {"kernel": kernel, "chain_axis": 0, "num_warmup": 0, "thin": thin}
        options["progress"] = False
        draws = np.asarray(jmcmc.sample(KEY, logdensity, starts, **options).draws)
        # In whitened coordinates, so that a neglected narrow direction counts too.
        return float(jmcmc.diagnostics.ess(draws @ whitener.T, "mean").min()) / (64 * thin)

    for name, make, best_step, thin in [
        ("RandomWalk", lambda step, scale: jmcmc.RandomWalk(step * scale), 2.38 / 20**0.5, 10),
        ("MALA", lambda step, scale: jmcmc.MALA(step, scale=scale), 1.65 / 20 ** (1 / 6), 1),
    ]:
        ideal = least_ess(make(best_step, factor), thin)
        for step in (1e-3, 100.0):
            shares = []
            for rate in (0.003, 0.02, 0.1):
                (tuned, _), seconds = timed(
                    jmcmc.tune,
                    KEY,
                    make(step, np.eye(DIMENSION)),
                    logdensity,
                    np.zeros(DIMENSION),
                    optimizer=optax.inject_hyperparams(optax.adam)(jnp.float32(rate)),
                )
                shares.append(least_ess(tuned, thin) / ideal)
            yield name, step, ideal, *shares, seconds


def banana(x):
    return -((x[0] / 10) ** 2 + (x[1] - 0.03 * (x[0] ** 2 - 100)) ** 2) / 2


def funnel(x):
    return -((x[0] / 3) ** 2 + jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) + (len(x) - 1) * x[0]) / 2


def curved_rows():
    for name, logdensity, dimension, variance in [
        ("banana", banana, 2, 100),
        ("funnel", funnel, 10, 9),
    ]:
        start = np.zeros(dimension)
        transport = jmcmc.Transport(jmcmc.MALA(), jmcmc.CouplingFlow(KEY, dimension))
        (tuned, _), seconds = timed(jmcmc.tune, KEY, transport, logdensity, start)
        for label, kernel, training in [
            ("MAMS", jmcmc.MAMS(), 0.0),
            ("Transport(MAMS)", jmcmc.Transport(jmcmc.MAMS(), tuned.map), seconds),
        ]:
            options = {"kernel": kernel, "num_chains": 16, "num_draws": 2000, "progress": False}
            jmcmc.sample(KEY, logdensity, start, **options)
            samples, seconds = timed(jmcmc.sample, KEY, logdensity, start, **options)
            draws = np.asarray(samples.draws)
            ess = min(jmcmc.diagnostics.ess(values).min() for values in (draws, draws**2))
            per_gradient = float(ess / np.sum(samples.info.num_evaluations, dtype=float))
            ratio = float(np.mean(draws[..., 0] ** 2) / variance)
            yield name, label, per_gradient, float(ess / seconds), ratio, samples.ok, training


def main(parts):
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    if "gaussian" in parts:
        header = ["Kernel", "First step", "Ideal ESS per 1,000", "0.003", "0.02", "0.1", "Seconds"]
        rows = print_table(header, gaussian_rows())
        print_target("Least share of the ideal ESS", min(min(row[3:6]) for row in rows), 0.85)
    if "curved" in parts:
        header = ["Target", "Kernel", "ESS per gradient", "ESS per second", "Variance / truth"]
        rows = print_table([*header, "ok", "Seconds of training"], curved_rows())
        for default, learned in zip(rows[::2], rows[1::2], strict=True):
            print_target(f"Gain on the {default[0]}", learned[2] / default[2], 5)


if __name__ == "__main__":
    main(sys.argv[1:] or ["gaussian", "curved"])
