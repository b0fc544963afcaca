"""Where a run's arrays live: chains divided among devices, and whether they fit."""

import math
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jmcmc.core.arrays import is_traced
from jmcmc.sampling.meshes import automatic

T = TypeVar("T")

_AXIS = "devices"
_SURELY_FITS = 2**26


def as_mesh(devices: Any, initial_position: PyTree) -> Mesh | None:
    """The devices with automatic axes, by default those that divide the starts, if any do."""
    if devices is None:
        arrays = [leaf for leaf in jax.tree.leaves(initial_position) if isinstance(leaf, jax.Array)]
        shardings = [leaf.sharding for leaf in arrays if not is_traced(leaf)]
        divided = [part for part in shardings if not part.is_fully_replicated]
        if not (divided and isinstance(divided[0], NamedSharding)):
            return None
        devices = divided[0].mesh
    if isinstance(devices, Mesh):
        return automatic(devices)
    flat = np.ravel(devices)
    if not (flat.size and all(isinstance(device, jax.Device) for device in flat)):
        raise TypeError(
            "devices must be a list such as jax.devices(), or a jax.sharding.Mesh, but it is "
            f"{devices!r:.80}."
        )
    # One compiled program cannot mix meshes with different axes.
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.size == flat.size and not ambient.empty:
        return Mesh(flat.reshape(ambient.axis_sizes), ambient.axis_names)
    return Mesh(flat, _AXIS)


def maps_in_turn() -> bool:
    """Whether ``vmap`` takes runs one by one. A CPU is about as fast so, and none waits."""
    return jax.default_backend() == "cpu"


def require_divisible(num_chains: int, mesh: Mesh | None) -> None:
    if mesh is not None and num_chains % mesh.size:
        raise ValueError(
            f"{num_chains} chains cannot be divided equally among {mesh.size} devices. "
            f"Run a multiple of {mesh.size}."
        )


def by_chain(mesh: Mesh | None) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def divide(tree: T, mesh: Mesh | None) -> T:
    """Give each device its share of the chains, which are on the first axis of each leaf."""
    return tree if mesh is None else _place(tree, by_chain(mesh))


def replicate(tree: T, mesh: Mesh | None) -> T:
    return tree if mesh is None else _place(tree, NamedSharding(mesh, PartitionSpec()))


def _place(tree: T, sharding: NamedSharding | None) -> T:
    place: Any = jax.lax.with_sharding_constraint if is_traced(tree) else jax.device_put
    return place(tree, sharding)


def num_bytes(shapes: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def require_memory(needed: int, mesh: Mesh | None) -> None:
    if needed > _SURELY_FITS and needed > (free := _free_bytes(mesh)):
        raise ValueError(
            f"This run would store {needed / 1e9:,.1f} GB, but only {free / 1e9:,.1f} GB are free. "
            "Keep fewer draws with thin and a lower num_draws, keep less of each with record, or "
            "keep only means and variances with store_draws=False."
        )


def _free_bytes(mesh: Mesh | None) -> int:
    import psutil

    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    if (statistics := device.memory_stats()) is None:
        return psutil.virtual_memory().available
    shares = 1 if mesh is None or mesh.is_multi_process else mesh.size
    return shares * (statistics["bytes_limit"] - statistics["bytes_in_use"])
