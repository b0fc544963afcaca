"""A call, its input at two sizes, and a peer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

KEY, RNG = jax.random.key(7), np.random.default_rng(7)
ALL, NO_GRAD, EAGER = "eager jit vmap grad", "eager jit vmap", "eager"


class Case(NamedTuple):
    make: Callable
    """From a size to the argument that is traced, mapped and differentiated. It holds the key, if
    there is one, or else XLA could draw the random numbers once, as it compiles."""
    sizes: tuple
    name: str
    call: Callable
    peer: tuple[str, Callable] | None = None
    modes: str = ALL
    """Left out are derivatives that mean nothing, and tracing where shapes depend on values."""
    batch_sizes: tuple = (64, 2)
    smooth: Callable | None = None
    """What ``grad`` differentiates in place of ``call``."""
