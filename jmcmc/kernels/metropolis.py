"""Metropolis-Hastings on any state space (Metropolis et al., 1953; Hastings, 1970)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.moves import MoveAdaptation, RateAdaptation
from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray
from jmcmc.core.inputs import as_count
from jmcmc.core.target import LogDensity, Target
from jmcmc.core.trees import num_scalars
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, Kernel
from jmcmc.kernels.changes import check_change, move_in_place
from jmcmc.kernels.positions import as_position, conform
from jmcmc.kernels.proposals.base import MetropolisState, Proposal
from jmcmc.kernels.proposals.binary import InformedFlip
from jmcmc.kernels.proposals.local import LocalProposal, SiteProposal, check_bounds
from jmcmc.kernels.views import Conditioned, Tempered, lens_of

LAZY_ACCEPTANCE = 0.9
"""If every move that costs nothing were made, a chain could repeat a pattern for ever."""

_MAX_EVALUATIONS_IN_A_SWEEP = 256


class Metropolis(Kernel):
    """Propose a move, and accept it with the probability that keeps the target invariant.

    Args:
        proposal: From ``jmcmc.proposals``.
        num_moves: In one transition. By default it is one, but inside a composite kernel, warm-up
            gives a proposal that changes single sites a sweep of one move for each site.

    >>> coin = Metropolis(jmcmc.proposals.Symmetric(lambda key, side: 1 - side))
    """

    proposal: Proposal
    num_moves: int | None = eqx.field(static=True)
    is_sweep: bool = eqx.field(static=True)
    """Set by warm-up, for moves that take the sites in order."""
    is_lazy: Bool[Array, ""] | None
    """Set by warm-up if moves of single sites are hardly ever rejected."""

    def __init__(self, proposal: Proposal, num_moves: int | None = None) -> None:
        if isinstance(proposal, type) and issubclass(proposal, Proposal):
            raise TypeError(f"proposal must be an instance. Write {proposal.__name__}(...).")
        if not isinstance(proposal, Proposal):
            raise TypeError(
                f"proposal must come from jmcmc.proposals, but it is {proposal!r:.60}. Write "
                "Symmetric(draw), Asymmetric(draw, logdensity) or Independent(draw, logdensity), "
                "so that the Hastings correction is known."
            )
        self.proposal = proposal
        self.num_moves = None if num_moves is None else as_count("num_moves", num_moves)
        self.is_sweep, self.is_lazy = False, None

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> MetropolisState:
        position = as_position(position)
        if isinstance(self.proposal, SiteProposal):
            check_bounds(logdensity, position)
        notes, requirements = self.proposal.inspect(position)
        state = MetropolisState(position, None, None, notes, requirements)
        if local := self._with_change(logdensity):
            agreement = check_change(local, key, logdensity, state)
            return state._replace(requirements=(*requirements, agreement))
        return self.refresh(logdensity, state, position)

    def refresh(
        self, logdensity: LogDensity, state: MetropolisState, position: PyTree
    ) -> MetropolisState:
        if self._with_change(logdensity):
            return state._replace(position=position)
        if self.proposal.uses_gradient:
            value, gradient = jax.value_and_grad(logdensity)(position)
        else:
            value, gradient = logdensity(position), None
        value = jnp.asarray(value, jnp.result_type(value, float))
        return state._replace(position=position, logdensity=value, gradient=gradient)

    def step(
        self, key: Array, logdensity: LogDensity, state: MetropolisState
    ) -> tuple[MetropolisState, Info]:
        seed = noise.seed_of(key)
        if self.num_moves in (None, 1):
            return self._move(seed, 0, logdensity, state)

        def move(number: Array, earlier: tuple[MetropolisState, Info]) -> tuple:
            state, info = self._move(seed, number, logdensity, earlier[0])
            return state, info.including(earlier[1], jnp.array(True))

        shapes = jax.eval_shape(lambda: self._move(seed, 0, logdensity, state)[1])
        blank = jax.tree.map(jnp.zeros_like, shapes)
        return jax.lax.fori_loop(0, self.num_moves, move, (state, blank))

    def _move(
        self, seed: noise.Seed, number: AnyArray, logdensity: LogDensity, state: MetropolisState
    ) -> tuple[MetropolisState, Info]:
        words = noise.threefry(seed, number, 0)
        if self.is_sweep:  # The first word chooses the site.
            words = (seed[0] + jnp.uint32(number), words[1])
        key = jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")
        uniform = noise.uniform(noise.threefry(seed, number, 1), jnp.result_type(float))
        if self.is_sweep:
            uniform /= LAZY_ACCEPTANCE
        elif self.is_lazy is not None:
            uniform = jnp.where(self.is_lazy, uniform / LAZY_ACCEPTANCE, uniform)
        if local := self._with_change(logdensity):
            return move_in_place(local, key, uniform, logdensity, state)

        def visit(drawn: PyTree) -> MetropolisState:
            return self.refresh(logdensity, state, conform(drawn, state.position, "The proposal"))

        proposed, log_correction = self.proposal.propose_state(key, state, visit)
        assert proposed.logdensity is not None and state.logdensity is not None
        moved, info = accept_or_reject(
            uniform,
            (state.position, state.logdensity, state.gradient),
            (proposed.position, proposed.logdensity, proposed.gradient),
            log_ratio=proposed.logdensity - state.logdensity + log_correction,
            logdensity=proposed.logdensity,
        )
        return MetropolisState(*moved, state.notes, state.requirements), info

    def _with_change(self, logdensity: LogDensity) -> LocalProposal | None:
        """The proposal, if it has a ``change`` that describes this target."""
        proposal = self.proposal
        if not isinstance(proposal, LocalProposal) or proposal.change is None:
            return None
        return proposal if lens_of(logdensity).is_multiple else None

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        if isinstance(self.proposal, InformedFlip):
            return RateAdaptation()
        if not isinstance(self.proposal, LocalProposal):
            return Adaptation()
        size = num_scalars(position)
        is_inner = isinstance(logdensity, Target) and isinstance(
            logdensity.logdensity, Conditioned | Tempered
        )
        if self.num_moves or not is_inner:
            return MoveAdaptation(size, self.num_moves or 1, self.is_sweep)
        sweep = size if self._with_change(logdensity) else min(size, _MAX_EVALUATIONS_IN_A_SWEEP)
        return MoveAdaptation(size, sweep, isinstance(self.proposal, SiteProposal) and size > 1)
