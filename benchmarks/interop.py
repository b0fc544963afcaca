"""NumPyro models through ``from_numpyro``, beside NumPyro's own NUTS.

python -m benchmarks.interop
"""

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import jmcmc
from benchmarks.timing import print_table, timed
from tests.interop.models import DATA


def least_ess(draws):
    return min(float(np.min(ess)) for ess in jax.tree.leaves(jmcmc.diagnostics.ess(draws)))


def row(model):
    """Four chains of 1,000 draws each, warm-up included."""

    def ours(key):
        return jmcmc.from_numpyro(model, *DATA[model]).sample(key).draws

    def one_chain(key):
        run = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
        run.run(key, *DATA[model])
        return run.get_samples()

    # Compiled as a whole, so that NumPyro neither compiles again nor runs its set-up eagerly.
    theirs = jax.jit(lambda key: jax.lax.map(one_chain, jax.random.split(key, 4)))

    def measure(run):
        (_, first), *later = (timed(run, jax.random.key(seed)) for seed in range(4))
        return first, float(np.median([least_ess(draws) / seconds for draws, seconds in later]))

    (our_first, our_rate), (their_first, their_rate) = measure(ours), measure(theirs)
    return model.__name__, our_first, their_first, round(our_rate), round(their_rate)


if __name__ == "__main__":
    header = ["model", "first call, s", "NumPyro's", "least ESS a second", "NumPyro's"]
    print_table(header, map(row, DATA))
