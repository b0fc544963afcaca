"""States are positions, so pandas labels that say otherwise are refused, not ignored."""

from typing import Any

import numpy as np


def require_aligned_axes(name: str, matrix: Any) -> None:
    if _is_pandas(matrix) and _conflict(matrix.index, matrix.columns):
        raise ValueError(
            f"The rows of {name} are labelled {_shown(matrix.index)}, but its columns "
            f"{_shown(matrix.columns)}. Give both the same states in the same order: "
            f"{name}.reindex(index=states, columns=states, fill_value=0)."
        )


def require_aligned(name: str, value: Any, P: Any, num_states: int) -> None:
    """``value`` names states of ``P``, or holds an entry for each."""
    states = P.index if _is_pandas(P) else range(num_states)
    if _is_pandas(value) and len(value) == num_states and _conflict(value.index, states):
        raise ValueError(
            f"{name} is labelled {_shown(value.index)}, but the states are {_shown(states)}. "
            f"Put it in their order: {name}.reindex(states)."
        )
    is_numbered = _is_pandas(P) and P.index.dtype.kind in "iu"
    if is_numbered and list(states) != list(range(num_states)) and _are_indices(value):
        raise ValueError(
            f"The states are labelled {_shown(states)}, so {name} could mean labels or positions. "
            "Pass P.to_numpy(), and count states from 0."
        )


def _are_indices(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_are_indices, value))
    return type(value) is int or getattr(value, "dtype", np.dtype(object)).kind in "iu"


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "reindex")  # Asking pandas itself would import it.


def _conflict(first: Any, second: Any) -> bool:
    """Whether some label has two positions. A default numbering says nothing of other labels."""
    left, right = ([str(label) for label in labels] for labels in (first, second))
    shared = set(left) & set(right)
    if len(shared) < len(left) and (hasattr(first, "step") or hasattr(second, "step")):
        return False
    return any(one != other and one in shared for one, other in zip(left, right, strict=True))


def _shown(labels: Any) -> str:
    return ", ".join(map(str, labels[:6])) + ", …" * (len(labels) > 6)
