"""The picture in the README: a chain that is sampled, one that is solved, and one that is tuned.

python examples/overview.py docs/images/overview.png
"""

import io
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from PIL import Image

import jmcmc
from jmcmc import markov, plots

WEATHER = [[0.7, 0.3, 0.0], [0.3, 0.4, 0.3], [0.2, 0.3, 0.5]]


def banana(position):
    x, y = position["x"], position["y"]
    return -(x**2) / 2 - (y - x**2 / 2) ** 2


def main(path, num_steps=400):
    """Save the picture, and return the draws and the stationary distribution that it shows."""
    key = jax.random.key(0)
    samples = jmcmc.sample(key, banana, {"x": 0.0, "y": 0.0})
    stationary = markov.stationary(WEATHER).tolist()
    _, history = jmcmc.tune(
        key,
        jmcmc.MALA(scale=jnp.eye(2)),
        lambda x: -(x[0] ** 2) / 2000 - (x[1] - x[0]) ** 2,
        jnp.zeros(2),
        num_steps=num_steps,
    )

    figure = plt.figure(figsize=(11, 3.8), layout="constrained")
    parts = figure.subfigures(1, 3, wspace=0.06)
    names = ["sun", "cloud", "rain"]
    labels = [f"{name} {share:.0%}" for name, share in zip(names, stationary, strict=True)]
    plots.pairs(samples, figure=parts[0])
    plots.chain_graph(WEATHER, labels, figure=parts[1])
    plots.tuning(history, figure=parts[2])
    for part, title in zip(parts, ["Sample", "Solve", "Differentiate"], strict=True):
        part.suptitle(title, fontsize="x-large", fontweight="bold", color="black")

    full_colour = io.BytesIO()
    figure.savefig(full_colour, dpi=130)
    plt.close(figure)
    Image.open(full_colour).convert("RGB").quantize(128).save(path, optimize=True)
    return samples.draws, stationary


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "overview.png")
