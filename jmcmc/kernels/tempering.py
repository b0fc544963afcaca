"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.adaptation import ladder
from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.modes import Modes
from jmcmc.adaptation.rungs import TemperingAdaptation, over_rungs, rung_of
from jmcmc.core import noise
from jmcmc.core.arrays import is_floating, is_traced, namespace, replace, to_host
from jmcmc.core.chart import Chart
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import as_count, as_float_array, require_callable
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.core.trees import map_nodes
from jmcmc.kernels.base import Info, Kernel, State, refreshed
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.gibbs import as_inner_kernel
from jmcmc.kernels.hop import BlockTemperingAdaptation, continuous_block, hop, hop_block
from jmcmc.kernels.mams import MAMS
from jmcmc.kernels.positions import as_position
from jmcmc.kernels.requirement import Requirement
from jmcmc.kernels.trajectory import TrajectoryKernel
from jmcmc.kernels.views import conditioned, tempered

_NO_ROUND_TRIP = (
    "Replicas are not travelling between the hottest temperature and the target, so modes may be "
    "missing. Raise num_temperatures or num_draws, or give ParallelTempering a reference."
)

# A step that suits a wide mode cannot move in a narrow one, which would then never be found. So
# once warm-up has set the step size, transitions take these fractions of it in turn.
_LOG_FRACTIONS = -np.log(np.array([1, 3, 1, 10, 1, 3, 1, 1, 40], np.float32))
_LOG_CHEAP_NUM_STEPS = math.log(16)

RungInfo = NamedTuple("RungInfo", list(Info.__annotations__.items()))  # type: ignore[misc]
"""An ``Info`` that the checks of a run pass over: trouble at other temperatures biases nothing."""


class TemperingState(NamedTuple):
    position: PyTree
    logdensity: Scalar
    replicas: PyTree
    """A position for each rung of the ladder, from the target to the hottest."""
    rungs: State
    """As the kernel left them. Swaps make them stale, so they are refreshed before use."""
    is_returning: Bool[Array, " rungs"]
    """Whether the replica has been on the hottest rung since it was last on the first."""
    num_round_trips: Int[Array, ""]
    last_round_trip: Int[Array, ""]
    num_transitions: Int[Array, ""]


class TemperingInfo(NamedTuple):
    cold: PyTree
    """What the kernel reported at the target itself."""
    rungs: PyTree
    """The same for every rung."""
    swap_probability: Float[Array, " rungs-1"]
    num_round_trips: Int[Array, ""]
    """Returns from the hottest rung to the target so far, warm-up included."""
    has_hopped: Bool[Array, ""]
    is_swapping: Bool[Array, ""]
    is_full_step: Bool[Array, ""]
    travel: Requirement


