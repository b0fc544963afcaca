import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import CouplingFlow, InvertibleMap, Transport
from tests.invariance import assert_invariant

KEY = jax.random.key(0)


class Sinh(InvertibleMap):
    def forward(self, latent):
        return jnp.sinh(latent)

    def inverse(self, coordinates):
        return jnp.arcsinh(coordinates)


def random_flow(dimension):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: np.float32(0.4 * rng.normal(size=leaf.shape)), CouplingFlow(KEY, dimension)
    )


def test_a_flow_is_invertible_and_knows_its_determinant():
    @jax.jit
    def errors(flow, latent):
        coordinates, log_det = flow.forward_and_log_det(latent)
        back, inverse_log_det = flow.inverse_and_log_det(coordinates)
        jacobian = jax.jacfwd(flow.forward)(latent)
        return back - latent, log_det + inverse_log_det, log_det - jnp.linalg.slogdet(jacobian)[1]

    for error in errors(random_flow(5), np.float32([0.3, -1, 2, 0, -7])):
        np.testing.assert_allclose(error, 0, atol=1e-4)


@pytest.mark.parametrize(
    ("inner", "map"), [(jmcmc.MALA(0.6), random_flow(3)), (jmcmc.RandomWalk(0.7), Sinh())]
)
def test_any_map_leaves_a_constrained_target_invariant(inner, map):
    assert_invariant(
        Transport(inner, map),
        lambda x: jnp.sum(2 * jnp.log(x) - x),
        lambda rng, n: rng.gamma(3, size=(n, 3)),
        support=jmcmc.support.positive,
    )


def test_a_learned_flow_straightens_a_banana_that_is_far_from_the_origin():
    def standard(x):
        first = (x[..., 0] - 300) / 10
        return jnp.stack([first, 100 * x[..., 1] - 3 * first**2], -1)

    def banana(x):
        return -jnp.sum(standard(x) ** 2) / 2

    start = np.array([300.0, 0.0])
    tuned, _ = jmcmc.tune(KEY, Transport(jmcmc.MALA(), CouplingFlow(KEY, 2)), banana, start)
    samples = jmcmc.sample(KEY, banana, start, kernel=tuned, num_chains=16)
    squares = np.asarray(standard(np.asarray(samples.draws))) ** 2
    assert samples.ok
    assert np.all(abs(squares.mean((0, 1)) - 1) < 4 * jmcmc.diagnostics.mcse(squares))
    # Without the flow, the default kernel gets under 0.01.
    assert jmcmc.diagnostics.ess(squares).min() > 0.1 * np.sum(samples.info.num_evaluations)


def test_bad_maps_are_refused():
    with pytest.raises(TypeError, match="InvertibleMap"):
        Transport(jmcmc.MALA(), jnp.sinh)
    with pytest.raises(ValueError, match="dimension is 3, but the position has 2"):
        jmcmc.sample(KEY, jnp.sum, np.zeros(2), kernel=Transport(jmcmc.MALA(), random_flow(3)))


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, lambda kernel: jmcmc.Gibbs([kernel])])
def test_an_exact_draw_of_the_position_is_not_taken_for_a_latent_one(wrap):
    exact = jmcmc.Conditional(lambda key, x: jax.random.normal(key, (2,)))
    kernel = Transport(wrap(exact), CouplingFlow(KEY, 2))
    with pytest.raises(TypeError, match="untouched target"):
        jmcmc.sample(KEY, lambda x: -x @ x / 2, np.zeros(2), kernel=kernel)
