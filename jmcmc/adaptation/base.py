"""The protocol by which a kernel tunes itself during warm-up.

Warm-up runs in windows of transitions. Inside a window, ``nudge`` may adjust the kernel after
every transition; after it, ``update`` sees what ``observe`` stored. Both see all chains, and return
one kernel for all of them.

Everything that is learned lives in the kernel's arrays. The kernel that these methods receive has
``None`` in place of its other leaves. In an eager run, all methods but ``nudge`` and ``observe``
get NumPy arrays: write them against ``arrays.namespace``, or wrap them in ``jax.jit``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import AnyArray, namespace
from jmcmc.core.module import Module

_MAX_WATCHED_COORDINATES = 64


class Schedule(NamedTuple):
    """Lengths of windows, in transitions. They double until the kernel has settled."""

    first: int
    shortest_last: int
    """Warm-up goes on until a window is at least this long."""
    longest: int
    closing: int
    """A final window has nudges but no update."""
    rows: int
    """How many observations of each chain a window keeps."""


class Window(NamedTuple):
    """What the chains did in one window."""

    observations: PyTree
    """The results of ``observe``, with leading axes (chains, rows)."""
    is_used: Bool[AnyArray, "chains rows"]
    """False for unfilled rows, and for chains that are about to be restarted."""
    stride: AnyArray
    """The number of transitions from one row to the next."""

    def mean(self, values: AnyArray, axis: int | tuple[int, ...] = (0, 1)) -> AnyArray:
        """The mean over used rows, of all chains or, with ``axis=1``, of each."""
        xp = namespace(values, self.is_used)
        mask = self.is_used.reshape(self.is_used.shape + (1,) * (values.ndim - 2))
        total = xp.where(mask, values, 0).sum(axis)
        return total / xp.maximum(mask.sum(axis), 1).astype(total.dtype)

    def deviations(self, values: AnyArray) -> Float[AnyArray, "chains rows columns"]:
        """From each chain's own mean, with zeros in unused rows."""
        shifted = values - values[:, :1]  # Exactly zero for a chain that has not moved.
        centred = shifted - self.mean(shifted, axis=1)[:, None]
        return namespace(centred).where(self.is_used[..., None], centred, 0)

    @property
    def num_transitions(self) -> AnyArray:
        return self.is_used.sum(1).max() * self.stride

    def halves(self) -> tuple["Window", "Window"]:
        """The earlier and the later of the used rows."""
        so_far = namespace(self.is_used).cumsum(self.is_used, 1)
        is_late = 2 * so_far > so_far[:, -1:]
        return self.within(~is_late), self.within(is_late)

    def within(self, is_kept: Bool[AnyArray, "#chains #rows"]) -> "Window":
        return self._replace(is_used=self.is_used & is_kept)

    def of_first_chains(self, num_chains: int) -> "Window":
        """A part that is cheaper to analyse."""
        observations, is_used = jax.tree.map(lambda leaf: leaf[:num_chains], self[:2])
        return Window(observations, is_used, self.stride)


class Update(NamedTuple):
    """A retuned kernel, and what that says about the rest of warm-up."""

    kernel: Any
    is_settled: AnyArray
    """Whether longer windows would change little, so that warm-up may end."""
    is_lost: AnyArray = False
    """Whether the kernel was so far off that the window should be repeated, not lengthened."""


class Adaptation(Module):
    """The default: tune nothing, and warm up until the chains have forgotten their starts."""

    def schedule(self, num_chains: int) -> Schedule:
        return Schedule(first=128, shortest_last=256, longest=2048, closing=0, rows=16)

    def prepare(self, kernel: Any) -> Any:
        """Give the kernel the arrays that tuning will fill. Their shapes must not change later."""
        return kernel

    def start(
        self, kernel: Any, states: PyTree, init: Callable[[PyTree], PyTree]
    ) -> tuple[Any, PyTree]:
        """Improve the kernel and all chains' states. ``init`` maps their positions to states."""
        return kernel, states

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        """Adjust the kernel after one transition of all chains. A zero gain must change nothing."""
        return kernel

    def observe(self, state: PyTree, info: PyTree) -> PyTree:
        """What ``update`` needs to know about one chain after a transition."""
        leaves = jax.tree.leaves(state.position)
        flat = jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in leaves])
        return flat[:: -(-flat.size // _MAX_WATCHED_COORDINATES)]

    def log_volume(self, kernel: Any, window: Window) -> Float[AnyArray, " chains"] | None:
        """The log volume of the mode that each chain is in, up to a shared constant.

        Given this, warm-up restarts chains whose modes hold no mass. ``None`` keeps every chain.
        """
        return None

    def update(self, kernel: Any, window: Window) -> Update:
        """Retune the kernel after a window."""
        persistence = lag_one_correlation(window, window.observations)
        xp = namespace(persistence)
        has_moved = ~xp.isnan(persistence)
        return Update(kernel, is_settled=has_moved.any() & ~(persistence > 0.7).any())

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        """How far apart draws should be, judging by the closing window."""
        return 1


def slowest_of(correlations: AnyArray) -> AnyArray:
    """The largest, kept where its logarithm is usable. Constant columns do not count."""
    xp = namespace(correlations)
    return xp.clip(xp.where(xp.isnan(correlations), 0, correlations).max(), 0.01, 0.999)


def lag_one_correlation(window: Window, values: AnyArray) -> AnyArray:
    """Of successive rows, about the mean of all chains. NaN for a column that is constant."""
    variance = window.mean((values - window.mean(values)) ** 2)
    later_rows = window._replace(is_used=window.is_used[:, 1:])
    squared_jump = later_rows.mean((values[:, 1:] - values[:, :-1]) ** 2)
    xp = namespace(squared_jump)
    return xp.where(squared_jump > 0, 1 - squared_jump / (2 * variance), xp.nan)
