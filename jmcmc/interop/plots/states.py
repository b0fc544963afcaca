"""The state graph of a finite chain."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jmcmc import markov
from jmcmc.interop.plots.canvas import COLOURS, LITERAL, Figure, caption, panels
from jmcmc.markov.chain import Sparse, as_chain

_MAX_STATES = 64
_MAX_LABELLED_EDGES = 40
_BEND = 0.16
_TRANSIENT = "0.6"


def chain_graph(
    P: Any, labels: Sequence[Any] | None = None, *, figure: Figure | None = None
) -> Figure:
    """The states on a circle, with an arrow for each transition, for at most 64 states.

    Each closed class has a colour, and transient states are grey. Up to 40 arrows are labelled with
    their probabilities or rates. ``labels`` name the states; a data frame's columns do by default.
    """
    chain = as_chain(P)
    count = chain.num_states
    if count > _MAX_STATES:
        raise ValueError(
            f"chain_graph draws at most {_MAX_STATES} states, but P has {count:,}. Use "
            "markov.classes for the structure of a larger chain."
        )
    names = list(map(str, getattr(P, "columns", range(count)) if labels is None else labels))
    if len(names) != count:
        raise ValueError(f"labels has {len(names)} entries, but P has {count} states.")
    closed, colours = markov.classes(P, "closed"), np.full(count, _TRANSIENT, object)
    for number, states in enumerate(closed):
        colours[states] = COLOURS[number % (len(COLOURS) - 1)]  # The last colour is a grey.
    matrix = chain.matrix()
    weights = matrix.to_scipy().toarray() if isinstance(matrix, Sparse) else np.asarray(matrix)

    edges = np.argwhere(weights > 0)
    side = min(3.8 + 0.22 * count + 1.5 * (len(edges) > 3 * count), 10)
    figure, ((axes,),) = panels(figure, (1, 1), (side, side))
    # Points are complex numbers, clockwise from the top; two states lie side by side.
    places = (-1 if count == 2 else 1j) * np.exp(-2j * np.pi * np.arange(count) / count)
    radius = min(0.24, 1.15 / count)
    paths = [
        _loop(places[i], radius)
        if i == j
        else _arc(places[i], places[j], radius, weights[j, i] > 0)
        for i, j in edges
    ]
    for path, weight in zip(paths, weights[weights > 0], strict=True):
        _arrow(axes, path, weight / weights.max())
    if len(edges) <= _MAX_LABELLED_EDGES:
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "linewidth": 0}
        for spot, weight in zip(_label_spots(paths), weights[weights > 0], strict=True):
            label = f"{weight:.3g}"
            axes.text(spot.real, spot.imag, label, ha="center", va="center", size=8, bbox=box)
    for place, name, colour in zip(places, names, colours, strict=True):
        _state(axes, place, radius, name, colour)
    axes.update_datalim([(-1, 0), (1, 0)])
    axes.set_aspect("equal")
    axes.margins(0.07)
    axes.set_axis_off()
    notes = {
        "Arrows show rates.": chain.is_continuous,
        "Each colour is a closed class.": len(closed) > 1,
        "Grey states are transient.": _TRANSIENT in colours,
    }
    caption(figure, [note for note, applies in notes.items() if applies])
    return figure


def _loop(place: complex, radius: float) -> np.ndarray:
    """A path from a state back to itself, outside the circle."""
    turn = np.exp(1j * np.linspace(np.pi, -np.pi, 100))
    path = place * (1 + radius * (1.35 + 0.7 * turn))
    return path[abs(path - place) > 1.05 * radius]


def _arc(start: complex, end: complex, radius: float, is_bent: bool) -> np.ndarray:
    """A path between the rims of two states."""
    time, chord = np.linspace(0, 1, 200), end - start
    bulge = 4j * is_bent * _BEND * chord / max(abs(chord), 1)
    path = start + time * chord + time * (1 - time) * bulge
    return path[np.minimum(abs(path - start), abs(path - end)) > 1.05 * radius]


def _label_spots(paths: list[np.ndarray]) -> list[complex]:
    """A point on each path: near its middle, but clear of other labels and of crossings."""

    def clearance(points: np.ndarray, others: Any, enough: float) -> np.ndarray:
        gaps = points[:, None] - np.asarray(others)
        return np.hypot(gaps.real / 2, gaps.imag).min(1, initial=enough)  # Labels are wide.

    spots = [path[len(path) // 2] for path in paths]
    for index in [*range(len(paths))] * 2:
        points = paths[index][len(paths[index]) // 6 : -len(paths[index]) // 6]
        lines = np.concatenate([np.empty(0), *paths[:index], *paths[index + 1 :]])
        room = 2 * clearance(points, np.delete(spots, index), 0.13) + clearance(points, lines, 0.06)
        spots[index] = points[np.argmax(room - 0.01 * abs(np.linspace(-1, 1, len(points))))]
    return spots


def _arrow(axes: Any, path: np.ndarray, strength: float) -> None:
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.path import Path

    points = np.column_stack([path.real, path.imag])
    arrow = FancyArrowPatch(path=Path(points), arrowstyle="->", mutation_scale=11)
    arrow.set(color=str(0.6 - 0.45 * strength**0.5), linewidth=0.6 + 1.4 * strength)
    axes.add_patch(arrow)
    axes.update_datalim(points)


def _state(axes: Any, place: complex, radius: float, name: str, colour: str) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Circle

    centre = place.real, place.imag
    axes.add_patch(Circle(centre, radius, facecolor=to_rgba(colour, 0.25), edgecolor=colour))
    words = name.split()
    size = "medium" if radius > 0.1 and all(len(word) <= 6 for word in words) else "x-small"
    axes.text(*centre, "\n".join(words), ha="center", va="center", size=size, **LITERAL)
