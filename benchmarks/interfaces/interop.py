"""The bridges, and the plots with their drawing. Sizes are rows of data, dimensions or states."""

from functools import cache

import arviz
import matplotlib.pyplot as plt
import numpy as np
from numpyro.infer.util import initialize_model

import jmcmc
from benchmarks.interfaces.case import EAGER, KEY, NO_GRAD, RNG, Case
from benchmarks.interfaces.targets import finished, skewed
from jmcmc import plots
from tests.interop.models import logistic_regression

SIZES = (3, 40)


def labelled_rows(count):
    return KEY, RNG.normal(size=(count, 2)), 1.0 * (RNG.random(count) < 0.5)


def start(triple):
    return jmcmc.from_numpyro(logistic_regression, *triple[1:]).random_position(triple[0])


def numpyros_start(triple):
    return initialize_model(triple[0], logistic_regression, model_args=triple[1:]).param_info.z


@cache
def converted(size):
    return jmcmc.to_arviz({f"x{index}": finished(size).draws[..., index] for index in range(3)})


def drawn(plot):
    def call(argument):
        plot(argument)
        plt.gcf().draw_without_rendering()
        plt.close("all")

    return call


def of_run(plot, theirs):
    """Both show the same three scalars."""
    peer = drawn(lambda samples: theirs(converted(samples.draws.shape[2])))
    ours = drawn(lambda samples: plot(samples, ["x[0]", "x[1]", "x[2]"]))
    return Case(finished, SIZES, plot.__name__, ours, ("ArviZ", peer), EAGER)


def lazy_ring(size):
    return (2 * np.eye(size) + np.roll(np.eye(size), 1, 1) + np.roll(np.eye(size), -1, 1)) / 4


def history(num_steps):
    return jmcmc.tune(KEY, jmcmc.MALA(), skewed, np.ones(3), num_steps=num_steps)[1]


plt.switch_backend("agg")
CASES = [
    Case(labelled_rows, (60, 60_000), "from_numpyro", start, ("NumPyro", numpyros_start), NO_GRAD),
    Case(finished, SIZES, "to_arviz", jmcmc.to_arviz, None, EAGER),
    of_run(plots.trace, arviz.plot_trace),
    of_run(plots.rank, arviz.plot_rank),
    of_run(plots.pairs, arviz.plot_pair),
    of_run(plots.autocorrelation, arviz.plot_autocorr),
    Case(lazy_ring, SIZES, "chain_graph", drawn(plots.chain_graph), None, EAGER),
    Case(lazy_ring, SIZES, "convergence", drawn(plots.convergence), None, EAGER),
    Case(history, (100, 5000), "tuning", drawn(plots.tuning), None, EAGER),
]
