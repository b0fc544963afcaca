import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from scipy import sparse

from jmcmc import markov
from tests.markov.chains import (
    SIZE,
    Exact,
    as_rates,
    as_sparse,
    assert_close,
    birth_death,
    clusters,
    complete,
    periodic,
    random_chain,
    shuffled,
    two_closed_classes,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

value_and_gradient = jax.jit(jax.value_and_grad(markov.spectral_gap))


def numpy_gap(P):
    return 1 - np.sort(np.abs(np.linalg.eigvals(P)))[-2]


def test_values_and_gradients(x64):
    flipping = 0.9 * periodic(2) + 0.1 * random_chain()
    for P in (random_chain(), random_chain(density=0.2), birth_death(0.1, 0.4), flipping):
        direction = 1e-6 * (random_chain(seed=1) - np.eye(SIZE))
        change = (numpy_gap(P + direction) - numpy_gap(P - direction)) / 2
        sparse_result = jax.value_and_grad(lambda P: markov.spectral_gap(as_sparse(P)))(P)
        for gap, slopes in (value_and_gradient(P), sparse_result):
            assert_close(gap, numpy_gap(P), 1e-11)
            assert_close((slopes * direction).sum(), change, 1e-4)


def test_chains_that_never_mix_have_no_gap(x64):
    for P in (periodic(3), two_closed_classes(), np.eye(SIZE), np.roll(np.eye(SIZE), 1, 1)):
        assert value_and_gradient(P)[0] == markov.spectral_gap(as_sparse(P)) == 0
    assert np.isnan(value_and_gradient(2 * random_chain())[0])


def test_a_tiny_gap_keeps_its_digits(x64):
    P = clusters(1e-14)
    values = mpmath.eig(mpmath.matrix(Exact(P).generator.tolist()), right=False)
    gap, slopes = value_and_gradient(P)
    assert_close(gap, sorted(1 - abs(1 + value) for value in values)[1], 1e-11)
    assert_close((slopes * P).sum(), gap, 1e-9)  # Halving every move halves the gap.


@pytest.mark.parametrize("size", [SIZE, 5_000])
def test_a_queue_with_drift(size, x64):
    """Its eigenvalues are too ill-conditioned to find without symmetrising."""
    weights = sparse.diags_array([1e-4, 0.5], offsets=[1, -1], shape=(size, size))
    P = weights + sparse.diags_array(1 - weights.sum(1))
    expected = 0.5001 - 2 * np.sqrt(5e-5) * np.cos(np.pi / size)
    if size == SIZE:
        assert_close(value_and_gradient(P.toarray())[0], expected, 1e-13)
        P = as_rates(P.toarray())
    assert_close(markov.spectral_gap(P), expected, 1e-9)


def test_large_sparse_chains():
    P = complete(0.5 * random_chain(150, density=0.03))
    assert_close(markov.spectral_gap(sparse.csr_array(P)), numpy_gap(P), 1e-5)
    assert_close(
        markov.spectral_gap(sparse.csr_array(birth_death(0.5, 0.5, 300))),
        1 - np.cos(np.pi / 300),
        1e-5,
    )


def test_second_derivatives(x64):
    P, direction = random_chain(), random_chain(seed=1) - np.eye(SIZE)
    change = jax.jvp(lambda P: value_and_gradient(P)[1], (P,), (direction,))[1]
    after, before = (value_and_gradient(P + step * direction)[1] for step in (1e-6, -1e-6))
    assert_close(change, (after - before) / 2e-6, 1e-5, 1e-6)


def test_optax_finds_the_fastest_mixing_chain_on_a_path(x64):
    def walk(logits):
        moves = jnp.diag(jax.nn.sigmoid(logits) / 2, 1)
        return moves + moves.T + jnp.diag(1 - (moves + moves.T).sum(1))

    @jax.jit
    def climb(logits, state, slopes):
        updates, state = optimizer.update(jax.vjp(walk, logits)[1](-slopes)[0], state)
        return logits + updates, state, walk(logits + updates)

    optimizer, logits = optax.adam(0.3, b2=0.9), np.linspace(-2, 1, SIZE - 1)
    state, slopes = optimizer.init(logits), np.zeros((SIZE, SIZE))
    for _ in range(100):
        logits, state, P = climb(logits, state, slopes)
        gap, slopes = value_and_gradient(np.asarray(P))
    assert_close(gap, 1 - np.cos(np.pi / SIZE), 1e-3)


def test_a_drift_that_the_stationary_mass_does_not_show(x64):
    """Towards an absorbing state, in an order that hides the band from LAPACK."""
    weights = birth_death(1e-4, 0.5, SIZE)
    weights[0] = 0
    P = shuffled(complete(weights))
    transient = complete(weights)[1:, 1:]
    expected = 1 - np.linalg.eigvalsh(np.sqrt(transient * transient.T)).max()
    gap, slopes = value_and_gradient(P)
    assert_close([gap, (slopes * P).sum(), markov.spectral_gap(as_sparse(P))], expected, 1e-10)


def test_a_slow_drift_beside_one_fast_move(x64):
    weights = 1e-10 * birth_death(1e-4, 0.5)
    weights[0], weights[-1, -2] = 0, 0.5
    P = shuffled(complete(weights))
    values = mpmath.eig(mpmath.matrix(Exact(P).generator.tolist()), right=False)
    assert_close(markov.spectral_gap(P), sorted(-value.real for value in values)[1], 1e-4)


def test_the_gradient_of_a_queue_whose_masses_leave_the_range():
    up, down = 1e-5, 0.5
    slopes = value_and_gradient(birth_death(up, down))[1]
    assert_close(np.diag(slopes, 1).sum(), 1 - np.sqrt(down / up) * np.cos(np.pi / SIZE), 1e-3)


def test_a_long_jordan_block_is_exact_or_refused(x64):
    dying = shuffled(birth_death(0, 0.3))
    assert_close(markov.spectral_gap(dying), 0.3, 1e-14)
    streak = 0.5 * np.eye(SIZE, k=1)  # Forgets its start in SIZE steps, so its gap is 1.
    streak[:, 0] = streak[-1, -1] = 0.5
    with pytest.raises(ValueError, match="rounding in float64 scatters"):
        markov.spectral_gap(shuffled(streak))
