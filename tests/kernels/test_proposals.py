import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jmcmc
from jmcmc import Metropolis, markov, support
from jmcmc.core.arrays import replace
from jmcmc.kernels.proposals import Flip, InformedFlip, Neighbour, Resample, Step, Swap
from tests.invariance import assert_invariant
from tests.kernels import finite

KEY = jax.random.key(0)
GRAPH = np.array(
    [[0, 1, 1, 3, 1], [2, 0, 0, 0, 0], [1, 0, 1, 1, 0], [1, 0, 5, 0, 0], [1, 0, 0, 0, 0]]
)


def rugged(position):
    """Bounded, and with no symmetry among sites or values."""
    flat = jnp.ravel(position).astype(float)
    return jnp.sin(3 * flat @ np.sqrt(np.arange(2, 2 + flat.size)))


def assignment_change(position, index, value):
    return rugged(position.at[index].set(value)) - rugged(position)


def swap_change(position, first, second):
    return assignment_change(position, jnp.stack([first, second]), position[[second, first],])


def one_site_at_a_time(moves, num_sites):
    """The proposal matrix that applies ``moves`` to a random site."""
    identities = [np.eye(len(moves) ** count) for count in range(num_sites)]
    pairs = zip(identities, reversed(identities), strict=True)
    return sum(np.kron(np.kron(left, moves), right) for left, right in pairs) / num_sites


def steps(count, max_step):
    moves = sum(np.eye(count, k=k) + np.eye(count, k=-k) for k in range(1, max_step + 1))
    return (moves + np.diag(2 * max_step - moves.sum(1))) / (2 * max_step)


def assert_exact(proposal, states, offered, **options):
    draw = finite.exact_draws(rugged, states)
    run = assert_invariant(Metropolis(proposal), rugged, draw, num_steps=1, **options)
    matrix = markov.metropolis(finite.log_weights(rugged, states), offered)
    finite.assert_transitions(run, states, matrix)
    return run


FLIPS = 1 - np.eye(2)
WALK = GRAPH / GRAPH.sum(1, keepdims=True)
BOUNDS = {"support": support.interval(-1, 3)}
SITE_CASES = {
    "booleans": (Flip(), (False, True), (3,), FLIPS, {}),
    "bits": (Flip(), (0, 1), (3,), FLIPS, {}),
    "spins with change": (
        Flip(change=lambda spins, index: assignment_change(spins, index, -spins[index])),
        (-1.0, 1.0),
        (2, 2),
        FLIPS,
        {},
    ),
    "categories": (Resample(4), range(4), (2,), (1 - np.eye(4)) / 3, {}),
    "bounded scalar": (Step(2), range(-1, 4), (), steps(5, 2), BOUNDS),
    "bounded with change": (
        Step(change=assignment_change),
        range(-1, 4),
        (2,),
        steps(5, 1),
        BOUNDS,
    ),
    "dense graph": (Neighbour(GRAPH.tolist()), range(5), (), WALK, {}),
    "sparse graph with change": (
        Neighbour(sparse.csr_matrix(GRAPH), change=assignment_change),
        range(5),
        (2,),
        WALK,
        {},
    ),
}


@pytest.mark.parametrize("case", SITE_CASES)
def test_moves_of_one_site_follow_the_exact_matrix(case):
    proposal, values, shape, moves, options = SITE_CASES[case]
    states = finite.every_state(values, shape, jnp.result_type(values[0]))
    run = assert_exact(proposal, states, one_site_at_a_time(moves, states[0].size), **options)
    assert (run.info.num_evaluations == (proposal.change is None)).all()


@pytest.mark.parametrize("change", [None, swap_change])
def test_swaps_follow_the_exact_matrix(change):
    states = np.array(list(itertools.permutations(range(4))), np.int32)
    distance = (states[:, None] != states).sum(2)
    assert_exact(Swap(change=change), states, (distance == 0) / 4 + (distance == 2) / 8)


def test_steps_do_not_wrap_round_their_dtype():
    def ends(count):
        return jnp.where((count < 2) | (count > 253), 0.0, -jnp.inf)

    draw = finite.exact_draws(ends, np.arange(256, dtype=np.uint8))
    run = assert_invariant(Metropolis(Step()), ends, draw, num_chains=2000)
    assert ((run.before < 2) == (run.after < 2)).all()


@pytest.mark.parametrize("slope", [0.0, 0.5])
def test_only_a_chain_that_would_alternate_is_made_lazy(slope):
    square = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)
    kernel = Metropolis(Neighbour(square))
    samples = jmcmc.sample(KEY, lambda x, a: a * x, 0, args=(slope,), kernel=kernel, thin=20)
    weights = np.exp(slope * np.arange(4))
    finite.assert_mean(samples.draws[..., None] == np.arange(4), weights / weights.sum())
    assert samples.kernel.is_lazy == (slope == 0)


