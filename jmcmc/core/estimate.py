"""The result of a Monte Carlo estimator."""

from typing import Any

import equinox as eqx
from jax import Array
from jaxtyping import Bool, PyTree


class Estimate(eqx.Module):
    """An estimated expectation or integral, with its Monte Carlo error."""

    value: PyTree
    stderr: PyTree
    ok: Bool[Array, ""]
    """Whether the estimate passed its checks. Usable under ``jit``."""
    samples: Any = None
    """The Markov chain run behind the estimate, if there was one."""
