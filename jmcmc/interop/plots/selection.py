"""Which scalars of a run a picture shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Real

from jmcmc import diagnostics
from jmcmc.core.inputs import as_count
from jmcmc.interop.results import draws_of, named, statistics_of

Names = str | Sequence[str] | None


class Selection(NamedTuple):
    scalars: dict[str, Real[np.ndarray, "chains draws"]]
    is_divergent: Bool[np.ndarray, "chains draws"]
    notes: list[str]
    """What was left out."""


def select(samples: Any, names: Names, limit: int) -> Selection:
    """The scalars under ``names``. If they are too many, those that mix worst."""
    arrays, limit = named(draws_of(samples)), as_count("limit", limit)
    scalars = {
        name + (str(list(index)) if index else ""): array[:, :, *index]
        for name, array in arrays.items()
        for index in np.ndindex(array.shape[2:])
    }
    if names is not None:
        wanted = [names] if isinstance(names, str) else names
        scalars = {name: scalars[name] for one in wanted for name in _under(one, scalars, arrays)}
    if not scalars:
        raise ValueError("There is nothing to plot: names, or the draws, are empty.")
    notes = []
    if len(scalars) > limit:
        ess = diagnostics.ess(np.stack(list(scalars.values()), -1))
        worst = np.sort(np.argsort(ess, kind="stable")[:limit])
        notes.append(f"The {limit} of {len(scalars):,} scalars with the least ESS.")
        items = list(scalars.items())
        scalars = dict(items[index] for index in worst)
    for name, values in scalars.items():
        if not np.isfinite(values).all():
            raise ValueError(f"{name} has NaN or infinite draws. Leave it out with names=.")
    is_divergent = statistics_of(samples).get("diverging", np.zeros(values.shape, bool))
    return Selection(scalars, is_divergent, notes)


def _under(wanted: str, scalars: dict[str, Any], arrays: dict[str, Any]) -> list[str]:
    """A scalar, or those of a subtree, of a leaf or of a row. Indices need no spaces."""
    if wanted in scalars:
        return [wanted]
    stem, bracket, index = str(wanted).rpartition("[")
    if bracket and wanted not in arrays:
        stem += "[" + ", ".join(map(str.strip, index.removesuffix("]").split(",")))
        prefixes = (f"{stem}]", f"{stem},")
    else:
        prefixes = (f"{wanted}[", f"{wanted}.")
    if found := [name for name in scalars if name.startswith(prefixes)]:
        return found
    shapes = {name: array.shape[2:] for name, array in arrays.items()}
    raise ValueError(f"names holds {wanted!r}, but the draws have only {shapes!r:.200}.")
