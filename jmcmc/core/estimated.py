"""Log densities that come with a cheap, random estimate of themselves.

The estimate travels inside the target, not the kernel. So whatever changes a target (new data, a
Gibbs block, a temperature) cannot leave a kernel estimating the old one.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jmcmc.core import noise
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import as_array_tree, as_count, require_callable
from jmcmc.core.trees import leading_size


class Estimated(eqx.Module):
    """A log density with ``estimate(key, position, *args)``. ``exact`` may be unknown."""

    estimate: Callable[..., Any]
    exact: Callable[..., Any] | None

    def __call__(self, position: PyTree, *args: Any) -> Any:
        if self.exact is None:
            raise TypeError(
                "A NoisyDensity has no exact value, which this kernel or function needs. "
                "Sample it with kernel=jmcmc.PseudoMarginal(), outside any composite kernel."
            )
        return self.exact(position, *args)

    def staged(self, stage: Callable[..., Any]) -> "Estimated":
        """``stage(function, *keys)`` traces a function of those keys and a position."""
        key = jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")
        return Estimated(stage(self.estimate, key), self.exact and stage(self.exact))


class NoisyDensity(Estimated):
    """A density known only through ``estimate(key, position, *args)``, for ``PseudoMarginal``.

    The function returns the log of an estimate that is unbiased for the density itself, prior
    included. An estimate that is unbiased for the log density will not do.

    >>> target = NoisyDensity(lambda key, x: -x**2 / 2 + jnp.log(jax.random.exponential(key)))
    """

    def __init__(self, estimate: Callable[..., Any]) -> None:
        require_callable("estimate", estimate, "estimate(key, position, *args)")
        self.estimate, self.exact = as_pytree_callable(estimate), None


class Minibatch(Estimated):
    """A posterior over rows of data. ``SGLD`` and ``SGHMC`` read a few rows a step; others, all.

    Args:
        logprior: ``logprior(position, *args)``.
        loglikelihood: ``loglikelihood(position, row, *args)``, of one row.
        data: An array, or a pytree of arrays, with one row for each observation.
        batch_size: The rows in an estimate. They are drawn with replacement.

    >>> target = Minibatch(lambda x: 0.0, lambda x, y: -((y - x) ** 2) / 2, jnp.ones(999), 32)
    """

    def __init__(
        self,
        logprior: Callable[..., Any],
        loglikelihood: Callable[..., Any],
        data: PyTree,
        batch_size: int,
    ) -> None:
        require_callable("logprior", logprior, "logprior(position, *args)")
        require_callable("loglikelihood", loglikelihood, "loglikelihood(position, row, *args)")
        data = jax.device_put(as_array_tree("data", data))
        lengths = {
            f"data{jax.tree_util.keystr(path)}": leaf.shape[:1]
            for path, leaf in jax.tree.leaves_with_path(data)
        }
        if len(set(lengths.values())) != 1 or {(), (0,)} & set(lengths.values()):
            raise ValueError(
                "Every array in data needs one row for each observation, but their lengths are "
                f"{lengths}. Pass anything else as args."
            )
        logprior, loglikelihood = map(as_pytree_callable, (logprior, loglikelihood))
        rows = _Rows(logprior, loglikelihood, data, as_count("batch_size", batch_size))
        self.estimate, self.exact = jax.tree_util.Partial(_Rows.estimate, rows), rows


class _Rows(eqx.Module):
    logprior: Callable[..., Any]
    loglikelihood: Callable[..., Any]
    data: PyTree
    batch_size: int = eqx.field(static=True)

    def __call__(self, position: PyTree, *args: Any) -> Array:
        return self.logprior(position, *args) + self._total(self.data, position, args)

    def estimate(self, key: Array, position: PyTree, *args: Any) -> Array:
        num_rows = leading_size(self.data)
        if self.batch_size >= num_rows:
            return self(position, *args)
        words, _ = noise.threefry(noise.seed_of(key), 0, np.arange(self.batch_size))
        # The remainder favours some rows, by one part in 2³² / num_rows.
        indices = words % np.uint32(num_rows)
        batch = jax.tree.map(lambda leaf: leaf.at[indices].get(mode="promise_in_bounds"), self.data)
        weight = num_rows / self.batch_size
        return self.logprior(position, *args) + weight * self._total(batch, position, args)

    def _total(self, rows: PyTree, position: PyTree, args: tuple[Any, ...]) -> Array:
        return jnp.sum(jax.vmap(lambda row: self.loglikelihood(position, row, *args))(rows))
