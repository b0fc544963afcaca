"""Fitting into the caller's mesh: explicit axes, ``shard_map`` and several processes.

Explicit axes, which ``jax.make_mesh`` gives, put shardings into types. Loops and gathers over
chains cannot keep to those, so a run sees the same devices with automatic axes.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jmcmc.core.arrays import is_key, is_staging, is_traced

T = TypeVar("T")
Arguments = ParamSpec("Arguments")

_NO_MESH = AbstractMesh((), ())


def automatic(mesh: Any) -> Any:
    types = [AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types]
    return mesh.update(axis_types=tuple(types))


def with_automatic_axes(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Among explicit axes, run ``function`` with automatic ones, and replicate its result."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        ambient = jax.sharding.get_abstract_mesh()
        explicit = ambient if ambient.explicit_axes else explicit_mesh_in((args, kwargs))
        if explicit is None and (ambient.empty or ambient.manual_axes):
            return function(*args, **kwargs)
        args, kwargs = loosened((args, kwargs))
        context = _inner_context(explicit or ambient, is_traced(args, kwargs) or is_staging())
        with context, advice_on_closures(explicit is not None):
            result = function(*args, **kwargs)
        if explicit is None or (ambient.empty and not is_traced(result)):
            return result
        return jax.tree.map(functools.partial(_replicated_on, explicit), result)

    return wrapper


def explicit_mesh_in(tree: PyTree) -> AbstractMesh | None:
    meshes = map(_mesh_of, jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


@contextlib.contextmanager
def advice_on_closures(has_explicit_axes: bool) -> Iterator[None]:
    """A closure is traced with the types that its arrays have, and JAX may then refuse others."""
    try:
        yield
    except Exception as error:
        is_clash = isinstance(error, AssertionError) or "Explicit" in str(error)
        if not (has_explicit_axes and is_clash):
            raise
        raise ValueError(
            "A function closes over an array on a mesh with explicit axes. Pass that array in "
            "args, or make the mesh with jax.sharding.Mesh, whose axes are automatic."
        ) from error


def _inner_context(mesh: AbstractMesh, is_compiled: bool) -> Any:
    if is_compiled or mesh.manual_axes:
        return jax.sharding.use_abstract_mesh(automatic(mesh))
    # An eager run places its own arrays. JAX would refuse this inside ``vmap`` or ``grad``.
    with jax.core.eval_context():
        return jax.set_mesh(None)


def _mesh_of(leaf: Any) -> AbstractMesh:
    return jax.typeof(leaf).sharding.mesh if isinstance(leaf, jax.Array) else _NO_MESH


def loosened(tree: T) -> T:
    """The same arrays in the same places, with automatic axes for explicit ones."""

    def loosen(leaf: Any) -> Any:
        if not _mesh_of(leaf).explicit_axes:
            return leaf
        if is_traced(leaf):
            return _replicated_on(automatic(_mesh_of(leaf)), leaf)
        return jax.device_put(leaf, leaf.sharding.update(mesh=automatic(leaf.sharding.mesh)))

    return jax.tree.map(loosen, tree)


def _replicated_on(mesh: AbstractMesh, leaf: Any) -> Any:
    """Along automatic axes, the compiler remains free to divide it."""
    if _mesh_of(leaf).empty:
        return leaf
    if not is_traced(leaf):
        return jax.device_put(leaf, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(leaf, PartitionSpec())


def require_unchecked_variance(tree: PyTree) -> None:
    traced = filter(is_traced, jax.tree.leaves(tree))
    if any(jax.typeof(leaf).manual_axis_type.varying for leaf in traced):
        raise ValueError("To sample inside jax.shard_map, pass it check_vma=False.")


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def readable(tree: T) -> T:
    """With arrays that are spread over processes gathered, so that each process can read them."""

    def gather(leaf: Any) -> Any:
        if _is_local(leaf) or is_traced(leaf):
            return leaf
        return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))

    return jax.tree.map(gather, tree)


def require_same_in_all_processes(tree: PyTree) -> None:
    """JAX takes that on trust, and would run chains of different targets as one."""
    from jax.experimental import multihost_utils

    digest = 0
    for leaf in filter(_is_local, jax.tree.leaves(tree)):
        array = jax.random.key_data(leaf) if is_key(leaf) else leaf
        digest = zlib.crc32(np.asarray(array).tobytes(), digest)
    if len(set(np.ravel(multihost_utils.process_allgather(np.uint32(digest))))) > 1:
        raise ValueError(
            "The processes differ in their key, data, kernel or initial_position. Make the same "
            "call in each: sample divides the chains among them."
        )


def _is_local(leaf: Any) -> bool:
    return not is_traced(leaf) and getattr(leaf, "is_fully_addressable", True)
