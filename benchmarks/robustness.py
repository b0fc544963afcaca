"""How often default runs are right, and whether the wrong ones are flagged.

    python -m benchmarks.robustness path/to/posteriordb

A run is right if every mean is within 0.2 sd, and every sd within 20%, of the reference. Chains
start uniformly in (−2, 2).
"""

import argparse
import warnings

import jax
import numpy as np

import jmcmc
from benchmarks import hard_targets, models
from benchmarks.timing import print_table, print_target


def posterior_case(name, folder):
    posterior = models.load(name, folder)
    constrain = jax.jit(jax.vmap(jax.vmap(posterior.constrain)))
    return hard_targets.Case(
        posterior.logdensity,
        posterior.dim,
        posterior.mean,
        posterior.sd,
        measure=lambda draws: np.asarray(constrain(draws), float),
    )


def tally(name, case, options):
    verdicts, costs = [], []
    for seed in range(options.runs):
        samples = jmcmc.sample(
            jax.random.key(seed),
            case.logdensity,
            case.starts(seed, options.chains),
            kernel=getattr(jmcmc, options.kernel)(),
            args=case.args,
            chain_axis=0,
            num_draws=max(4000 // options.chains, 10),
            progress=False,
        )
        verdicts.append((case.is_right(samples.draws), bool(samples.ok)))
        costs.append(np.mean(samples.info.num_evaluations))
    is_right, is_ok = np.transpose(verdicts)
    counts = (is_right, is_right & ~is_ok, ~is_right & is_ok)
    return name, *(int(count.sum()) for count in counts), float(np.median(costs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", nargs="?", help="without it, only the hard targets run")
    parser.add_argument("--only", nargs="+", default=[""], help="starts of targets' names")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--kernel", default="MAMS")
    parser.add_argument("--float64", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.float64)
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)

    def cases():
        for name in models.NAMES if options.posteriordb else ():
            if name.startswith(tuple(options.only)):
                yield name.partition("-")[0], posterior_case(name, options.posteriordb)
        for build in hard_targets.MUST_BE_RIGHT + hard_targets.RIGHT_OR_FLAGGED:
            if build.__name__.startswith(tuple(options.only)):
                yield build.__name__, build(np.random.default_rng(0))

    header = ("Target", "Right", "Right, flagged", "Wrong, not flagged", "Gradients a draw")
    rows = print_table(header, (tally(name, case, options) for name, case in cases()))
    excused = [build.__name__ for build in hard_targets.RIGHT_OR_FLAGGED]
    shares = [row[1] / options.runs for row in rows if row[0] not in excused]
    print_target("Share of runs that are right", float(np.mean(shares)), 0.95)
    print(f"Wrong runs that were not flagged: {sum(row[3] for row in rows)}")


if __name__ == "__main__":
    main()
