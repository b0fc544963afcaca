import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import Sitewise, support
from jmcmc.kernels.proposals import Flip, Neighbour, Resample, Step, Swap
from tests.invariance import assert_invariant
from tests.kernels import finite

KEY = jax.random.key(0)


def bonds(labels):
    return jnp.cos(labels + 2.0 * jnp.roll(labels, 1))


def ring(labels):
    return bonds(labels).sum()


def ring_terms(labels):
    return bonds(labels) + jnp.roll(bonds(labels), -1)


def test_checkerboard_ising():
    draw = finite.exact_draws(finite.ising, finite.every_state((-1, 1), (4, 4), np.int8))
    kernel = Sitewise(Flip(), finite.ising_terms, finite.checkerboard(4))
    assert_invariant(kernel, finite.ising, draw, statistics=jnp.sum, num_chains=20_000)


@pytest.mark.parametrize(
    ("proposal", "colours", "bounds"),
    [
        (Resample(3), [0, 1, 0, 1, 7], None),
        (Step(2), range(5), support.interval(0, 2)),
        (Neighbour([[0, 1, 4], [1, 0, 0], [1, 0, 0]]), [0, 1, 0, 1, 2], None),
    ],
    ids=["categories", "bounded steps in many colours", "graph"],
)
def test_an_odd_ring(proposal, colours, bounds):
    draw = finite.exact_draws(ring, finite.every_state(range(3), (5,)))
    assert_invariant(Sitewise(proposal, ring_terms, colours), ring, draw, support=bounds)


def test_flips_that_cost_nothing_do_not_just_alternate():
    kernel = Sitewise(Flip(), lambda bits: 0.0 * bits)
    samples = jmcmc.sample(KEY, lambda bits: 0.0, np.zeros(2, bool), kernel=kernel)
    finite.assert_mean(samples.draws[..., 0] == samples.draws[..., 1], 0.5)


def test_nan_terms_are_rejected_and_reported():
    def terms(counts):
        return jnp.log(counts - 0.5) - counts

    draw = finite.exact_draws(lambda x: terms(x).sum(), finite.every_state(range(1, 30), (2,)))
    run = assert_invariant(Sitewise(Step(), terms), lambda x: terms(x).sum(), draw, num_steps=1)
    assert not run.info.is_nan[(run.before > 1).all(1)].any()
    assert run.info.is_nan[(run.before == 1).any(1)].mean() > 0.4
    assert (run.info.acceptance_probability[:, 0] == (run.before != run.after).mean(1)).all()


@pytest.mark.parametrize(
    ("terms", "colours", "message"),
    [
        (finite.ising_terms, finite.checkerboard(5), "different colours"),
        (lambda spins: finite.ising_terms(spins) / 2, np.arange(25).reshape(5, 5), "in full"),
        (finite.ising, None, "Do not sum"),
        (finite.ising_terms, finite.checkerboard(4), "colours has shape"),
    ],
)
def test_terms_or_colours_that_do_not_fit(terms, colours, message):
    with pytest.raises(ValueError, match=message):
        jmcmc.sample(KEY, finite.ising, -np.ones((5, 5)), kernel=Sitewise(Flip(), terms, colours))


def test_bad_input():
    kernel = Sitewise(Step(), ring_terms)
    with pytest.raises(TypeError, match="proposal must be"):
        Sitewise(Swap(), ring_terms)
    with pytest.raises(ValueError, match="its own block"):
        jmcmc.sample(KEY, lambda x: 0.0, {"a": 0, "b": 0}, kernel=kernel)
    with pytest.raises(TypeError, match="ties them together"):
        jmcmc.sample(KEY, ring, [0, 1, 2], kernel=kernel, support=support.ordered)
