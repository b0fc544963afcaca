"""The result of a Monte Carlo estimator."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.core.arrays import is_traced


class Estimate(eqx.Module):
    """An estimated expectation or integral, with its Monte Carlo error."""

    value: PyTree
    stderr: PyTree
    ok: Bool[Array, ""]
    """Whether the estimate passed its checks. Usable under ``jit``."""
    samples: Any = None
    """The Markov chain run behind the estimate, if there was one."""

    def __repr__(self) -> str:
        if is_traced(self.value, self.stderr, self.ok):
            return f"{type(self).__name__}({jax.tree.map(np.shape, self.value)})"
        leaves = zip(
            jax.tree.leaves_with_path(self.value), jax.tree.leaves(self.stderr), strict=True
        )
        lines = [
            f"value{jax.tree_util.keystr(path)} = {_shown(value, 6)} ± {_shown(stderr, 2)}"
            for (path, value), stderr in leaves
        ]
        return "\n".join([*lines, "ok" if np.all(self.ok) else "NOT ok"])


def _shown(array: Array, digits: int) -> str:
    formatter: Any = {"float_kind": f"{{:.{digits}g}}".format}
    return np.array2string(np.asarray(array), threshold=12, formatter=formatter)
