"""A NumPyro model as a target."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core import noise
from jmcmc.core.arrays import cond
from jmcmc.core.inputs import as_key, require_callable
from jmcmc.core.staging import Staged, stage
from jmcmc.core.support import Support
from jmcmc.core.target import Scalar
from jmcmc.interop.numpyro_support import as_support, elementary
from jmcmc.interop.optional import require
from jmcmc.sampling.engine import call
from jmcmc.sampling.sample import sample
from jmcmc.sampling.samples import Samples

Sites = dict[str, Array]

_START_RADIUS = 2
_MAX_START_ATTEMPTS = 100
_FREE = "{} (unconstrained)"
_FIXED_SEED = np.zeros(2, np.uint32)


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "NumPyroTarget":
    """The posterior of ``model(*args, **kwargs)``, as a density of its latent sites.

    >>> import numpyro
    >>> from numpyro.distributions import Normal
    >>> def model(y):
    ...     numpyro.sample("y", Normal(numpyro.sample("mean", Normal())), obs=y)
    >>> jmcmc.from_numpyro(model, jnp.ones(5)).sample(key).draws["mean"].shape
    (4, 1000)
    """
    require("numpyro")
    require_callable("model", model, "that calls numpyro.sample")
    try:
        return NumPyroTarget(partial(model, *args, **kwargs))
    except (TypeError, AttributeError, IndexError) as error:
        error.add_note(
            "This arose in tracing the model. If its data are lists, pandas objects or NumPy "
            "arrays, pass them through jax.numpy.asarray."
        )
        raise


class _Probe(NamedTuple):
    """The model at one point."""

    position: Sites
    free: Sites
    """The unconstrained coordinates of the continuous sites."""
    constraints: dict[str, Any]
    is_valid: Array


class NumPyroTarget:
    """What ``sample``, ``expectation`` and ``tune`` need to know of a NumPyro model.

    A position is a dictionary with the constrained value of each latent site.
    """

    support: dict[str, Support]

    def __init__(self, model: Callable[[], Any]) -> None:
        self._model = model
        self._free_shapes = _free_shapes(model)
        if not self._free_shapes:
            raise ValueError("model has no latent sites. Call numpyro.sample without obs= in it.")
        size = sum(math.prod(shape) for shape in self._free_shapes.values() if shape is not None)
        self._origin = np.zeros(size, jax.dtypes.canonicalize_dtype(float))
        self._probe = stage(self._at, self._origin, _FIXED_SEED)
        self._centre = call(self._probe, self._origin, _FIXED_SEED)
        is_moving = _moving_parameters(self._probe, self._origin)
        constraints = self._centre.constraints
        self.support = {name: as_support(constraints[name], is_moving[name]) for name in is_moving}
        self._discrete = [name for name, shape in self._free_shapes.items() if shape is None]
        self._moving = [
            name
            for name, flags in is_moving.items()
            if any(jax.tree.leaves(flags)) and name not in self._discrete
        ]

    def logdensity(self, position: Sites) -> Scalar:
        """The log joint density."""
        value, sites = _run(*self._fixed_at(position))
        for name in self._discrete + self._moving:  # Their supports may be wider than they are.
            is_inside = jnp.all(sites[name]["fn"].support(sites[name]["value"]))
            value = jnp.where(is_inside, value, -jnp.inf)
        return value

    def record(self, position: Sites) -> Sites:
        """The latent and the deterministic sites."""
        return {
            name: jax.tree.map(jnp.asarray, site["value"])
            for name, site in self._sites(position).items()
            if name in self._free_shapes or site["type"] == "deterministic"
        }

    def log_likelihood(self, position: Sites) -> Sites:
        """The log density of each observation, by observed site. Factors are left out."""
        from numpyro.distributions import Unit

        return {
            name: site["fn"].log_prob(site["value"])
            for name, site in self._sites(position).items()
            if site["type"] == "sample" and site["is_observed"]
            if not isinstance(getattr(site["fn"], "base_dist", site["fn"]), Unit)
        }

    @cached_property
    def initial_position(self) -> Sites:
        """The point whose unconstrained coordinates are zero, or else one of finite density."""
        centre, key = self._centre, jax.random.key(0)
        return cond(centre.is_valid, lambda: centre.position, lambda: self.random_position(key))

    def random_position(self, key: Array) -> Sites:
        """A point of finite density, with unconstrained coordinates between −2 and 2."""
        return _search(self._probe, self._origin, noise.seed_of(as_key(key))).position

    def sample(
        self, key: Array, *, record: Callable[[Sites], Any] | None = None, **options: Any
    ) -> Samples:
        """``jmcmc.sample`` from scattered starts, with the deterministic sites among the draws.

        A site whose bounds depend on other sites moves in unconstrained coordinates, so that the
        chains meet no wall there; kernels know it as ``"name (unconstrained)"``. ``record``
        receives the latent and the deterministic sites.
        """
        if self._discrete and options.get("kernel") is None:
            raise TypeError(
                f"The latent sites {self._discrete} are discrete, and are not summed out. If they "
                "are data, pass it for their obs=. Otherwise use MixtureSameFamily, or pass "
                "kernel=jmcmc.Gibbs(...) with a block such as "
                f"({self._discrete[0]!r}, jmcmc.Metropolis(proposal))."
            )

        def start(key: Array) -> Sites:
            found = _search(self._probe, self._origin, noise.seed_of(key))
            fixed = {name: found.position[name] for name in support}
            return fixed | {_FREE.format(name): found.free[name] for name in self._moving}

        def stored(position: Sites) -> Any:
            return self.record(position) if record is None else record(self.record(position))

        support = self.support
        if "initial_position" not in options:
            support = {name: support[name] for name in support if name not in self._moving}
            options["initial_position"] = start
        options.setdefault("support", support)
        return sample(key, self.logdensity, record=stored, **options)

    def _sites(self, position: Sites) -> dict[str, Any]:
        from numpyro import handlers
        from numpyro.infer.util import constrain_fn

        model, free = self._fixed_at(position)
        with handlers.trace() as sites:
            constrain_fn(model, (), {}, free)
        return sites

    def _fixed_at(self, position: Sites) -> tuple[Callable[[], Any], Sites]:
        """The model with the sites' values in it, and the sites that are given unconstrained."""
        from numpyro import handlers

        values, free = {}, {}
        for name in self._free_shapes:
            if isinstance(position, dict) and name in position:
                values[name] = jnp.asarray(position[name])
            elif isinstance(position, dict) and _FREE.format(name) in position:
                free[name] = position[_FREE.format(name)]
            else:
                raise ValueError(
                    f"A position must be a dictionary of every latent site, but {name!r} is "
                    "missing. Start from target.initial_position."
                )
        return handlers.substitute(_seeded(self._model, _FIXED_SEED), values), free

    def _at(self, coordinates: Float[Array, " size"], seed: noise.Seed) -> _Probe:
        """Continuous sites are set from ``coordinates``, and discrete ones are drawn."""
        free, start = {}, 0
        for name, shape in self._free_shapes.items():
            if shape is not None:
                free[name] = coordinates[start : start + math.prod(shape)].reshape(shape)
                start += math.prod(shape)
        value, sites = _run(_seeded(self._model, seed), free)
        position = {name: sites[name]["value"] for name in self._free_shapes}
        constraints = {name: elementary(sites[name]["fn"].support) for name in position}
        return _Probe(position, free, constraints, jnp.isfinite(value))

    def __repr__(self) -> str:
        shapes = (f"{name}: {leaf.shape}" for name, leaf in self._centre.position.items())
        return f"NumPyroTarget({', '.join(shapes)})"


