"""What a GPU would be given. Lowering for CUDA needs no GPU, and runs nothing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import markov
from jmcmc.sampling import devices

KEY = jax.random.key(0)
SCALAR = np.float32(1)


def logdensity(x, scale):
    """It holds no product, so any that is found is the library's."""
    return -jnp.sum((x / scale) ** 2) / 2


def draws(scale, dimension=3, **options):
    return jmcmc.sample(KEY, logdensity, np.zeros(dimension), args=(scale,), **options)


def expectation(scale):
    options = {"args": (scale,), "control_variates": True}
    return jmcmc.expectation(KEY, lambda x: jnp.sum(x**2), logdensity, np.zeros(3), **options).value


def tune(scale):
    return jmcmc.tune(KEY, jmcmc.MALA(scale=np.eye(3)), logdensity, np.zeros(3), args=(scale,))


def solves(P):
    states = jnp.arange(len(P), dtype=P.dtype)
    results = (
        markov.stationary(P),
        markov.hitting_times(P, [0]),
        markov.hitting_probabilities(P, [0]),
        markov.asymptotic_variance(P, states),
        markov.distribution(P, 0, 1000),
    )
    return sum(jnp.sum(result**2) for result in results)


def matrices(*shape):
    return jax.ShapeDtypeStruct((*shape, shape[-1]), np.float32)


PROGRAMS = {
    "default": (draws, SCALAR),
    "default, many chains, low rank": (lambda s: draws(s, 500, num_chains=1024), SCALAR),
    "NUTS, many posteriors": (jax.vmap(lambda s: draws(s, kernel=jmcmc.NUTS())), np.ones(5)),
    "default, many posteriors": (jax.vmap(draws), np.ones(5)),
    "expectation": (jax.value_and_grad(expectation), SCALAR),
    "tune": (tune, SCALAR),
    "dense solves": (jax.value_and_grad(solves), matrices(300)),
    "batched solves": (jax.vmap(jax.value_and_grad(solves)), matrices(100, 8)),
}


def faults(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    if callbacks := re.findall(r"\b(?:\w+_callback|debug_print)\[", str(traced.jaxpr)):
        return callbacks
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return [line for line in products if "HIGHEST" not in line and "f32" in line]


@pytest.mark.parametrize("name", PROGRAMS)
def test_cuda_code_has_no_host_callback_and_no_rounded_product(name, monkeypatch):
    monkeypatch.setattr(devices, "maps_in_turn", lambda: False)
    assert faults(*PROGRAMS[name]) == []


@pytest.fixture(autouse=True, scope="module")
def _forget_traces_made_for_a_cpu():
    jax.clear_caches()


def test_both_faults_would_be_found():
    assert "dot_general" in faults(lambda x: x @ x, matrices(3))[0]
    assert "callback" in faults(lambda x: jax.pure_callback(np.sin, x, x), SCALAR)[0]
