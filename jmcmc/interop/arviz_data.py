"""Results in ArviZ's format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.inputs import require_callable
from jmcmc.interop.optional import require
from jmcmc.interop.results import draws_of, named, statistics_of


def to_arviz(
    samples: Any,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, str | Sequence[str]] | None = None,
    log_likelihood: Callable[[PyTree], PyTree] | None = None,
) -> Any:
    """An ``InferenceData`` with ArviZ 0.x, and an ``xarray.DataTree`` with ArviZ 1.x.

    Variables are named as in ``samples.summary()``, such as ``layers.0.weight``.

    Args:
        samples: The result of ``sample``, ``resume`` or ``smc``, or a pytree of arrays of shape
            (chains, draws, ...).
        coords: The labels along each named dimension.
        dims: For each variable, the names of its dimensions after chain and draw.
        log_likelihood: From one draw to the log likelihood of each observation, for ``arviz.loo``.

    >>> samples = jmcmc.sample(key, lambda x: -x @ x / 2, jnp.zeros(3))
    >>> jmcmc.to_arviz(samples, dims={"x": ["axis"]})["posterior"]["x"].dims
    ('chain', 'draw', 'axis')
    """
    arviz = require("arviz")
    draws = draws_of(samples)
    groups = {"posterior": named(draws), "sample_stats": statistics_of(samples)}
    if log_likelihood is not None:
        require_callable("log_likelihood", log_likelihood, "of one draw")
        terms = jax.jit(jax.vmap(jax.vmap(log_likelihood)))(draws)
        groups["log_likelihood"] = named({"y": terms} if eqx.is_array(terms) else terms)
    groups = {group: _renamed(arrays) for group, arrays in groups.items() if arrays}

    dims = {
        _legal(name): [axes] if isinstance(axes, str) else list(axes)
        for name, axes in (dims or {}).items()
    }
    _check_dims(dims, list(groups.values()))
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims, sample_dims=["chain", "draw"])


def _check_dims(dims: dict[str, list[str]], groups: list[dict[str, np.ndarray]]) -> None:
    variables = [name for arrays in groups for name in arrays]
    if unknown := [name for name in dims if name not in variables]:
        raise ValueError(f"dims names {unknown}, but the variables are {variables}.")
    for arrays in groups:
        for name in arrays.keys() & dims:
            if len(dims[name]) > len(shape := arrays[name].shape[2:]):
                raise ValueError(f"dims gives {name!r} {dims[name]}, but a draw has shape {shape}.")
            if hidden := sorted(arrays.keys() & dims[name]):
                raise ValueError(
                    f"dims names a dimension after the variable {hidden[0]!r}, which ArviZ would "
                    "then drop. Give the dimension another name."
                )


def _legal(name: str) -> str:
    """xarray reads a slash as a path, and drops a variable that is named after a dimension."""
    return name + "_" if name in ("chain", "draw") else name.replace("/", ".")


def _renamed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    renamed = {_legal(name): array for name, array in arrays.items()}
    if len(renamed) < len(arrays):
        clashes = [name for name in arrays if _legal(name) != name]
        raise ValueError(f"ArviZ cannot take the names {clashes} beside the others. Rename them.")
    return renamed
