"""What is particular to NUTS. Its invariance is tested with the other continuous kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc.core.noise import Noise
from jmcmc.kernels.nuts import NUTS
from tests.invariance import assert_invariant

MAX_DEPTH, NUM_CHAINS, STEP_SIZE = 5, 2000, 0.3
SCALES = np.float32([0.4, 1, 4])


def logdensity(x):
    return -jnp.sum((x / SCALES) ** 2) / 2


@pytest.fixture(scope="module")
def transitions():
    """Each chain's result from ``advance``, and its trees from extending it to the full depth."""
    kernel, rng = NUTS(STEP_SIZE, max_depth=MAX_DEPTH), np.random.default_rng(0)

    def run(position, noise):
        state = kernel.init(None, logdensity, position)
        # With its own counter, as when each chain starts a transition at its own time.
        first = kernel.begin(noise, logdensity, state)
        first = first._replace(size=first.size + (position[0] == np.inf))
        last, trees = jax.lax.scan(
            lambda tree, _: (kernel.extend(logdensity, state, tree), tree),
            first,
            length=2**MAX_DEPTH,
        )
        extended = kernel.finish(logdensity, state, last)
        return kernel.advance(noise, logdensity, state), extended, trees

    positions, velocities = rng.normal(size=(2, NUM_CHAINS, 3))
    noise = Noise(velocities, rng.random((NUM_CHAINS, 4)))
    return jax.device_get(jax.jit(jax.vmap(run))(SCALES * positions, noise))


def test_waiting_for_other_chains_changes_nothing(transitions):
    advanced, extended, _ = transitions
    for first, second in zip(*map(jax.tree.leaves, (advanced, extended)), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-4)


def recursive_trajectory(position, velocity, directions):
    """The leaves that the textbook recursion makes, and those of them that it may choose."""
    made = []

    def leapfrog(leaf, step):
        velocity = leaf[1] - step / 2 * leaf[0] / SCALES**2
        position = leaf[0] + step * velocity
        made.append((position, velocity - step / 2 * position / SCALES**2))
        return made[-1]

    def has_turned(leaves):
        inner = sum((velocity for _, velocity in leaves[1:-1]), np.zeros(3))
        return min(inner @ leaves[0][1], inner @ leaves[-1][1]) < 0

    def build(end, step, depth):
        if depth == 0:
            return [leapfrog(end, step)]
        first = build(end, step, depth - 1)
        second = first and build(first[-1], step, depth - 1)
        return first + second if second and not has_turned(first + second) else []

    tree = [(position.astype(float), velocity.astype(float))]
    for depth, direction in enumerate(directions):
        branch = build(tree[-1 if direction > 0 else 0], direction * STEP_SIZE, depth)
        tree = tree + branch if direction > 0 else branch[::-1] + tree
        if not branch or has_turned(tree):
            break
    return made, tree


def test_trees_are_those_of_the_recursion(transitions):
    (state, info), _, trees = transitions
    directions = np.sign(trees.step_size[:, 2 ** np.arange(MAX_DEPTH) - 1])
    assert abs(directions[:, 1:].mean(0)).max() < 5 / NUM_CHAINS**0.5

    def energy(position, velocity):
        return np.sum((position / SCALES) ** 2 + velocity**2) / 2

    for chain in range(200):
        start = trees.front.point.coordinates[chain, 0], trees.front.velocity[chain, 0]
        made, tree = recursive_trajectory(*start, directions[chain])
        assert info.num_evaluations[chain] == len(made)
        assert min(abs(position - state.position[chain]).max() for position, _ in tree) < 1e-4
        acceptance = np.mean([min(1, np.exp(energy(*start) - energy(*leaf))) for leaf in made])
        assert info.acceptance_probability[chain] == pytest.approx(acceptance, abs=1e-4)
    assert {3, 7, 11, 15, 23, 31} <= set(info.num_evaluations)


def test_progressive_sampling_is_biased_away_from_the_start():
    """Where all weights are equal, the choice is uniform over the last half of the tree."""
    kernel, num_chains = NUTS(1.0, max_depth=3), 20_000

    def offset(uniforms):
        state = kernel.init(None, lambda x: 0 * x, 0.0)
        return kernel.advance(Noise(jnp.ones(1), uniforms), lambda x: 0 * x, state)[0].position

    offsets = jax.jit(jax.vmap(offset))(np.random.default_rng(0).random((num_chains, 4)))
    frequencies = np.bincount(np.abs(offsets).astype(int), minlength=8) / num_chains
    expected = np.array([0, 1, 2, 3, 4, 3, 2, 1]) / 16
    assert (abs(frequencies - expected) <= 5 * np.sqrt(expected / num_chains)).all()


def test_no_step_size_misses_the_turn_on_a_gaussian():
    def normal(x):
        return -jnp.sum(x**2) / 2

    def length(step_size, position, velocity):
        kernel = NUTS(step_size, max_depth=8)
        state = kernel.init(None, normal, position)
        return kernel.advance(Noise(velocity, jnp.full(4, 0.5)), normal, state)[1].num_evaluations

    step_sizes = np.linspace(0.08, 0.5, 200)
    starts = np.random.default_rng(0).normal(size=(2, 200, 500))
    times = step_sizes * np.asarray(jax.jit(jax.vmap(length))(step_sizes, *starts))
    assert (times > 0.9 * np.pi).all() and (times < 1.1 * 2 * np.pi + step_sizes).all()


def test_divergences_are_reported_and_leave_the_target_invariant():
    def draw(rng, n):
        return rng.choice([-1, 1], n) * rng.gamma(1 / 8, size=n) ** (1 / 8)

    run = assert_invariant(NUTS(0.5, max_depth=4), lambda x: -(x**8), draw, num_chains=30_000)
    assert 0.05 < run.info.is_divergent.mean() < 0.95
    assert not run.info.is_outside.any()
    has_moved = run.before != run.after
    np.testing.assert_array_equal(run.info.is_accepted.any(1), has_moved)


def test_depth_is_not_mistaken_for_a_number_of_steps():
    with pytest.raises(ValueError, match="counts doublings"):
        NUTS(max_depth=1024)
