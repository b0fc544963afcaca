"""Are gradients through MCMC right, and what do they cost? Run ``python -m benchmarks.gradients``.

Name any of the parts ``peers``, ``kernels``, ``cost`` and ``errors`` to run only those.
"""

import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jmcmc
from benchmarks.timing import first_and_repeated, print_table, print_target

KEY = jax.random.key(0)
NUM_CHAINS, NUM_WARMUP, NUM_DRAWS = 64, 500, 2000

CASES = ["N(θ, 1): x", "N(0, θ²): x²", "e^θ N(2, 1) + N(−2, 1): x"]
THETAS, SLOPES = np.float32([0, 1.5, 0]), np.array([1, 3, 1])


def case_logdensity(case, theta, x):
    """All cases in one program, so that each sampler compiles once."""
    scale = jnp.where(case == 1, theta, 1)
    mixture = jnp.logaddexp(theta - (x - 2) ** 2 / 2, -((x + 2) ** 2) / 2)
    return jnp.stack([-((x - theta) ** 2) / 2, -((x / scale) ** 2) / 2, mixture])[case]


def case_function(case, x):
    return jnp.where(case == 1, x**2, x)


def blackjax_chain(name, logdensity, key, **settings):
    import blackjax

    if name == "random walk":
        algorithm = blackjax.normal_random_walk(logdensity, jnp.array([2.4]))
    else:
        algorithm = getattr(blackjax, name)(logdensity, **settings)

    def step(state, key):
        state = algorithm.step(key, state)[0]
        return state, state.position

    keys = jax.random.split(key, NUM_WARMUP + NUM_DRAWS)
    return jax.lax.scan(step, algorithm.init(jnp.zeros(1)), keys)[1][NUM_WARMUP:]


def numpyro_chain(logdensity, key):
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(potential_fn=lambda x: -logdensity(x))
    run = MCMC(kernel, num_warmup=NUM_WARMUP, num_samples=NUM_DRAWS, progress_bar=False)
    run.run(key, init_params=jnp.zeros(1))
    return run.get_samples()


def peer_slope(chain, case, theta):
    def mean(theta):
        def logdensity(x):
            return case_logdensity(case, theta, x[0])

        draws = jax.vmap(partial(chain, logdensity))(jax.random.split(KEY, NUM_CHAINS))
        return case_function(case, draws).mean()

    return jax.jacfwd(mean)(theta)  # NUTS has a while loop, which reverse mode refuses.


def own_slope(kernel, case, theta):
    def mean(theta):
        f, logdensity = partial(case_function, case), partial(case_logdensity, case, theta)
        options = {"kernel": kernel, "num_chains": NUM_CHAINS, "num_draws": NUM_DRAWS}
        return jmcmc.expectation(KEY, f, logdensity, 0.0, num_warmup=NUM_WARMUP, **options)

    slope = jmcmc.differentiate(mean)(theta)
    return slope.value, slope.stderr


def own_row(kernel):
    slope = jax.jit(partial(own_slope, kernel))
    cells = ("{:.3f} ± {:.3f}".format(*slope(case, theta)) for case, theta in enumerate(THETAS))
    return f"jmcmc, {type(kernel).__name__}", *cells


def peer_rows():
    yield "Truth", *SLOPES
    hmc = {"inverse_mass_matrix": np.ones(1), "num_integration_steps": 5}
    for name, chain in [
        ("BlackJAX, random walk", partial(blackjax_chain, "random walk")),
        ("BlackJAX, MALA", partial(blackjax_chain, "mala", step_size=0.8)),
        ("BlackJAX, HMC", partial(blackjax_chain, "hmc", step_size=0.5, **hmc)),
        ("NumPyro, NUTS", numpyro_chain),
    ]:
        slope = jax.jit(partial(peer_slope, chain))
        yield name, *(float(slope(case, theta)) for case, theta in enumerate(THETAS))
    yield own_row(jmcmc.MAMS())


def kernel_rows():
    for kernel in (jmcmc.RandomWalk(), jmcmc.NUTS(), jmcmc.Barker(), jmcmc.Slice()):
        yield own_row(kernel)


