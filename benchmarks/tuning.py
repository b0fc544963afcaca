"""How good are the kernels that ``tune`` finds? Run ``python -m benchmarks.tuning``."""

import sys
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc
from benchmarks.timing import first_and_repeated, print_table, print_target, timed
from jmcmc import proposals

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


class State(NamedTuple):
    position: jax.Array


class OwnWalk(eqx.Module):
    """A user's kernel, which reports nothing."""

    log_scale: jax.Array

    def init(self, key, logdensity, position):
        return State(position)

    def step(self, key, logdensity, state):
        (step_key, accept_key), here = jax.random.split(key), state.position
        there = here + jnp.exp(self.log_scale) * jax.random.normal(step_key, here.shape)
        log_ratio = logdensity(there) - logdensity(here)
        is_accepted = -jax.random.exponential(accept_key) < log_ratio
        return State(jnp.where(is_accepted, there, here)), None


class Steps(eqx.Module):
    log_scale: jax.Array

    def draw(self, key, x):
        return x + jnp.exp(self.log_scale) * jax.random.normal(key, x.shape)


def poor_starts():
    """For each name, a badly set kernel, a target and a start."""
    scales, ones, start = np.float32([0.2, 0.5, 1, 1, 2, 5]), np.ones(6), np.zeros(6)
    whitener = np.float32(np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0])
    fields = np.linspace(-2, 2, 30, dtype=np.float32)

    def skewed(x):
        return jnp.sum(3 * (x / scales) - 3 * jnp.exp(x / scales))

    def rotated(x):
        return skewed(whitener @ x)

    def blocks(x):
        return skewed(x["wide"]) - (x["one"] - x["wide"][2]) ** 2 / 2

    def modes(x):
        return jnp.logaddexp(-jnp.sum((x - 5) ** 2) / 2, -jnp.sum((x + 5) ** 2) / 2)

    def halves(x):
        return modes(x["a"]) - (x["b"] - x["a"][0] / 5) ** 2 / 2

    def spins(x):
        return jnp.sum(x) ** 2 / len(x)

    def draw_one(key, x):
        return x["wide"][2] + jax.random.normal(key)

    noisy = jmcmc.NoisyDensity(lambda key, x: skewed(x) + 1.2 * jax.random.normal(key))
    nuts, walk = jmcmc.NUTS(0.02, scale=ones, max_depth=8), jmcmc.RandomWalk(0.01)
    parts, exact = {"wide": start, "one": 0.0}, ("one", jmcmc.Conditional(draw_one))
    bunched = [1, 0.95, 0.9, 0.85, 0.8, 0.005]
    tempering = lambda kernel: jmcmc.ParallelTempering(kernel, inverse_temperatures=bunched)  # noqa: E731
    alone = {
        "RandomWalk": jmcmc.RandomWalk(0.02 * ones),
        "MALA": jmcmc.MALA(0.03, scale=ones),
        "Barker": jmcmc.Barker(0.03, scale=ones),
        "HMC": jmcmc.HMC(0.003, scale=ones),
        "MAMS": jmcmc.MAMS(0.003, scale=ones),
        "NUTS": nuts,
        "Slice": jmcmc.Slice(0.01, scale=ones),
        "Slice, too wide": jmcmc.Slice(1e4),
        "EllipticalSlice": jmcmc.EllipticalSlice(3 * ones, 20 * ones),
        "SGLD": jmcmc.SGLD(1e-4, scale=ones),
        "SGHMC": jmcmc.SGHMC(1e-3, scale=ones),
        "Ensemble": eqx.tree_at(lambda k: k.log_step_size, jmcmc.Ensemble(), jnp.float32(-4)),
        "Metropolis(Symmetric)": jmcmc.Metropolis(
            proposals.Symmetric(Steps(jnp.full(6, -3.0)).draw)
        ),
        "A user's, too short": OwnWalk(jnp.full(6, -4.0)),
        "A user's, too long": OwnWalk(jnp.full(6, 5.0)),
        "Transport(NUTS)": jmcmc.Transport(nuts, jmcmc.CouplingFlow(KEY, 6)),
        "RandomScan of NUTS and RandomWalk": jmcmc.RandomScan([nuts, walk], [1, 20]),
    }
    return {name: (kernel, skewed, start) for name, kernel in alone.items()} | {
        "Slice, a matrix": (jmcmc.Slice(0.1, scale=np.eye(6)), rotated, start),
        "EllipticalSlice, a matrix": (jmcmc.EllipticalSlice(ones, 9 * np.eye(6)), rotated, start),
        "EllipticalSlice()": (
            jmcmc.EllipticalSlice(),
            lambda x: skewed(scales * (x / 9 - 2)),
            start,
        ),
        "PseudoMarginal": (jmcmc.PseudoMarginal(jmcmc.RandomWalk(0.02 * ones)), noisy, start),
        "Metropolis(InformedFlip)": (
            jmcmc.Metropolis(proposals.InformedFlip(rate=0.003)),
            lambda x: fields @ x - (x.sum() - 15) ** 2 / 10,
            np.zeros(30),
        ),
        "Gibbs of NUTS and Conditional": (jmcmc.Gibbs([("wide", nuts), exact]), blocks, parts),
        "RandomScan, the weights": (
            jmcmc.RandomScan([("wide", jmcmc.RandomWalk(0.55 * scales)), exact], [1, 9]),
            blocks,
            parts,
        ),
        "ParallelTempering(RandomWalk)": (tempering(jmcmc.RandomWalk()), modes, np.zeros(2)),
        "ParallelTempering(NUTS)": (tempering(jmcmc.NUTS(0.1, max_depth=6)), modes, np.zeros(2)),
        "ParallelTempering(Gibbs)": (
            tempering(jmcmc.Gibbs([("a", jmcmc.MALA()), ("b", jmcmc.Slice(0.1))])),
            halves,
            {"a": np.zeros(2), "b": 0.0},
        ),
        "ParallelTempering(Flip)": (
            tempering(jmcmc.Metropolis(proposals.Flip((-1, 1)), num_moves=21)),
            spins,
            np.ones(21, np.int32),
        ),
    }


