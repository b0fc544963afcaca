"""Metropolis moves of many conditionally independent sites at once, as on a checkerboard."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import computed_once, is_traced, to_host
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import as_array, require_callable
from jmcmc.core.target import LogDensity, as_target
from jmcmc.kernels.accept import is_nan_density
from jmcmc.kernels.base import Info, Kernel
from jmcmc.kernels.changes import ELEMENTWISE_SUPPORTS, is_change, only_leaf
from jmcmc.kernels.metropolis import LAZY_ACCEPTANCE
from jmcmc.kernels.positions import as_position
from jmcmc.kernels.proposals.base import MetropolisState
from jmcmc.kernels.proposals.local import SiteProposal, check_bounds
from jmcmc.kernels.requirement import Requirement
from jmcmc.kernels.views import lens_of

_NUM_TRIAL_SWEEPS = 4


class Sitewise(Kernel):
    """Propose a new value for every site of one array, and accept or reject each by itself.

    Args:
        proposal: ``Flip``, ``Resample``, ``Step`` or ``Neighbour``.
        terms: ``terms(position)`` is shaped like the array. Each entry is the sum of all terms of
            the log density that involve that site. It is checked against the density at the start.
        colours: An integer for each site, such that no two of one colour share a term. Colours
            move in turn. By default all sites move together.

    Its ``Info`` covers a sweep, and ``acceptance_probability`` is the share of sites that moved.

    >>> kernel = Sitewise(jmcmc.proposals.Flip(), lambda bits: 0.3 * bits)
    """

    proposal: SiteProposal
    terms: Callable[[PyTree], Any]
    colours: Int[Array, "..."] | None
    num_colours: int = eqx.field(static=True)

    is_tunable: ClassVar[bool] = False

    def __init__(
        self, proposal: SiteProposal, terms: Callable[[PyTree], Any], colours: Any = None
    ) -> None:
        if not isinstance(proposal, SiteProposal):
            raise TypeError(
                "proposal must be Flip(), Resample(...), Step() or Neighbour(...), but it is "
                f"{proposal!r:.60}."
            )
        require_callable("terms", terms, "terms(position)")
        self.proposal, self.terms = proposal, as_pytree_callable(terms)
        self.colours, self.num_colours = None, 1
        if is_traced(colours):
            raise TypeError("colours sets the order of moves, so it cannot be traced. Use NumPy.")
        if colours is not None:
            labels, numbers = np.unique(to_host(as_array("colours", colours)), return_inverse=True)
            self.colours, self.num_colours = jax.device_put(numbers.astype(np.int32)), len(labels)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> MetropolisState:
        position = as_position(position)
        leaf, _ = only_leaf(position, "Sitewise")
        if self.colours is not None and self.colours.shape != leaf.shape:
            raise ValueError(
                f"colours has shape {self.colours.shape}, but the sites have shape {leaf.shape}."
            )
        if not lens_of(logdensity).is_multiple:
            raise TypeError(
                "Sitewise reads the target through terms, so it cannot be used where something is "
                "added to the target, such as a reference. Use Metropolis here."
            )
        (support,) = as_target(logdensity, position).supports
        if not isinstance(support, ELEMENTWISE_SUPPORTS):
            raise TypeError(
                "Sitewise accepts each site by itself, but this support ties them together. Use "
                "Metropolis, or put the constraint in terms."
            )
        check_bounds(logdensity, position)
        notes, requirements = self.proposal.inspect(position)
        state = MetropolisState(position, None, None, notes)
        agreement = self._check_terms(noise.seed_of(key), logdensity, state)
        return state._replace(requirements=(*requirements, agreement))

    def refresh(
        self, logdensity: LogDensity, state: MetropolisState, position: PyTree
    ) -> MetropolisState:
        return state._replace(position=position)

    def step(
        self, key: Array, logdensity: LogDensity, state: MetropolisState
    ) -> tuple[MetropolisState, Info]:
        before, structure = only_leaf(state.position, "Sitewise")
        # A site moves only in its own colour's turn, so one draw serves the whole sweep.
        values, threshold = self._draw(noise.seed_of(key), 0, logdensity, state)

        def turn(colour: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            leaf, changes = carry
            proposed = self._of_colour(colour, values, leaf)
            change = self._terms(logdensity, structure, proposed, leaf)
            leaf = jnp.where((threshold <= change) & ~is_nan_density(change), proposed, leaf)
            return leaf, self._of_colour(colour, change.astype(changes.dtype), changes)

        # Unrolled, XLA would copy the random number generator into each turn.
        carry = (before, jnp.zeros(before.shape, np.float32))
        after, changes = jax.lax.fori_loop(0, self.num_colours, turn, carry)
        share = jnp.mean(after != before, dtype=np.float32)
        info = Info(
            is_accepted=share > 0,
            acceptance_probability=share,
            is_outside=jnp.any(changes == -jnp.inf),
            is_nan=jnp.any(is_nan_density(changes) & (threshold < jnp.inf)),
            is_divergent=jnp.array(False),
            num_evaluations=jnp.zeros((), np.int32),
        )
        return state._replace(position=structure.unflatten([after])), info

    def _draw(
        self, seed: noise.Seed, sweep: Any, logdensity: LogDensity, state: MetropolisState
    ) -> tuple[Array, Array]:
        """A value for each site, and the least change in log density at which it is accepted."""
        (leaf,) = jax.tree.leaves(state.position)
        (support,) = as_target(logdensity, state.position).supports
        sites = jax.lax.iota(np.uint32, leaf.size).reshape(leaf.shape)
        first, second = noise.threefry(seed, sweep, sites)
        values, log_correction = self.proposal.redraw(second, leaf, *(state.notes or [None]))
        uniform = noise.uniform((first, second), np.float32) / LAZY_ACCEPTANCE
        is_tried = (uniform <= 1) & support.contains(values) & jnp.greater(log_correction, -jnp.inf)
        threshold = computed_once(jnp.log(uniform)) - log_correction
        return values, jnp.where(is_tried, threshold, jnp.inf)

    def _of_colour(self, colour: Any, values: Array, others: Array) -> Array:
        return values if self.colours is None else jnp.where(self.colours == colour, values, others)

    def _terms(self, logdensity: LogDensity, structure: Any, after: Array, before: Array) -> Array:
        """The change in each site's terms."""
        lens = lens_of(logdensity)
        new, old = (
            jnp.asarray(self.terms(lens.whole(structure.unflatten([leaf]))))
            for leaf in (after, before)
        )
        if new.shape != after.shape:
            raise ValueError(
                f"terms must return one entry for each site, in shape {after.shape}, but it "
                f"returned shape {new.shape}. Do not sum over the sites."
            )
        dtype = jnp.result_type(new, float)
        return lens.scale * (new.astype(dtype) - old.astype(dtype))

    def _check_terms(
        self, seed: noise.Seed, logdensity: LogDensity, state: MetropolisState
    ) -> Requirement:
        """Along a walk, the sites' changes must add up to the change in the density."""
        leaf, structure = only_leaf(state.position, "Sitewise")

        def evaluate(leaf: Array) -> Array:
            return jnp.asarray(logdensity(structure.unflatten([leaf])), float)

        def trial(leaf: Array, number: Array) -> tuple[Array, Array]:
            here = state._replace(position=structure.unflatten([leaf]))
            values, threshold = self._draw(seed, number, logdensity, here)
            proposed = self._of_colour(number % self.num_colours, values, leaf)
            change = self._terms(logdensity, structure, proposed, leaf)
            is_moved = (proposed != leaf) & jnp.isfinite(change) & (threshold < -0.7)
            moved = jnp.where(is_moved, proposed, leaf)
            before, after = evaluate(leaf), evaluate(moved)
            return moved, is_change(jnp.where(is_moved, change, 0).sum(), before, after)

        numbers = jnp.arange(max(_NUM_TRIAL_SWEEPS * self.num_colours, 32), dtype=np.uint32)
        _, agreements = jax.lax.scan(trial, leaf, numbers)
        return Requirement(
            agreements.all() | ~jnp.isfinite(evaluate(leaf)),
            "Sitewise's terms disagree with logdensity. Each entry must hold every term that "
            "involves its site, in full, and sites that share a term need different colours.",
        )