class ParallelTempering(Kernel):
    """Run a kernel on the target raised to powers β from 1 towards 0, and swap between neighbours.

    Flat targets let replicas cross between modes, and swaps carry them back. Even and odd pairs
    take turns, so that a replica keeps going one way. Warm-up tunes the kernel for each β, and
    spaces the ladder so that all swaps are equally likely. It also lists the modes that continuous
    kernels see, and the target's replica then hops between them directly.

    Args:
        kernel: Any kernel, such as a ``Gibbs``. The default is ``MAMS()``.
        num_temperatures: By default it grows with the square root of the position's size.
        inverse_temperatures: A ladder to start from, falling from 1. Warm-up keeps both its ends.
        reference: ``reference(position)``, a log density such as the prior. Rungs then target
            β · logdensity + (1 − β) · reference. Given neither this nor a ladder, warm-up makes a
            very wide one for a continuous kernel. Otherwise, give one if the tails are heavy.

    >>> kernel = ParallelTempering(jmcmc.RandomWalk(), num_temperatures=8)
    """

    kernel: Kernel
    """After warm-up or ``tune``, its floating leaves have a leading axis of rungs."""
    log_gaps: Float[Array, " rungs-1"] | None
    """The logarithm of each fall in log β. Unless it is given, it depends on the position."""
    reference: LogDensity | None
    num_temperatures: int | None = eqx.field(static=True)
    keeps_ends: bool = eqx.field(static=True)
    swaps_left: Int[Array, ""] | None
    """Set by warm-up, which stops the swaps while it studies the modes one at a time."""
    modes: Modes | None

    is_outermost: ClassVar[bool] = True

    def __init__(
        self,
        kernel: Any = None,
        num_temperatures: int | None = None,
        *,
        inverse_temperatures: Any = None,
        reference: Callable[[PyTree], Any] | None = None,
    ) -> None:
        self.kernel = MAMS() if kernel is None else as_inner_kernel(kernel, "kernel")
        if num_temperatures is not None:
            num_temperatures = as_count("num_temperatures", num_temperatures, minimum=2)
        if reference is not None:
            require_callable("reference", reference, "reference(position)")
        self.reference = None if reference is None else as_pytree_callable(reference)
        self.keeps_ends = inverse_temperatures is not None
        self.log_gaps = (
            _as_gaps(inverse_temperatures, num_temperatures) if self.keeps_ends else None
        )
        self.num_temperatures, self.swaps_left, self.modes = num_temperatures, None, None

    @property
    def inverse_temperatures(self) -> Float[Array, " rungs"]:
        if self.log_gaps is None:
            raise ValueError("The ladder depends on the position. Read it from samples.kernel.")
        return jnp.exp(ladder.log_inverse_temperatures(self.log_gaps))

    @property
    def _is_stacked(self) -> bool:
        """Whether each rung has a tuned kernel of its own."""
        return self.swaps_left is not None

    def first_gaps(self, position: PyTree) -> Float[Array, " rungs-1"]:
        """``log_gaps``, or until there are any, those that suit a Gaussian of this size."""
        if self.log_gaps is not None:
            return self.log_gaps
        # A site with few values adds less to the distance between rungs than a real number does.
        leaves = jax.tree.leaves(position)
        size = sum(math.prod(leaf.shape) * (1 if is_floating(leaf) else 0.25) for leaf in leaves)
        return ladder.first_gaps(size, self.num_temperatures).astype(jnp.result_type(float))

    def _at_each_rung(
        self, function: Callable[..., Any], logdensity: LogDensity, position: PyTree, *trees: PyTree
    ) -> Any:
        """Map ``function(kernel, target, number, *trees)``."""
        log_betas = ladder.log_inverse_temperatures(self.first_gaps(position))

        def call(kernel: Kernel, beta: Scalar, *rest: PyTree) -> Any:
            return function(kernel, tempered(logdensity, position, beta, self.reference), *rest)

        mapped = (jnp.exp(log_betas), np.arange(len(log_betas), dtype=np.uint32), *trees)
        kernel = (
            map_nodes(_paced, self.kernel, TrajectoryKernel) if self._is_stacked else self.kernel
        )
        return over_rungs(call, kernel, *mapped, is_stacked=self._is_stacked)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> TemperingState:
        def init(kernel: Kernel, target: LogDensity, number: Array) -> tuple[PyTree, State]:
            return position, kernel.init(
                noise.keys(noise.seed_of(key), 0, number), target, position
            )

        position, zero = as_position(position), jnp.zeros((), np.int32)
        replicas, rungs = self._at_each_rung(init, logdensity, position)
        is_returning = jnp.zeros(len(self.first_gaps(position)) + 1, bool)
        value = _evaluate(logdensity, position)
        return TemperingState(position, value, replicas, rungs, is_returning, zero, zero, zero)

    def refresh(
        self, logdensity: LogDensity, state: TemperingState, position: PyTree
    ) -> TemperingState:
        replicas, value = _with_first(state.replicas, position), _evaluate(logdensity, position)
        return state._replace(position=position, logdensity=value, replicas=replicas)

    def step(
        self, key: Array, logdensity: LogDensity, state: TemperingState
    ) -> tuple[TemperingState, TemperingInfo]:
        seed = noise.seed_of(key)
        is_swapping = jnp.asarray(self.swaps_left is None or self.swaps_left >= 0)
        fractions = _LOG_FRACTIONS if self._is_stacked else np.zeros(1, np.float32)
        log_fraction = is_swapping * jnp.take(fractions, state.num_transitions % len(fractions))

        def shorten(kernel: EuclideanKernel) -> EuclideanKernel:
            return replace(kernel, log_step_size=kernel.log_step_size + log_fraction)

        def excuse(info: Info) -> Info:
            """Only where the shortest steps diverge too is part of the target out of reach."""
            return info._replace(is_divergent=info.is_divergent & (log_fraction == fractions.min()))

        def explore(kernel: Kernel, target: Any, number: Array, rung: State, at: PyTree) -> tuple:
            kernel = map_nodes(shorten, kernel, EuclideanKernel)
            rung = refreshed(kernel, noise.keys(seed, 3, number), target, rung, at)
            return kernel.step(noise.keys(seed, 0, number), target, rung)

        rungs, infos = self._at_each_rung(
            explore, logdensity, state.position, state.rungs, state.replicas
        )
        replicas, has_hopped = rungs.position, jnp.array(False)
        if self.modes is not None:
            modes = self.modes._replace(is_found=self.modes.is_found & is_swapping)
            cold, has_hopped = self._hop(seed, modes, logdensity, _first(rungs))
            replicas = _with_first(replicas, cold)

        values = jax.vmap(lambda at: _evaluate(logdensity, at))(replicas)
        probability = self._swap_probability(values, replicas, state.position)
        pairs = np.arange(len(probability), dtype=np.int32)
        uniform = noise.uniform(noise.threefry(seed, 1, pairs), probability.dtype)
        swaps = is_swapping & (pairs % 2 == state.num_transitions % 2) & (uniform <= probability)
        sources = np.arange(len(values)) + jnp.diff(jnp.pad(swaps.astype(np.int32), 1))
        replicas, values, is_returning = jax.tree.map(
            lambda leaf: leaf.at[sources].get(mode="promise_in_bounds"),
            (replicas, values, state.is_returning),
        )

        time, has_returned = state.num_transitions + 1, is_returning[0]
        state = TemperingState(
            position=_first(replicas),
            logdensity=values[0],
            replicas=replicas,
            rungs=rungs,
            is_returning=jnp.concatenate([np.array([False]), is_returning[1:-1], np.array([True])]),
            num_round_trips=state.num_round_trips + has_returned,
            last_round_trip=jnp.where(has_returned, time, state.last_round_trip),
            num_transitions=time,
        )
        return state, TemperingInfo(
            cold=map_nodes(excuse, _first(infos), Info),
            rungs=map_nodes(RungInfo._make, infos, Info),
            swap_probability=probability,
            num_round_trips=state.num_round_trips,
            has_hopped=has_hopped,
            is_swapping=is_swapping,
            is_full_step=log_fraction == 0,
            travel=Requirement(state.last_round_trip > time // 2, _NO_ROUND_TRIP),
        )

    def _hop(
        self, seed: noise.Seed, modes: Modes, logdensity: LogDensity, cold: State
    ) -> tuple[PyTree, Bool[Array, ""]]:
        uniforms = noise.uniform(noise.threefry(seed, 2, np.arange(2)), np.float32)
        if isinstance(self.kernel, EuclideanKernel):
            return hop(uniforms, modes, logdensity, cold)
        block = continuous_block(self.kernel)
        assert block is not None
        return hop_block(uniforms, modes, logdensity, cold.position, block)

    def _swap_probability(self, values: Array, replicas: PyTree, position: PyTree) -> Array:
        if self.reference is not None:
            values = values - jax.vmap(self.reference)(replicas)
        betas = jnp.exp(ladder.log_inverse_temperatures(self.first_gaps(position)))
        log_ratio = -jnp.diff(betas.astype(values.dtype)) * jnp.diff(values)
        return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        kernel = rung_of(to_host(self.kernel), 0) if self._is_stacked else self.kernel
        target = tempered(logdensity, position, np.float32(1), self.reference)
        inner, gaps = kernel.adaptation(target, position), self.first_gaps(position)
        if (block := continuous_block(kernel)) is None:
            return TemperingAdaptation(inner, gaps, None, self.keeps_ends)
        chart = Chart.of(conditioned(logdensity, position, block), block.pick(position))
        if isinstance(kernel, EuclideanKernel):
            return TemperingAdaptation(inner, gaps, chart, self.keeps_ends)
        return BlockTemperingAdaptation(inner, gaps, chart, self.keeps_ends, block)

    def default_num_chains(self, size: int) -> int:
        return self.kernel.default_num_chains(size)


def _evaluate(logdensity: LogDensity, position: PyTree) -> Scalar:
    value = logdensity(position)
    return jnp.asarray(value, jnp.result_type(value, float))


def _first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _with_first(tree: PyTree, first: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, value: leaf.at[0].set(value), tree, first)


def _paced(stacked: TrajectoryKernel) -> TrajectoryKernel:
    """All rungs wait for the longest trajectory, so none may far outlast that of the target."""
    if stacked.log_num_steps is None:
        return stacked
    longest = jnp.maximum(stacked.log_num_steps[0], _LOG_CHEAP_NUM_STEPS)
    return replace(stacked, log_num_steps=jnp.minimum(stacked.log_num_steps, longest))


def _as_gaps(inverse_temperatures: Any, count: int | None) -> Float[Array, " rungs-1"]:
    betas = to_host(as_float_array("inverse_temperatures", inverse_temperatures))
    xp = namespace(betas)
    is_valid = betas.ndim == 1 and len(betas) > 1 and count in (None, len(betas))
    if is_valid:
        is_valid = (abs(betas[0] - 1) < 1e-6) & (xp.diff(betas) < 0).all() & (betas[-1] >= 0)
    if not is_traced(is_valid) and not is_valid:
        raise ValueError(
            "inverse_temperatures must be a vector that falls from 1 to no less than 0, with "
            f"num_temperatures entries if that is given, but it is {betas}."
        )
    # Zero times an infinite log density would be NaN, so a rung at zero is put just above it.
    betas = xp.where(betas > 0, betas, betas[-2] * ladder.LEAST_INVERSE_TEMPERATURE)
    return jax.device_put(xp.where(is_valid, xp.log(-xp.diff(xp.log(betas))), np.nan))