def ess_per_evaluation(kernel, logdensity, positions):
    """The least, of any scalar or its distance from the mean, for 1,000 evaluations."""
    options = {"chain_axis": 0, "num_warmup": 0, "num_draws": 1500, "progress": False}
    positions = jax.tree.map(lambda leaf: leaf[:32], positions)
    samples = jmcmc.sample(KEY, logdensity, positions, kernel=kernel, thin=2, **options)
    leaves = [np.float32(leaf).reshape(32, 1500, -1) for leaf in jax.tree.leaves(samples.draws)]
    draws = np.concatenate(leaves, 2)
    features = np.concatenate([draws, abs(draws - draws.mean((0, 1)))], 2)
    ess = np.nanmin(jmcmc.diagnostics.ess(features, "mean"))
    info = getattr(samples.info, "rungs", samples.info)
    reports = jax.tree.leaves(info, lambda node: hasattr(node, "num_evaluations"))
    counts = [part.num_evaluations for part in reports if hasattr(part, "num_evaluations")]
    # Only a draw's last transition is reported for the rungs. One that reports nothing costs one.
    total = sum(np.sum(count, dtype=float) for count in counts) * (1 + (info is not samples.info))
    return float(1000 * ess / (total or 2 * 32 * 1500))


def kernel_rows(names):
    for name, (kernel, logdensity, start) in poor_starts().items():
        if not names or name in names:
            (tuned, history), seconds = timed(jmcmc.tune, KEY, kernel, logdensity, start)
            before, after = (
                ess_per_evaluation(each, logdensity, history.positions) for each in (kernel, tuned)
            )
            yield name, before, after, after / before, seconds


def loss_rows():
    positions = np.float32(np.random.default_rng(0).normal(size=(128, 10)))
    own = jmcmc.Metropolis(proposals.Symmetric(Steps(jnp.zeros(10)).draw))
    for name, kernel in [("MALA", jmcmc.MALA()), ("A user's proposal", own)]:

        def loss(kernel):
            return jmcmc.tuning_loss(KEY, kernel, funnel, positions)[0]

        functions = (loss, eqx.filter_grad(loss), eqx.filter_jit(eqx.filter_grad(loss)))
        yield name, *(1000 * first_and_repeated(each, kernel)[1] for each in functions)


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
    if "kernels" in parts:
        header = ["Kernel", "ESS per 1,000 evaluations, before", "After", "Gain", "Seconds"]
        rows = print_table(header, kernel_rows(set(parts) & set(poor_starts())))
        print_target("Least gain from a poor start", min(row[3] for row in rows), 1.5)
    if "loss" in parts:
        print_table(["Kernel", "Eager (ms)", "Eager gradient", "Jitted gradient"], loss_rows())


if __name__ == "__main__":
    main(sys.argv[1:] or ["gaussian", "curved", "kernels", "loss"])
