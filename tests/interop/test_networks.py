"""Equinox and Flax models, as positions and as targets. All are linear, so answers are exact."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jmcmc
from jmcmc import diagnostics

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
Y = X @ np.float32([1, -2])


def assert_gaussian(draws, mean, variance):
    deviations = np.asarray(draws).reshape(4, -1, 2) - mean
    for series, exact in [(deviations, 0), (deviations**2, variance)]:
        assert np.all(abs(series.mean((0, 1)) - exact) <= 5 * diagnostics.mcse(series))


def import_nnx():
    """Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def equinox_network():
    network = eqx.nn.MLP(2, 1, 1, depth=0, use_final_bias=False, key=KEY)
    return network, lambda network, x: network(x)


def linen_network():
    network = linen.Dense(1, use_bias=False)
    return network.init(KEY, X[0]), network.apply


def nnx_network():
    nnx = import_nnx()
    return nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0)), lambda network, x: network(x)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (equinox_network, "layers.0.weight"),
        (linen_network, "params.kernel"),
        (nnx_network, "kernel"),
    ],
)
def test_a_network_as_the_position(build, name):
    network, predict = build()

    def logdensity(network):
        return -jnp.sum((jax.vmap(lambda x: predict(network, x))(X)[:, 0] - Y) ** 2) / 2

    samples = jmcmc.sample(KEY, logdensity, network)
    (weights,) = jax.tree.leaves(samples.draws)
    assert_gaussian(weights, [1, -2], np.diag(np.linalg.inv(X.T @ X)))
    assert samples.summary().names[0].startswith(name)
    one = jax.tree.map(lambda leaf: np.asarray(leaf)[0, -1], samples.draws)
    np.testing.assert_allclose(predict(one, X[0]), X[0] @ weights[0, -1].ravel(), rtol=1e-5)


class EquinoxEnergy(eqx.Module):
    centre: jax.Array

    def __call__(self, x):
        return -jnp.sum((x - self.centre) ** 2) / 2


class LinenEnergy(linen.Module):
    @linen.compact
    def __call__(self, x):
        return EquinoxEnergy(self.param("centre", linen.initializers.zeros, (2,)))(x)


def equinox_energy(centre):
    return EquinoxEnergy(centre), lambda energy: energy, eqx.filter_grad


def linen_energy(centre):
    return {"params": {"centre": centre}}, LinenEnergy().bind, jax.grad


def nnx_energy(centre):
    nnx = import_nnx()

    class Energy(nnx.Module):
        def __init__(self):
            self.centre = nnx.Param(centre)

        def __call__(self, x):
            return EquinoxEnergy(self.centre[...])(x)

    return Energy(), lambda energy: energy, nnx.grad


@pytest.mark.parametrize("build", [equinox_energy, linen_energy, nnx_energy])
def test_a_network_as_the_target_is_sampled_and_differentiated(build):
    centre = np.float32([1, -2])
    weights, bind, grad = build(jnp.asarray(centre))
    assert_gaussian(jmcmc.sample(KEY, bind(weights), np.zeros(2)).draws, centre, 1)

    def mean(weights):
        return jmcmc.expectation(KEY, lambda x: x[0], bind(weights), np.zeros(2)).value

    (gradient,) = jax.tree.leaves(grad(mean)(weights))
    # The estimate is a covariance of unit normals, from at least 300 effective draws.
    np.testing.assert_allclose(gradient, [1, 0], atol=5 * (2 / 300) ** 0.5)


def test_weights_that_change_in_place_are_not_stale():
    energy, *_ = nnx_energy(jnp.zeros(2))
    for centre in (0.0, 3.0):
        energy.centre[...] = jnp.full(2, centre)
        assert_gaussian(jmcmc.sample(KEY, energy, np.zeros(2)).draws, centre, 1)
