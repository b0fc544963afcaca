"""Breaking a substitution cipher: ``python examples/cipher.py``.

A key is a permutation of the alphabet, scored by how likely the pairs of letters that it decodes
are in English. A single chain often sticks at a nearly right key; tempering frees it.
"""

import re
import string

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc

ALPHABET = string.ascii_lowercase + " "

ENGLISH = """
The village stood where the river left the hills, and for most of the year nothing happened there.
People kept bees, mended their walls, and argued about the price of wool. Every morning the baker
opened her shop before it was light, and by seven the smell of bread had reached the school. The
children would stop at her window to count the buns, though they knew quite well that there were
always just six dozen. In winter the road was often blocked by snow, and then the post came up from
the valley on the back of a patient brown horse. Nobody could remember who had first thought of
building a bridge. Some said it was the doctor, who was tired of getting his boots wet, and others
gave the credit to a young woman who had been away to study in the city. She came home with a box of
books and a habit of asking questions. Why should we walk five miles to the ford, she wanted to
know, when the market is only a few hundred yards from our own front doors? The old men laughed, but
they could not find an answer, and by the next spring they were helping her to measure the banks.
The work took three summers. They cut the stone from a quarry above the church and brought it down
in carts, which broke so often that the smith grew rich. Twice a flood carried off the wooden frame,
and once the whole company gave up for a month because of a quarrel over whose turn it was to cook.
But the arch rose a little higher every week, and at last there came an evening when only one gap
was left. Everybody walked down to watch. The final block was lowered into its place, the props were
knocked away, and for a long moment no one dared to speak or move. Then a small black dog trotted
over to the other side, looked back in surprise at the crowd, and lay down in the sun. After that
the village changed very quickly. Strangers began to arrive with things to sell, and a few of them
stayed. There was soon an inn, a second shop, and even a newspaper, which appeared whenever the
editor had enough to say. The young woman went on to build eleven more bridges in different parts of
the country, each of them longer and more famous than the first. Yet when she was very old, and
people asked which of them had given her the most joy, she would always begin by telling them about
the dog. You may still cross it today if you happen to be travelling that way. It is exactly wide
enough for one cart, and from the middle you can look straight down through the clear water and see
the fish holding themselves against the current, as they have probably done since before there was
anyone to look.
"""

MESSAGE = """
My dear brother, we have been kept in the harbour for nine days by a wind that will not drop, and
the captain says that we must wait for the new moon before we try again. I have made good use of the
time. There is a man here who was once a keeper of the light on the island, and he tells me that the
papers we are looking for were never burned at all. They are hidden under the floor of the old
chapel, behind the fourth pillar from the door. Bring a lamp and a strong rope, and come by the back
road so that nobody will see you pass the farm. I will be waiting for you by the gate at midnight.
Give my love to our mother, and tell her only that the weather has been very bad.
"""


def numbers_of(text):
    return np.array([ALPHABET.index(letter) for letter in re.sub("[^a-z]+", " ", text.lower())])


def pair_counts(numbers):
    counts = np.zeros((len(ALPHABET), len(ALPHABET)))
    np.add.at(counts, (numbers[:-1], numbers[1:]), 1)
    return counts


def decode(key, coded):
    """The likeliest reading that one run finds."""
    english = pair_counts(numbers_of(ENGLISH)) + 0.3
    log_next = jnp.log(english / english.sum(1, keepdims=True))
    pairs = pair_counts(coded)

    samples = jmcmc.sample(
        key,
        lambda letters: jnp.sum(pairs * log_next[letters][:, letters]),
        lambda key: jax.random.permutation(key, len(ALPHABET)),
        kernel=jmcmc.ParallelTempering(jmcmc.Metropolis(jmcmc.proposals.Swap())),
        num_chains=1,
        num_draws=20,
    )
    return samples.draws[0, samples.logdensity.argmax()][coded]


def main(num_runs=10):
    plain = numbers_of(MESSAGE)
    coded = np.random.default_rng(0).permutation(len(ALPHABET))[plain]
    keys = jax.random.split(jax.random.key(0), num_runs)
    readings = np.asarray(jax.jit(jax.vmap(lambda key: decode(key, coded)))(keys))
    for numbers in (coded, readings[0]):
        print("".join(ALPHABET[number] for number in numbers[:90]))
    num_right = (readings == plain).all(1).sum()
    print(f"{num_right} of {num_runs} runs read every letter right.")
    return num_right / num_runs


if __name__ == "__main__":
    main()
