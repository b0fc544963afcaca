import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

from jmcmc import markov
from jmcmc.markov import dense
from tests.markov.chains import (
    SIZE,
    Exact,
    as_rates,
    as_sparse,
    assert_close,
    awkward,
    birth_death,
    clusters,
    double_well,
    random_chain,
    shuffled,
    two_closed_classes,
)

F = np.cos(np.arange(SIZE))


def mean(P):
    return markov.stationary(P) @ np.cos(np.arange(len(P)))


gradient = jax.jit(jax.grad(mean))


def balanced(P):
    """The stationary distribution of a birth-death chain, in logarithms."""
    P = P.astype(np.longdouble)
    logs = np.concatenate([[0], np.cumsum(np.log(np.diag(P, 1) / np.diag(P, -1)))])
    return np.exp(logs - np.logaddexp.reduce(logs))


def test_every_probability_has_full_relative_accuracy(dtype):
    tolerance = 1e-13 if dtype == np.float64 else 1e-5
    for name, P in awkward().items():
        P = P.astype(dtype)
        exact = Exact(P).stationary()
        for form in (P, jnp.asarray(P), as_sparse(P), as_rates(P)):
            mass = markov.stationary(form)
            assert mass.dtype == dtype
            assert_close(mass, exact, tolerance, 1e-80, name)


def test_gradients_keep_that_accuracy(x64):
    for name, P in awkward().items():
        exact = Exact(P).stationary_gradient(F)
        assert_close(gradient(P), exact, 1e-10, 1e-60, name)


def test_gradient_across_a_barrier_too_high_for_refinement(x64):
    P = shuffled(double_well(1e-9))
    assert_close(gradient(P), Exact(P).stationary_gradient(F), 1e-10)


def test_gradients_of_chains_too_large_for_the_small_kernels(x64, monkeypatch):
    monkeypatch.setattr(dense, "_SMALL", 16)  # Exact arithmetic is slow on more states.
    for name, P in awkward(18).items():
        if name.endswith("shuffled"):
            exact = Exact(P).stationary_gradient(np.cos(np.arange(18)))
            assert_close(gradient(P), exact, 1e-10, 1e-60, name)


def test_second_derivatives_of_a_stiff_chain(x64):
    P, step = clusters(1e-14), 2.0**-100
    direction = P * np.sin(np.arange(SIZE**2)).reshape(P.shape) * (1 - np.eye(SIZE))
    exact = Exact(P)
    before = exact.stationary_gradient(F)
    nudge = step * direction.astype(object) + 0 * exact.generator
    exact.generator += nudge - np.diag(nudge.sum(1))
    change = jax.jit(lambda P: jax.jvp(jax.grad(mean), (P,), (direction,))[1])(P)
    assert_close(change, (exact.stationary_gradient(F) - before) / step, 1e-9)


def test_tiles_within_tiles(x64):
    size = 700
    queue = birth_death(0.4, 0.5, size)
    order = np.random.default_rng(0).permutation(size)
    assert_close(markov.stationary(queue[order][:, order]), balanced(queue)[order], 1e-13)
    P = random_chain(size)
    mass = np.asarray(markov.stationary(P))
    assert_close(mass @ P, mass, 1e-13)
    P[:5] = np.pad(random_chain(5), ((0, 0), (0, size - 5)))
    assert_close(markov.stationary(P), np.pad(Exact(P[:5, :5]).stationary(), (0, size - 5)), 1e-13)


def test_a_queue_is_exact_down_to_underflow():
    P = birth_death(5e-4, 0.5, 120).astype(np.float32)
    for order in (np.arange(120), np.arange(120)[::-1], np.random.default_rng(0).permutation(120)):
        assert_close(markov.stationary(P[order][:, order]), balanced(P)[order], 1e-5, 1e-37)


def test_known_answers(x64):
    assert_close(markov.stationary(birth_death(0.1, 0.9, 40))[-1], 5.412397e-38, 1e-7)
    assert_close(markov.stationary([[1, 1e-17], [2e-17, 1]]), [2 / 3, 1 / 3], 1e-15)
    assert_close(markov.stationary([[1]]), [1], 0)


def test_a_barrier_below_the_float_range_loses_no_well():
    P = double_well(1e-12).astype(np.float32)
    jitted = jax.jit(markov.stationary)
    for seed in range(20):
        order = np.random.default_rng(seed).permutation(SIZE) if seed else np.arange(SIZE)
        for solve in (markov.stationary, jitted, lambda P: markov.stationary(as_sparse(P))):
            assert_close(solve(P[order][:, order]), balanced(P)[order], 1e-5, 1e-37)


def test_batches_match_and_a_bad_member_spoils_only_itself(x64):
    good = np.stack([*awkward().values()] * 5)
    batch = np.concatenate([good, [two_closed_classes(), 2 * random_chain()]]).reshape(
        2, 46, 12, 12
    )
    values, slopes = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(mean))))(batch)
    values, slopes = values.ravel(), slopes.reshape(-1, SIZE, SIZE)
    assert np.isnan(values[-2:]).all() and np.isnan(slopes[-2:]).all()
    assert_close(slopes[:-2], [gradient(P) for P in good], 1e-10, 1e-60)
    assert_close(values[:-2], [markov.stationary(P) @ F for P in good], 0, 1e-13)


def test_batches_of_tiny_chains(x64):
    chains = [*awkward(6).values()]
    masses = jax.vmap(markov.stationary)(np.stack([*chains * 20, np.eye(6)]))
    assert_close(masses[:-1], [Exact(P).stationary() for P in chains] * 20, 1e-13, 1e-80)
    assert np.isnan(masses[-1]).all()


def test_several_closed_classes(x64):
    with pytest.raises(ValueError, match=r"not unique.*stationary_distributions"):
        markov.stationary([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]])
    P = two_closed_classes()
    expected = np.zeros((2, SIZE))
    expected[0, 4:8], expected[1, 8:] = (
        Exact(P[k : k + 4, k : k + 4]).stationary() for k in (4, 8)
    )
    for form in (P, as_sparse(P)):
        assert_close(markov.stationary_distributions(form), expected, 1e-13)
        with pytest.raises(ValueError, match="not unique"):
            markov.stationary(form)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(markov.stationary_distributions)(P)


def test_the_dense_path_lowers_for_a_gpu_at_full_precision():
    def smooth(P):
        parts = markov.stationary(P), markov.hitting_times(P, 0), markov.spectral_gap(P)
        return sum(part.sum() for part in parts)

    def everything(P):
        rest = markov.limiting(P, 0), markov.mixing_time(P), markov.hitting_probabilities(P, 0)
        return jax.grad(smooth)(P), rest

    traced = jax.jit(everything).trace(random_chain(70))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
    assert "callback" not in program and "lapack" not in program


def test_closed_classes_of_very_different_spreads_keep_their_digits(x64):
    """The lowest state of the second class has 1e-300 of its mass, and that of the third 1e-3."""
    blocks = [birth_death(up, down, 4) for up, down in ((1e-100, 0.5), (0.5, 1e-100), (0.5, 0.05))]
    rows = markov.stationary_distributions(linalg.block_diag(*blocks))
    exact = [(block[0, 1] / block[1, 0]) ** np.arange(4) for block in blocks]
    assert_close(rows, linalg.block_diag(*(mass / mass.sum() for mass in exact)), 1e-13)
