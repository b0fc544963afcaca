"""Points in the unit cube, as independent replicates that are generated a block at a time.

Each replicate's mean is unbiased by itself, so their spread gives a standard error even where
the points within one are dependent by design.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray
from jmcmc.variates import batches

Method = Literal["sobol", "stratified", "antithetic", "plain"]

MAX_SOBOL_DIMENSION = 21_201

# Longer replicates are more accurate, and more of them give a steadier standard error.
_MIN_REPLICATES = {"sobol": 32, "stratified": 32, "antithetic": 1024, "plain": 1024}


class Design(NamedTuple):
    """``num_replicates`` sets of ``num_blocks * width`` points, which is a power of two."""

    method: Method
    num_replicates: int
    num_blocks: int
    width: int

    @classmethod
    def of(cls, method: Method, num_samples: int, block_size: int) -> "Design":
        least = min(_MIN_REPLICATES[method], max(block_size // 2, 32))
        shortest = 2 if method == "antithetic" else 1
        length = max(2 ** ((num_samples // least).bit_length() - 1), shortest)
        width = min(length, max(block_size // least, shortest))
        return cls(method, max(math.ceil(num_samples / length), 2), length // width, width)

    @property
    def length(self) -> int:
        return self.num_blocks * self.width

    @property
    def block_size(self) -> int:
        return self.num_replicates * self.width

    def keys(self, seed: noise.Seed, block: AnyArray) -> Array:
        index = jnp.arange(self.block_size, dtype=np.uint32)
        return noise.keys(seed, block, index.reshape(self.width, -1))

    def prepare(self, seed: noise.Seed, dimension: int) -> UInt32[Array, "..."]:
        """What ``points`` needs of the seed, worked out once for all blocks."""
        if self.method != "sobol":
            return seed
        index = jnp.arange(2 * dimension * self.num_replicates, dtype=np.uint32)
        return jnp.stack(noise.threefry(seed, 0, index)).reshape(4, dimension, 1, -1)

    def points(
        self, prepared: Array, block: AnyArray, dimension: int, dtype: Any
    ) -> Float[Array, "dimension width num_replicates"]:
        """One block of every replicate."""
        if self.method == "sobol":
            words = _scramble(self._sobol(block, dimension), prepared)
            points = (words.astype(dtype) + 0.5) * 2.0**-32
        else:
            width = self.width // 2 if self.method == "antithetic" else self.width
            index = jnp.arange(dimension * self.num_replicates * width, dtype=np.uint32)
            points = noise.uniform(noise.threefry(prepared, block, index), dtype)
            points = points.reshape(dimension, width, -1)
        if self.method == "antithetic":
            points = jnp.concatenate([points, 1 - points], axis=1)
        if self.method == "stratified":
            points = self._stratify(points, block)
        return batches.below_one(points)

    def _stratify(self, points: Array, block: AnyArray) -> Array:
        """One point in each cell of a grid, whose axes share out the bits of the point's index."""
        dimension, num_bits = len(points), self.length.bit_length() - 1
        bits = (num_bits + np.arange(dimension)[::-1]) // dimension
        shifts, sizes = np.array([bits.cumsum() - bits, 2**bits], np.uint32)[..., None, None]
        index = jnp.uint32(block) * self.width + jnp.arange(self.width, dtype=np.uint32)
        return (((index[:, None] >> shifts) & (sizes - 1)) + points) / sizes.astype(points.dtype)

    def _sobol(self, block: AnyArray, dimension: int) -> UInt32[Array, "dimension width 1"]:
        """A Sobol point is the exclusive or of one direction number for each bit of its index."""
        directions = _directions(dimension, self.length.bit_length() - 1)
        num_low_bits = self.width.bit_length() - 1
        within = np.zeros((dimension, 1), np.uint32)
        for direction in directions[:num_low_bits]:
            within = np.concatenate([within, within ^ direction[:, None]], axis=1)
        high = directions[num_low_bits:]
        is_set = (jnp.uint32(block) >> np.arange(len(high), dtype=np.uint32)) & 1
        start = lax.reduce(high * is_set[:, None], np.uint32(0), lax.bitwise_xor, (0,))
        return (within ^ start[:, None])[..., None]


@functools.lru_cache(maxsize=16)
def _directions(dimension: int, num_bits: int) -> UInt32[np.ndarray, "num_bits dimension"]:
    """SciPy's direction numbers, with the leading digit in the lowest bit."""
    from scipy.stats import qmc

    engine = qmc.Sobol(dimension, scramble=False, bits=32)
    directions = np.zeros((num_bits, dimension), np.uint32)
    for bit in range(num_bits):
        # SciPy counts in Gray code, where index 2^(bit + 1) − 1 has this bit alone.
        engine.fast_forward(2 ** (bit + 1) - 1 - engine.num_generated)
        directions[bit] = engine.random()[0] * 2.0**32
    return _reverse_bits(directions)


def _scramble(words: Array, secrets: UInt32[Array, "4 ..."]) -> Array:
    """Flip each digit by a random function of the digits before it, as Owen's scramble does.

    Sums and products carry only upwards, so each step is one-to-one and keeps the points a net.
    The random sum makes every point uniform.
    """
    words = words ^ (words * (secrets[0] << 1))
    words = (words + secrets[1]) * (secrets[2] | 1)
    return _reverse_bits(words ^ (words * (secrets[3] << 1)))


def _reverse_bits(words: AnyArray) -> AnyArray:
    for shift in (1, 2, 4, 8, 16):
        mask = np.uint32((2**32 - 1) // (2**shift + 1))
        words = ((words >> shift) & mask) | ((words & mask) << shift)
    return words