def test_spins_resume_from_all_ones():
    def run():
        samples = jmcmc.sample(KEY, lambda x: 20.0 * x, -1, kernel=Metropolis(Flip()))
        return jmcmc.resume(lambda x: -20.0 * x, samples)

    with pytest.warns(jmcmc.SamplingWarning, match="never moved"):
        assert np.all(run().draws == -1)


def test_sweeps_do_not_freeze_a_site_that_is_free():
    kernel = jmcmc.Gibbs([Metropolis(Flip())])
    samples = jmcmc.sample(KEY, lambda bits: 1.0 * bits[0], [0, 0], kernel=kernel, thin=2)
    assert samples.kernel.kernels[0].is_sweep
    finite.assert_mean(samples.draws, [1 / (1 + np.exp(-1)), 0.5])


def test_floats_cannot_have_closed_bounds():
    with pytest.raises(TypeError, match="Write integers"):
        jmcmc.sample(KEY, rugged, 2.0, kernel=Metropolis(Step()), **BOUNDS)


@pytest.mark.parametrize("is_sweep", [False, True])
def test_several_moves_over_several_arrays(is_sweep):
    def logdensity(position):
        return rugged(jnp.append(position["row"], position["single"]))

    def draw(rng, n):
        states = finite.exact_draws(rugged, finite.every_state(range(5), (3,)))(rng, n)
        return {"row": states[:, :2], "single": states[:, 2].astype(np.int8)}

    kernel = replace(Metropolis(Neighbour(GRAPH), num_moves=3), is_sweep=is_sweep)
    run = assert_invariant(kernel, logdensity, draw)
    assert (run.info.num_evaluations == 3).all()


def test_informed_flips_are_invariant_where_the_gradient_misleads():
    draw = finite.exact_draws(rugged, finite.every_state((-1, 1), (5,), np.float32))
    assert_invariant(Metropolis(InformedFlip(rate=0.6)), rugged, draw)


def test_informed_flips_tune_themselves_to_move_many_sites():
    fields = np.linspace(-2, 2, 200)
    samples = jmcmc.sample(
        KEY, lambda bits: bits @ fields, np.zeros(200), kernel=Metropolis(InformedFlip())
    )
    finite.assert_mean(samples.draws, 1 / (1 + np.exp(-fields)))
    assert (np.diff(samples.draws, axis=1) != 0).sum(2).mean() > 40


def test_a_traced_graph_gives_the_same_moves_and_a_bad_one_spoils_only_itself():
    def run(graph):
        kernel = Metropolis(Neighbour(graph))
        return jmcmc.sample(KEY, rugged, 0, kernel=kernel, num_warmup=0, thin=20)

    samples = jax.vmap(run)(np.stack([GRAPH, np.triu(GRAPH)]))
    assert samples.ok.tolist() == [True, False]
    weights = np.exp(finite.log_weights(rugged, np.arange(5)))
    finite.assert_mean(samples.draws[0][..., None] == np.arange(5), weights / weights.sum())


@pytest.mark.parametrize(
    ("proposal", "start", "error", "message"),
    [
        (Flip(), np.ones(3), ValueError, "could be bits or spins"),
        (Flip(), [0, 1, 2], ValueError, "one of two values"),
        (Flip((-1, 1)), np.ones(3, np.uint8), TypeError, "cannot hold"),
        (Resample(3), [1, 2, 3], ValueError, "one of 0, …, 2"),
        (Resample(300), np.zeros(3, np.int8), TypeError, "labels up to 299"),
        (Neighbour(GRAPH), 5, ValueError, "among its nodes"),
        (Step(), True, TypeError, "use Flip"),
        (Swap(), np.zeros((2, 2)), ValueError, "entries of a vector"),
        (InformedFlip(), [0, 1], TypeError, "Write floats"),
        (Step(change=lambda *move: -assignment_change(*move)), [0, 1], ValueError, "disagrees"),
        (Step(change=lambda position, *edit: position), [0, 1], ValueError, "return a scalar"),
    ],
)
def test_a_start_or_change_that_does_not_fit(proposal, start, error, message):
    with pytest.raises(error, match=message):
        jmcmc.sample(KEY, rugged, start, kernel=Metropolis(proposal))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Metropolis(Flip), TypeError, "an instance"),
        (lambda: Flip((1, 1)), ValueError, "two different"),
        (lambda: Flip(change=1), TypeError, r"change\(position, index\)"),
        (lambda: InformedFlip(rate=1), ValueError, "between 0 and 1"),
        (lambda: Resample(1), ValueError, "at least 2"),
        (lambda: Neighbour(GRAPH[1:]), ValueError, "square"),
        (lambda: Neighbour(np.triu(GRAPH)), ValueError, r"adjacency\[0, 1\].*adjacency.T"),
        (lambda: Neighbour(-GRAPH), ValueError, "at least 0"),
        (lambda: Neighbour(0 * GRAPH), ValueError, "one edge"),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()
