"""Which links does a page owe its PageRank to? One gradient answers for every link at once.

A surfer follows a link with probability ``DAMPING``, and otherwise restarts at a random page.
Restarts pass through one extra state, which keeps the chain sparse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import markov

DAMPING = 0.85


class Web(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    num_pages: int


def random_web(num_pages, links_per_page=5):
    """Low-numbered pages attract the most links. A few pages have no links of their own."""
    rng, count = np.random.default_rng(0), num_pages * links_per_page
    links = np.stack([rng.integers(num_pages, size=count), num_pages * rng.random(count) ** 3])
    sources, targets = np.unique(links.astype(int), axis=1)
    return Web(sources[sources != targets], targets[sources != targets], num_pages)


def pagerank(web, weights):
    """Each page's rank, when the links of a page are followed in proportion to ``weights``."""
    size = web.num_pages
    pages, restart = np.arange(size), np.full(size, size)
    totals = jax.ops.segment_sum(weights, web.sources, size)
    moves = [
        (web.sources, web.targets, DAMPING * weights / totals[web.sources]),
        (pages, restart, jnp.where(totals > 0, 1 - DAMPING, 1)),
        (restart, pages, jnp.full(size, 1 / size)),
    ]
    rows, cols, values = map(jnp.concatenate, zip(*moves, strict=True))
    visits = markov.stationary(markov.Sparse(rows, cols, values, size + 1))[:size]
    return visits / visits.sum()


def main(num_pages=100_000, page=10):
    web = random_web(num_pages)
    rank_and_slopes = jax.jit(jax.value_and_grad(lambda weights: pagerank(web, weights)[page]))
    rank, slopes = map(np.asarray, rank_and_slopes(np.ones(len(web.sources))))
    print(f"Among {num_pages:,} pages and {len(slopes):,} links, page {page} has rank {rank:.3g}.")
    print("Per cent change in that rank for each per cent more weight on a link:")
    order = np.argsort(slopes)[::-1]
    for link in (*order[:3], *order[-3:]):
        print(f"{web.sources[link]:>7} → {web.targets[link]:<7} {slopes[link] / rank:+.4f}")
    return web, rank, slopes


if __name__ == "__main__":
    main()
