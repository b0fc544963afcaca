"""Diagnostics beside ArviZ: ``python -m benchmarks.diagnostics``."""

import sys
import warnings

import arviz
import jax
import numpy as np
from scipy.signal import lfilter

from benchmarks.timing import first_and_repeated, print_table, print_target
from jmcmc import diagnostics

SHAPES = [(4, 1000, 10), (4, 1000, 300), (1, 100_000, 3), (1024, 100, 5)]
ARVIZ = {
    "ess": arviz.ess,
    "rhat": arviz.rhat,
    "mcse": arviz.mcse,
    "summary": lambda dataset: arviz.summary(dataset, round_to="none"),
}


def measure(shape, name, with_jit):
    noise = np.random.default_rng(0).normal(size=shape)
    draws = {"x": lfilter([1], [1, -0.5], noise, axis=1)}
    ours = getattr(diagnostics, name)
    peer = first_and_repeated(ARVIZ[name], arviz.convert_to_dataset(draws), budget=0.3)[1]
    eager = first_and_repeated(ours, draws, budget=0.3)[1]
    row = ["×".join(map(str, shape)), name, 1e3 * peer, 1e3 * eager, peer / eager]
    if with_jit:
        first, repeated = first_and_repeated(jax.jit(ours), jax.device_put(draws), budget=0.3)
        row += [1e3 * first, 1e3 * repeated]
    return row


def main(with_jit):
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", module="arviz")  # It doubts more chains than draws.
    print(f"JAX {jax.__version__}, NumPy {np.__version__}, ArviZ {arviz.__version__}, float64")
    header = ["chains×draws×scalars", "function", "ArviZ (ms)", "eager (ms)", "speed-up"]
    header += ["jit, first (ms)", "jit, repeated (ms)"] * with_jit
    # ArviZ has no R-hat for one chain.
    cases = [(shape, name) for shape in SHAPES for name in ARVIZ if shape[0] > 1 or name != "rhat"]
    rows = print_table(header, (measure(*case, with_jit) for case in cases))
    print_target("Least speed-up of an eager call", min(row[4] for row in rows), at_least=1)


if __name__ == "__main__":
    main(with_jit="--jit" in sys.argv)
