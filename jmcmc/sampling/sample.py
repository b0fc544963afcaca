"""``sample`` and ``resume``: checking what users pass, and handing it to a run."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_traced, to_host
from jmcmc.core.code import as_pytree_callable, split_code
from jmcmc.core.guard import poison_derivative, sensitivity
from jmcmc.core.guarded import Guarded
from jmcmc.core.inputs import as_count, as_key, require_callable
from jmcmc.core.noise import seed_of
from jmcmc.core.staging import shape_of
from jmcmc.core.status import warn
from jmcmc.core.target import stage_target
from jmcmc.core.trees import leading_size
from jmcmc.kernels.base import Kernel, as_kernel
from jmcmc.kernels.mams import MAMS
from jmcmc.sampling.checkpoint import Checkpoint
from jmcmc.sampling.devices import as_mesh, require_divisible
from jmcmc.sampling.engine import Row, bind
from jmcmc.sampling.job import Job, Plan
from jmcmc.sampling.meshes import readable, with_automatic_axes
from jmcmc.sampling.run import execute, run_from_outcome, run_from_positions
from jmcmc.sampling.samples import REFUSAL, Outcome, Samples, Settings
from jmcmc.sampling.starts import initial_positions

_DIFFERENTIABLE = ("draws", "moments", "kernel", "states")


@with_automatic_axes
def sample(
    key: Array,
    logdensity: Callable[..., Any],
    initial_position: Any,
    *,
    kernel: Kernel | None = None,
    args: tuple[Any, ...] = (),
    support: PyTree = None,
    num_chains: int | None = None,
    chain_axis: int | None = None,
    num_warmup: int | None = None,
    num_draws: int = 1000,
    thin: int = 1,
    record: Callable[[PyTree], PyTree] | None = None,
    store_draws: bool = True,
    devices: Sequence[Any] | Mesh | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Samples:
    """Tune a kernel to a log density, run Markov chains, and check them.

    This is a pure function: it works under ``jit``, ``vmap`` and ``scan``, and one key gives one
    result. A run that fails its checks has ``ok`` false, and if it is eager, warns.

    Args:
        key: A PRNG key.
        logdensity: ``logdensity(position, *args)``, up to a constant.
        initial_position: One position, which is any pytree of arrays; a function from a key to
            one; or with ``chain_axis``, one for each chain.
        kernel: The transition rule. The default, ``MAMS()``, needs a differentiable density.
        args: Data for ``logdensity``. Closing over it works equally well.
        support: Constraints, in the structure of the position. See ``jmcmc.support``.
        num_chains: 4, or more for ``Ensemble``, unless ``chain_axis`` sets it.
        chain_axis: The axis of each leaf of ``initial_position`` that runs over chains.
        num_warmup: Transitions of tuning. ``None`` takes as many as needed, and 0 runs the kernel
            exactly as given.
        num_draws: To keep from each chain.
        thin: Keep one draw in this many.
        record: ``record(position)`` is stored in place of the position.
        store_draws: If false, only ``samples.mean`` and ``samples.variance`` are kept.
        devices: A list or a mesh to divide the chains among. By default, the devices that
            ``initial_position`` is sharded over.
        checkpoint: A file in which an eager run saves itself. The same call continues from it.
        progress: Whether an eager run shows a bar. By default it does after two seconds.

    >>> samples = jmcmc.sample(jax.random.key(0), lambda x: -x @ x / 2, jnp.zeros(3))
    >>> samples.draws.shape
    (4, 1000, 3)
    """
    seed = to_host(seed_of(as_key(key)))
    require_callable("logdensity", logdensity, "logdensity(position, *args)")
    kernel = as_kernel(MAMS() if kernel is None else kernel)
    mesh = as_mesh(devices, initial_position)
    plan = Plan(
        num_draws=as_count("num_draws", num_draws),
        num_warmup=None if num_warmup is None else as_count("num_warmup", num_warmup, minimum=0),
        thin=as_count("thin", thin),
        store_draws=bool(store_draws),
        mesh=mesh,
    )
    if record is not None:
        require_callable("record", record, "record(position)")
        record = as_pytree_callable(record)

    default_num_chains = partial(_default_num_chains, kernel, mesh)
    positions = initial_positions(
        seed, readable(initial_position), num_chains, chain_axis, default_num_chains
    )
    require_divisible(leading_size(positions), mesh)
    call = {"kernel": kernel, "initial_position": positions}
    position = shape_of(positions, leading_axes=1)
    target = stage_target(logdensity, position, args, support)

    adaptation = None
    if plan.num_warmup != 0:
        adaptation = kernel.adaptation(target, position)
        kernel = adaptation.prepare(to_host(kernel))
    arrays, code = split_code(kernel)
    engine = bind(kernel, target, adaptation, record, positions=positions, is_divided=bool(mesh))
    job = Job(engine, target, adaptation, arrays, seed)
    saving = _checkpoint(checkpoint, plan, job, call)
    outcome = execute(run_from_positions, plan, job, positions, progress, saving)
    settings = Settings(
        target.support, code, split_code(record), adaptation is not None, plan.store_draws, mesh
    )
    return checked(outcome, settings, sensitivity(job, positions))


@with_automatic_axes
def resume(
    logdensity: Callable[..., Any],
    samples: Samples,
    *,
    args: tuple[Any, ...] = (),
    num_draws: int = 1000,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Samples:
    """The next draws of a run, with its tuned kernel and its other settings.

    With the same target, they are the draws that an unbroken run would have made. With new data,
    the chains follow the new target from where they stand.

    >>> samples = jmcmc.sample(jax.random.key(0), lambda x: -x @ x / 2, jnp.zeros(3))
    >>> more = jmcmc.resume(lambda x: -x @ x / 2, samples, num_draws=500)
    """
    if not isinstance(samples, Samples):
        raise TypeError(
            "The second argument, samples, must be the result of sample or resume, but it is of "
            f"type {type(samples).__name__}."
        )
    earlier, settings = samples.guarded.contents, samples.settings
    num_draws = as_count("num_draws", num_draws)
    plan = Plan(num_draws, store_draws=settings.store_draws, mesh=settings.mesh)
    if earlier.ok.shape:
        raise ValueError("samples holds a batch of runs. Map resume over it with jax.vmap.")
    positions = earlier.states.position
    position = shape_of(positions, leading_axes=1)
    target = stage_target(logdensity, position, args, settings.support)

    kernel = settings.kernel.join(earlier.kernel)
    # With no gain it changes nothing, but the very same loop is sure to round in the same way.
    adaptation = kernel.adaptation(target, position) if settings.was_warmed_up else None
    record = settings.recorder()
    starts = {"positions": positions, "states": earlier.states}
    engine = bind(kernel, target, adaptation, record, **starts, is_divided=bool(plan.mesh))
    job = Job(engine, target, adaptation, earlier.kernel, to_host(earlier.bookmark.seed))
    last = Row(None, to_host(earlier.draws.logdensity)[:, -1], None)
    saving = _checkpoint(checkpoint, plan, job, {"samples": (kernel, positions, earlier.bookmark)})
    outcome = execute(run_from_outcome, plan, job, earlier._replace(draws=last), progress, saving)
    return checked(outcome, settings, sensitivity(job, samples.guarded.token))


def _default_num_chains(kernel: Kernel, mesh: Mesh | None, size: int) -> int:
    wanted = kernel.default_num_chains(size)
    return wanted if mesh is None else wanted + -wanted % mesh.size


def _checkpoint(
    path: str | os.PathLike | None, plan: Plan, job: Job, call: dict[str, Any]
) -> Callable[[], Checkpoint] | None:
    if path is None:
        return None
    call = call | {"key": job.seed} | plan._replace(mesh=None)._asdict()
    return partial(Checkpoint, path, call, partial(_probe, job))


@jax.jit
def _probe(job: Job, positions: PyTree) -> PyTree:
    recorded = job.engine.record and job.engine.recorded(positions)
    return {"logdensity": jax.vmap(job.target)(positions), "record": recorded}


def checked(outcome: Outcome, settings: Settings, token: AnyArray) -> Samples:
    """Guard a run against derivatives, and warn if it failed."""
    # For what flattens the result without reading it, as ravel_pytree and jacfwd do.
    parts = {name: getattr(outcome, name) for name in _DIFFERENTIABLE}
    poisoned = outcome._replace(**poison_derivative(parts, token, REFUSAL))
    samples = Samples(Guarded(poisoned, token, REFUSAL), settings)
    if not is_traced(outcome.health, outcome.ok) and not outcome.ok:
        warn(samples.problems, stacklevel=4)
    return samples