def _run(model: Callable[[], Any], free: Sites) -> tuple[Scalar, dict[str, Any]]:
    """The log density, with the Jacobians of the unconstrained sites, and the model's trace."""
    from numpyro import handlers
    from numpyro.infer.util import potential_energy

    with handlers.trace() as sites:
        return -potential_energy(model, (), {}, free), sites


def _seeded(model: Callable[[], Any], seed: noise.Seed) -> Callable[[], Any]:
    from numpyro import handlers

    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return handlers.seed(model, key)


def _free_shapes(model: Callable[[], Any]) -> dict[str, tuple[int, ...] | None]:
    """The unconstrained shape of each latent site, or ``None`` if it is discrete."""
    from numpyro import handlers
    from numpyro.distributions import biject_to
    from numpyro.infer import init_to_feasible

    shapes: dict[str, tuple[int, ...] | None] = {}

    def look() -> None:
        # Improper priors cannot be drawn from.
        started = handlers.substitute(_seeded(model, _FIXED_SEED), substitute_fn=init_to_feasible)
        for name, site in handlers.trace(started).get_trace().items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise NotImplementedError(
                    f"The plate {name!r} subsamples, so the density is random. Remove its "
                    "subsample_size, or use jmcmc.Minibatch with jmcmc.SGLD."
                )
            if site["type"] == "sample" and not site["is_observed"]:
                constraint, shape = site["fn"].support, jnp.shape(site["value"])
                is_discrete = constraint.is_discrete
                shapes[name] = None if is_discrete else biject_to(constraint).inverse_shape(shape)

    jax.eval_shape(look)
    return shapes


def _moving_parameters(probe: Staged, coordinates: np.ndarray) -> dict[str, Any]:
    """Each constraint, with a flag for each parameter that says if latent sites affect it."""
    is_moving = jax.tree.map(lambda _: False, probe.output.constraints)

    # vmap tracks this dependence exactly, even through loops, and tells it to a batching rule.
    @jax.custom_batching.custom_vmap
    def watch(constraints: dict[str, Any]) -> None:
        return None

    @watch.def_vmap
    def note(size: int, is_batched: list[Any], constraints: dict[str, Any]) -> tuple[None, None]:
        is_moving.update(is_batched[0])
        return None, None

    batched = jax.vmap(lambda *point: watch(probe(*point).constraints))
    jax.eval_shape(batched, coordinates[None], _FIXED_SEED[None])
    return is_moving


@jax.jit
def _search(probe: Staged, origin: Float[Array, " size"], seed: noise.Seed) -> _Probe:
    """The first random point whose density is finite, or else the last that was tried."""

    def attempt(state: tuple[Array, _Probe]) -> tuple[Array, _Probe]:
        count = state[0]
        words = noise.threefry(seed, count, np.arange(origin.size + 1, dtype=np.uint32))
        coordinates = _START_RADIUS * (2 * noise.uniform(words, origin.dtype)[1:] - 1)
        return count + 1, probe(coordinates, jnp.stack(words)[:, 0])

    def is_searching(state: tuple[Array, _Probe]) -> Array:
        return (state[0] < _MAX_START_ATTEMPTS) & ~state[1].is_valid

    invalid = jax.tree.map(jnp.zeros_like, probe.output)
    return lax.while_loop(is_searching, attempt, (jnp.uint32(0), invalid))[1]