def log_gamma(x, theta):
    return jnp.sum(theta * x - jnp.exp(x))


def cost_rows():
    rng = np.random.default_rng(0)
    features = jnp.asarray(rng.normal(size=(1000, 10)) * rng.choice([-1, 1], (1000, 1)))

    def logistic(x, temperature):
        return temperature * jax.nn.log_sigmoid(features @ x).sum() - x @ x / 2

    def leaky_network(x, bias):  # Its comparisons set off the search for jumps.
        return -jax.nn.leaky_relu(features[:64] @ x + bias).mean() - x @ x / 2

    for name, logdensity in [
        ("Log-gamma", log_gamma),
        ("Logistic, 1,000 rows", logistic),
        ("Leaky ReLU network", leaky_network),
    ]:

        def value(theta, logdensity=logdensity):
            options = {"args": (theta,), "progress": False}
            return jmcmc.expectation(KEY, jnp.sum, logdensity, np.zeros(10), **options).value

        for mode, wrap in [("eager", lambda function: function), ("jit", jax.jit)]:
            functions = wrap(value), wrap(jax.value_and_grad(value))
            times = [first_and_repeated(function, 2.0, repeats=15) for function in functions]
            (first, plain), (first_with_gradient, both) = times
            yield name, mode, 1e3 * plain, 1e3 * both, both / plain, first, first_with_gradient


def error_rows():
    """Chains start at exact draws, so that only the estimator is judged."""
    for kernel, dimension, shape, controls in [
        (jmcmc.RandomWalk(2.0), 1, (20_000, 16, 20), False),
        (jmcmc.RandomWalk(2.0), 1, (1000, 4, 1000), False),
        (jmcmc.HMC(0.3, 4, jitter=0.4), 10, (40, 4, 1000), False),
        (jmcmc.HMC(0.3, 4, jitter=0.4), 10, (40, 4, 1000), True),
    ]:
        num_keys, num_chains, num_draws = shape
        options = {"kernel": kernel, "num_warmup": 0, "chain_axis": 0, "num_draws": num_draws}

        def run(key, starts, options=options, controls=controls):
            def mean(theta):
                more = {"args": (theta,), "control_variates": controls}
                return jmcmc.expectation(key, lambda x: x, log_gamma, starts, **options, **more)

            return [
                (part.value, part.stderr) for part in (mean(2.0), jmcmc.differentiate(mean)(2.0))
            ]

        starts = np.log(np.random.default_rng(0).gamma(2, size=(num_keys, num_chains, dimension)))
        results = jax.jit(jax.vmap(run))(jax.random.split(KEY, num_keys), starts)
        name = f"{type(kernel).__name__}, d = {dimension}, {num_chains} × {num_draws}"
        for order, (values, stderrs) in enumerate(jax.device_get(results)):
            truth = special.polygamma(order, 2)
            errors = values - truth
            bias = f"{errors.mean() / truth:.2%} ± {errors.std() / errors.size**0.5 / truth:.2%}"
            coverage = f"{np.mean(abs(errors) < 2 * stderrs):.1%}"
            yield name, controls, ["value", "gradient"][order], bias, coverage, float(errors.var())


def main(parts):
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    if "peers" in parts:
        print_table(["Derivative in θ", *CASES], peer_rows())
    if "kernels" in parts:
        print_table(["Derivative in θ", *CASES], kernel_rows())
    if "cost" in parts:
        header = ["Target", "Mode", "Value (ms)", "With gradient (ms)", "Ratio"]
        rows = print_table([*header, "First value (s)", "First gradient (s)"], cost_rows())
        print_target("Least speed with a gradient", 1 / max(row[4] for row in rows), 1 / 1.5)
    if "errors" in parts:
        header = ["Run", "Controls", "Of the", "Bias", "Within 2 stderr", "Error variance"]
        rows = print_table(header, error_rows())
        print_target("Gain from control variates", rows[-3][-1] / rows[-1][-1], 10)


if __name__ == "__main__":
    main(sys.argv[1:] or ["peers", "kernels", "cost", "errors"])
