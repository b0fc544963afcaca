"""Proposals for bits and spins."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import any_in_batch, is_floating, is_traced, namespace, to_host
from jmcmc.core.inputs import as_float_array
from jmcmc.core.target import Scalar
from jmcmc.kernels.proposals.base import MetropolisState, Proposal, Visit
from jmcmc.kernels.proposals.local import Edit, SiteProposal, as_index
from jmcmc.kernels.requirement import Requirement

Values = tuple[int, int] | None


class Flip(SiteProposal):
    """Turn one site to the other of its two values.

    Args:
        values: Such as (0, 1) or (−1, 1). By default the start shows which of those it is, and a
            start of all ones, which could be either, is an error.
        change: ``change(position, index)`` gives the change in log density from that flip.

    >>> kernel = jmcmc.Metropolis(Flip(values=(-1, 1)))
    """

    values: Values = eqx.field(static=True)

    change_signature: ClassVar[str] = "change(position, index)"

    def __init__(self, values: Any = None, *, change: Callable[..., Any] | None = None) -> None:
        self.values = _as_values(values)
        self._take_change(change)

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        return _sums_of_values(position, self.values, "Flip")

    def redraw(self, words: Array, values: Array, notes: Any) -> tuple[Array, ArrayLike]:
        return ~values if values.dtype == bool else notes - values, 0.0

    def change_arguments(self, edit: Edit, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return (as_index(edit.sites[0], shape),)


class InformedFlip(Proposal):
    """Flip many sites at once, favouring those that the gradient says would raise the density.

    Each site is redrawn, with probability ``rate``, as it would be if the log density were linear.
    Warm-up tunes ``rate``. Write the position as floats, and the log density as a smooth formula
    of them. ``values`` is as for ``Flip``.

    >>> kernel = jmcmc.Metropolis(InformedFlip())
    """

    logit_rate: Scalar
    values: Values = eqx.field(static=True)

    uses_gradient: ClassVar[bool] = True

    def __init__(self, values: Any = None, *, rate: Any = 0.1) -> None:
        self.values = _as_values(values)
        rate = to_host(as_float_array("rate", rate))
        if rate.shape or not (is_traced(rate) or 0 < rate < 1):
            raise ValueError(f"rate must be one number between 0 and 1, but it is {rate}.")
        self.logit_rate = jax.device_put(namespace(rate).log(rate / (1 - rate)))

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        for path, leaf in jax.tree.leaves_with_path(position):
            if not is_floating(leaf):
                raise TypeError(
                    f"InformedFlip needs a gradient, but position{jax.tree_util.keystr(path)} has "
                    f"dtype {leaf.dtype}. Write floats in the start (0.0, not 0)."
                )
        return _sums_of_values(position, self.values, "InformedFlip")

    def propose_state(
        self, key: Array, state: MetropolisState, visit: Visit
    ) -> tuple[MetropolisState, ArrayLike]:
        leaves, structure = jax.tree.flatten(state.position)
        forward, flips, moved = self._probabilities(state), [], []
        for number, (leaf, total) in enumerate(zip(leaves, state.notes, strict=True)):
            words = noise.threefry(noise.seed_of(key), number, jax.lax.iota(np.uint32, leaf.size))
            flips.append(noise.uniform(words, np.float32).reshape(leaf.shape) <= forward[number])
            moved.append(jnp.where(flips[-1], total - leaf, leaf))
        proposed = visit(structure.unflatten(moved))
        log_correction = sum(
            jnp.log(jnp.where(is_flipped, back / forth, (1 - back) / (1 - forth))).sum()
            for is_flipped, forth, back in zip(
                flips, forward, self._probabilities(proposed), strict=True
            )
        )
        return proposed, log_correction

    def _probabilities(self, state: MetropolisState) -> list[Array]:
        """That each site of each leaf flips."""
        # A site that was certain to flip could never be left alone on the way back.
        rate = 0.999 * jax.nn.sigmoid(self.logit_rate)
        leaves, slopes = jax.tree.leaves(state.position), jax.tree.leaves(state.gradient)
        gains = (
            jnp.where(jnp.isfinite(slope), slope, 0) * (total - 2 * leaf)
            for leaf, slope, total in zip(leaves, slopes, state.notes, strict=True)
        )
        # The floor keeps every flip possible, however badly the gradient misjudges it.
        return [rate * jnp.maximum(jax.nn.sigmoid(gain), 1e-4) for gain in gains]


def _as_values(values: Any) -> Values:
    if values is None:
        return None
    pair = np.asarray(values)
    if pair.shape != (2,) or pair.dtype.kind not in "biuf" or pair[0] == pair[1] or any(pair % 1):
        raise ValueError(
            f"values must be two different whole numbers, such as (-1, 1), not {values!r:.60}."
        )
    return int(pair.min()), int(pair.max())


def _sums_of_values(
    position: PyTree, values: Values, name: str
) -> tuple[list[Array], tuple[Requirement, ...]]:
    """For each leaf, the sum of its two values, from which a flip subtracts the present one."""
    sums, is_clear, is_binary = [], jnp.array(True), jnp.array(True)
    for leaf in jax.tree.leaves(position):
        numbers, can_be_negative = leaf.astype(np.float32), leaf.dtype.kind not in "bu"
        low: ArrayLike
        low, high = values or (0, 1)
        if values is None and can_be_negative:
            has_zero, has_negative = jnp.any(numbers == 0), jnp.any(numbers < 0)
            # A chain of all ones takes its cue from the others.
            are_bits, are_spins = any_in_batch(has_zero), any_in_batch(has_negative)
            is_clear &= has_zero | has_negative | (are_bits != are_spins)
            low = jnp.where(has_negative | (~has_zero & are_spins), -1, 0)
        elif (np.array([low, high]).astype(leaf.dtype) != [low, high]).any():
            raise TypeError(f"A position of dtype {leaf.dtype} cannot hold the values {values}.")
        is_binary &= jnp.all((numbers == low) | (numbers == high))
        sums.append(jnp.asarray(low + high).astype(leaf.dtype))
    unclear = (
        f"A start of all ones could be bits or spins. Write {name}(values=(0, 1)) or "
        f"{name}(values=(-1, 1))."
    )
    not_binary = (
        f"{name} needs every site to start at one of two values: "
        f"{values or '0 and 1, or -1 and 1'}. Name others with values=, or use Resample."
    )
    return sums, (
        Requirement(is_binary, not_binary),
        Requirement(is_clear, unclear, is_lasting=False),
    )
