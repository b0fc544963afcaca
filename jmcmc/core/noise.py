"""Counter-based random numbers for the inner loops of kernels.

This is JAX's own generator, Threefry-2x32-20 (Salmon, Moraes, Dror and Shaw, 2011), bit for bit.
On a CPU, JAX compiles it to a loop; written out, it fuses with its consumer, so it compiles and
runs faster, and the numbers for many transitions can be drawn at once.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

from jmcmc.core.arrays import AnyArray, computed_once

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)

Seed = UInt32[AnyArray, "2"]


def seed_of(key: Array) -> Seed:
    """The two words of a Threefry key, or two words drawn from any other kind."""
    if jax.random.key_impl(key) == "threefry2x32":
        return jax.random.key_data(key)
    return jax.random.bits(key, (2,), jnp.uint32)


@jax.jit  # Traced once, not again for each run of a kernel that holds a user's code.
def threefry(seed: Seed, major: AnyArray, minor: AnyArray) -> tuple[Array, Array]:
    """Two random words for each pair of counters. The counters broadcast."""
    left, right = jnp.broadcast_arrays(jnp.uint32(major), jnp.uint32(minor))
    schedule = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    left, right = lax.add(left, schedule[0]), lax.add(right, schedule[1])
    for index in range(20):
        rotation = _ROTATIONS[index % 8]
        left = lax.add(left, right)
        high = lax.shift_left(right, np.uint32(rotation))
        low = lax.shift_right_logical(right, np.uint32(32 - rotation))
        right = lax.bitwise_xor(lax.bitwise_or(high, low), left)
        if index % 4 == 3:
            group = index // 4 + 1
            left = lax.add(left, schedule[group % 3])
            right = lax.add(lax.add(right, schedule[(group + 1) % 3]), np.uint32(group))
    return left, right


def keys(seed: Seed, major: AnyArray, minor: AnyArray) -> Array:
    """A typed key for each pair of counters."""
    words = jnp.stack(threefry(seed, major, minor), axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def uniform(words: tuple[Array, Array], dtype: Any) -> Array:
    """Uniform on (0, 1]. All 64 bits count near zero, so that rare events keep their rates."""
    high, low = (word.astype(dtype) for word in words)
    return (high + (low + 0.5) * 2.0**-32) * 2.0**-32


def normal(words: tuple[Array, Array], dtype: Any) -> Array:
    """Standard normal by Box and Muller (1958): exactly symmetric, with tails out to 6.7."""
    wide = np.promote_types(dtype, np.float32)
    radius = jnp.sqrt(-2 * jnp.log((words[0].astype(wide) + 0.5) * 2.0**-32))
    odd = lax.bitcast_convert_type(words[1] | 1, np.int32)
    return (radius * _sine(odd.astype(wide) * (math.pi * 2.0**-32))).astype(dtype)


def _sine(angle: Array) -> Array:
    """Within ±π / 2. On a CPU, XLA vectorises a Taylor series, but not ``sin`` or ``erf_inv``."""
    square = angle * angle
    series: AnyArray = 0.0
    for power in range(21 if angle.dtype == np.float64 else 13, 0, -2):
        series = 1 / math.factorial(power) - square * series
    return angle * series


class Noise(NamedTuple):
    """The random numbers of one transition."""

    normal: Float[Array, " num_normals"]
    uniform: Float[Array, " num_uniforms"]


class NoiseShape(NamedTuple):
    """What a kernel consumes in one transition."""

    num_normals: int
    num_uniforms: int
    dtype: Any

    @property
    def size(self) -> int:
        return self.num_normals + self.num_uniforms

    def draw(self, seed: Seed, transition: AnyArray, count: int) -> Float[Array, "count size"]:
        """For ``count`` chains, which share the number of a transition or have one each.

        All numbers are made in one flat array, so that the generator is compiled only once, and is
        vectorised however few a chain needs. The barriers keep XLA from undoing that.
        """
        index = lax.iota(np.uint32, count * self.size)
        major = jnp.repeat(transition, self.size) if np.ndim(transition) else transition
        words = lax.optimization_barrier(threefry(seed, major, index))
        dtype = np.promote_types(self.dtype, np.float32)
        is_normal = index % np.uint32(self.size) < self.num_normals
        numbers = computed_once(jnp.where(is_normal, normal(words, dtype), uniform(words, dtype)))
        return lax.optimization_barrier(numbers).reshape(count, self.size)

    def unpack(self, numbers: Float[Array, " size"]) -> Noise:
        return Noise(numbers[: self.num_normals], numbers[self.num_normals :])
