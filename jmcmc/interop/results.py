"""A run's draws and statistics as NumPy arrays with names."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import is_traced
from jmcmc.diagnostics.scalars import as_draws
from jmcmc.diagnostics.table import leaf_name
from jmcmc.kernels.base import infos_in
from jmcmc.sampling.samples import Samples
from jmcmc.sampling.smc_result import Particles


def draws_of(samples: Any) -> PyTree:
    """Leaves of shape (chains, draws, ...), from a result or from such a pytree itself."""
    if is_traced(samples):
        raise TypeError("samples is traced. Return it from jit, vmap or grad, and use it outside.")
    if not isinstance(samples, Samples | Particles):
        return samples
    if samples.ok.shape:
        raise ValueError(
            "samples holds a batch of runs. Pick one with "
            "jax.tree.map(lambda leaf: leaf[index], samples)."
        )
    if isinstance(samples, Particles):
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], samples.draws)
    return samples.draws


def named(draws: PyTree) -> dict[str, np.ndarray]:
    """Each array under the name that ``summary`` gives it, in a dtype that has arithmetic."""
    arrays: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(as_draws(draws)):
        if (name := leaf_name(path)) in arrays:
            raise ValueError(f"Two leaves of the draws are both named {name!r}. Rename one.")
        is_half = leaf.dtype.kind not in "biu" and leaf.dtype.itemsize < 4
        dtype = np.int8 if leaf.dtype == bool else np.float32 if is_half else leaf.dtype
        arrays[name] = np.asarray(leaf, dtype)
    return arrays


def statistics_of(samples: Any) -> dict[str, np.ndarray]:
    """What the kernel reported at each draw, over all of its blocks, under ArviZ's names."""
    if not isinstance(samples, Samples):
        return {}
    statistics = {"lp": np.asarray(samples.logdensity)}
    shape = statistics["lp"].shape
    if infos := infos_in(samples.info):
        blocks = jax.tree.map(lambda leaf: np.asarray(leaf).reshape(*shape, -1), infos)
        statistics |= {
            "diverging": np.any([info.is_divergent.any(2) for info in blocks], 0),
            "acceptance_rate": np.mean([info.acceptance_probability.mean(2) for info in blocks], 0),
            "n_steps": np.sum([info.num_evaluations.sum(2) for info in blocks], 0),
        }
    step_size = getattr(samples.kernel, "step_size", None)
    if step_size is not None and np.ndim(step_size) == 0:
        statistics["step_size"] = np.full(shape, step_size)
    return statistics
