"""The Ising model's phase transition: ``python examples/ising.py``.

All temperatures run at once under ``vmap``. The picture is saved as ``ising.png``.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc

BETAS = np.array([0.25, 0.35, 0.4, 0.43, 0.45, 0.5, 0.6])


def exact_magnetisation(beta):
    """Of the infinite lattice, whose critical point is β = 0.4407."""
    return np.maximum(1 - np.sinh(2 * beta) ** -4, 0) ** 0.125


def simulate(key, beta, side, thin):
    def terms(spins):
        neighbours = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return beta * spins * neighbours

    checkerboard = np.indices((side, side)).sum(0) % 2
    return jmcmc.sample(
        key,
        lambda spins: terms(spins).sum() / 2,  # Each bond is in the terms of two sites.
        np.ones((side, side), np.int8),
        kernel=jmcmc.Sitewise(jmcmc.proposals.Flip(values=(-1, 1)), terms, checkerboard),
        num_warmup=100 * thin,
        thin=thin,
        record=lambda spins: abs(spins.mean()),
    )


def draw(samples, path):
    import matplotlib.pyplot as plt

    layout = [["curve"] * len(BETAS), list(map(str, BETAS))]
    figure, axes = plt.subplot_mosaic(layout, height_ratios=[3, 1], layout="constrained")
    grid = np.linspace(BETAS[0], BETAS[-1], 1000)
    axes["curve"].plot(grid, exact_magnetisation(grid), label="Infinite lattice")
    axes["curve"].plot(BETAS, samples.draws.mean((1, 2)), "o", label="Sampled")
    axes["curve"].set(xlabel="β", ylabel="Absolute magnetisation")
    axes["curve"].legend()
    for name, lattices in zip(layout[1], samples.state.position, strict=True):
        axes[name].imshow(lattices[0], cmap="binary", vmin=-1, vmax=1)
        axes[name].set(title=f"β = {name}", xticks=[], yticks=[])
    figure.savefig(path)
    plt.close(figure)


def main(side=32, thin=40, picture="ising.png"):
    keys = jax.random.split(jax.random.key(0), len(BETAS))
    samples = jax.vmap(lambda key, beta: simulate(key, beta, side, thin))(keys, BETAS)
    print("   β  sampled  infinite lattice  ok")
    for beta, draws, ok in zip(BETAS, np.asarray(samples.draws), samples.ok, strict=True):
        print(f"{beta:4.2f}  {draws.mean():7.3f}  {exact_magnetisation(beta):16.3f}  {ok}")
    draw(samples, picture)
    return samples


if __name__ == "__main__":
    main()
