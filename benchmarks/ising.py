"""The 64 × 64 Ising model near its critical point, against THRML and BlackJAX.

    python -m benchmarks.ising

Each sampler runs four chains from the same equilibrated lattices and records the energy and the
absolute magnetisation. The score is the lesser of their effective sample sizes, per second of a
compiled run. A last table shows that a move with ``change`` costs the same on any lattice.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks.timing import first_and_repeated, print_table, print_target, timed

SIDE = 64
BETA = 0.43
NUM_CHAINS = 4
SWEEPS_PER_DRAW = 10


def logdensity(spins):
    return BETA * jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def terms(spins):
    neighbours = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return BETA * spins * neighbours


def change(spins, index):
    (row, column), side = index, len(spins)
    vertical = spins[(row + 1) % side, column] + spins[row - 1, column]
    horizontal = spins[row, (column + 1) % side] + spins[row, column - 1]
    return -2 * BETA * spins[index] * (vertical + horizontal)


def measure(spins):
    return jnp.stack([-logdensity(spins) / BETA / spins.size, abs(spins.mean())])


COLOURS = np.indices((SIDE, SIDE)).sum(0) % 2
CHECKERBOARD = jmcmc.Sitewise(jmcmc.proposals.Flip((-1, 1)), terms, COLOURS)


def with_jmcmc(kernel, num_draws, thin):
    def run(key, starts):
        options = {"num_warmup": 0, "num_draws": num_draws, "thin": thin, "record": measure}
        return jmcmc.sample(key, logdensity, starts, kernel=kernel, chain_axis=0, **options)

    return jax.jit(run)


def over_chains(run_chain):
    return jax.jit(
        lambda key, starts: jax.vmap(run_chain)(jax.random.split(key, NUM_CHAINS), starts)
    )


def with_thrml(num_draws):
    import thrml
    from thrml.models import IsingEBM, IsingSamplingProgram

    nodes = [thrml.SpinNode() for _ in range(SIDE**2)]
    numbers = np.arange(SIDE**2).reshape(SIDE, SIDE)
    edges = [
        (nodes[here], nodes[there])
        for axis in (0, 1)
        for here, there in zip(numbers.flat, np.roll(numbers, 1, axis).flat, strict=True)
    ]
    model = IsingEBM(nodes, edges, jnp.zeros(len(nodes)), jnp.ones(len(edges)), jnp.array(BETA))
    halves = [numbers[colour == COLOURS] for colour in (0, 1)]
    blocks = [thrml.Block([nodes[site] for site in half]) for half in halves]
    program = IsingSamplingProgram(model, blocks, [])
    schedule = thrml.SamplingSchedule(0, num_draws, SWEEPS_PER_DRAW)

    def run_chain(key, start):
        first = [start.ravel()[half] > 0 for half in halves]
        (draws,) = thrml.sample_states(key, program, schedule, first, [], [thrml.Block(nodes)])
        return jax.vmap(measure)(2 * draws.reshape(-1, SIDE, SIDE).astype(np.int8) - 1)

    return over_chains(run_chain)


def with_blackjax(num_draws):
    import blackjax

    def flip(key, spins):
        site = jax.random.randint(key, (), 0, spins.size)
        return spins.ravel().at[site].multiply(-1).reshape(spins.shape)

    algorithm = blackjax.rmh(logdensity, flip)

    def sweep(state, key):
        keys = jax.random.split(key, SIDE**2)
        state, _ = jax.lax.scan(lambda old, key: (algorithm.step(key, old)[0], None), state, keys)
        return state, measure(state.position)

    return over_chains(
        lambda key, start: jax.lax.scan(
            sweep, algorithm.init(start), jax.random.split(key, num_draws)
        )[1]
    )


def sweeps_per_second(run, starts, num_sweeps):
    """The draws of a run, and its speed once compiled."""
    key = jax.random.key(1)
    result, seconds = timed(run.lower(key, starts).compile(), key, starts)
    return getattr(result, "draws", result), num_sweeps / seconds


def score(name, run, starts, num_sweeps):
    draws, speed = sweeps_per_second(run, starts, num_sweeps)
    ess = float(jmcmc.diagnostics.ess(draws).min())
    energy, magnetisation = np.mean(draws, (0, 1)).tolist()
    return name, round(speed), ess, ess * speed / num_sweeps, energy, magnetisation


def seconds_per_move(side, num_moves=100_000):
    kernel = jmcmc.Metropolis(jmcmc.proposals.Flip((-1, 1), change=change), num_moves)
    keys, spins = jax.random.split(jax.random.key(0), NUM_CHAINS), np.ones((side, side), np.int8)
    state = jax.jit(jax.vmap(lambda key: kernel.init(key, logdensity, spins)))(keys)
    step = jax.jit(jax.vmap(lambda key, state: kernel.step(key, logdensity, state)))
    return first_and_repeated(step, keys, state, repeats=2)[1] / (num_moves * NUM_CHAINS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=10_000)
    num_draws = parser.parse_args().draws
    ordered = np.ones((NUM_CHAINS, SIDE, SIDE), np.int8)
    ours = with_jmcmc(CHECKERBOARD, num_draws, SWEEPS_PER_DRAW)
    warm_up = with_jmcmc(CHECKERBOARD, 1000, SWEEPS_PER_DRAW)
    starts = warm_up(jax.random.key(0), ordered).state.position

    num_sweeps = num_draws * SWEEPS_PER_DRAW
    runs = {"jmcmc, Sitewise": ours, "THRML, block Gibbs": with_thrml(num_draws)}
    header = ["Sampler", "Sweeps/s", "ESS", "ESS/s", "Energy", "Magnetisation"]
    rows = print_table(header, (score(name, run, starts, num_sweeps) for name, run in runs.items()))
    # Too slow to reach a measurable ESS, so it is credited with the better ESS per sweep above.
    speed = sweeps_per_second(with_blackjax(20), starts, 20)[1]
    credited = speed * max(row[2] for row in rows) / num_sweeps
    print(f"\nBlackJAX, single-site Metropolis: {speed:.3g} sweeps/s, at most {credited:.3g} ESS/s")
    print_target("ESS/s over the faster peer", rows[0][3] / max(rows[1][3], credited), 2)

    print()
    moves = ((f"{side} × {side}", 1e9 * seconds_per_move(side)) for side in (16, 64, 1024))
    print_table(["Lattice", "Nanoseconds a move, with change"], moves)


if __name__ == "__main__":
    main()
