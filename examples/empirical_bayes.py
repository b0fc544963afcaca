"""How much does a posterior mean depend on the prior, and which prior do the data prefer?

Effects have a N(0, τ²) prior and are seen with unit noise, so both answers are known exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import jmcmc

OBSERVED = np.array([3.1, -0.4, 1.8, -2.6, 0.9, -1.7, 2.3, 0.2], np.float32)
OPTIONS = {"kernel": jmcmc.MALA(0.9), "num_warmup": 0, "chain_axis": 0}


def log_joint(effects, log_tau):
    return jnp.sum(norm.logpdf(effects, 0, jnp.exp(log_tau)) + norm.logpdf(OBSERVED, effects))


def sensitivity(key, log_tau, chains):
    """The derivative of the first effect's posterior mean in log τ, with its standard error."""

    def posterior_mean(log_tau):
        return jmcmc.expectation(key, lambda x: x[0], log_joint, chains, args=(log_tau,), **OPTIONS)

    return jax.jit(jmcmc.differentiate(posterior_mean))(log_tau)


def fit_prior(key, chains, num_steps):
    """Climb the marginal likelihood. Its gradient is the posterior mean of that of the joint."""
    optimizer = optax.sgd(optax.linear_schedule(0.05, 0, num_steps))

    def loss(log_tau, key, chains):
        estimate = jmcmc.expectation(
            key,
            lambda effects: -log_joint(effects, log_tau),
            log_joint,
            chains,
            args=(jax.lax.stop_gradient(log_tau),),
            num_draws=20,
            **OPTIONS,
        )
        return estimate.value, estimate.samples.state.position

    def step(carry, key):
        log_tau, optimizer_state, chains = carry
        gradient, chains = jax.grad(loss, has_aux=True)(log_tau, key, chains)
        update, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (log_tau + update, optimizer_state, chains), None

    start = jnp.zeros(())
    keys = jax.random.split(key, num_steps)
    (log_tau, _, chains), _ = jax.lax.scan(step, (start, optimizer.init(start), chains), keys)
    return log_tau, chains


def main(num_steps=300, num_chains=64):
    fit_key, slope_key = jax.random.split(jax.random.key(0))
    log_tau, chains = fit_prior(fit_key, np.tile(OBSERVED, (num_chains, 1)), num_steps)
    tau, best_tau = np.exp(log_tau), np.sqrt(np.mean(OBSERVED**2) - 1)
    print(f"Empirical Bayes: τ = {tau:.3f}, exactly {best_tau:.3f}")

    slope = sensitivity(slope_key, log_tau, chains)
    exact_slope = 2 * OBSERVED[0] * tau**2 / (1 + tau**2) ** 2
    print(
        f"Sensitivity to log τ: {slope.value:.3f} ± {slope.stderr:.3f}, exactly {exact_slope:.3f}"
    )
    return (tau, best_tau), (slope, exact_slope)


if __name__ == "__main__":
    main()
