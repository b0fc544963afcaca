"""Saving an eager run, so that the same call continues it after a crash.

A checkpoint is a NumPy ``.npz`` archive without pickles. Its entry ``header`` is JSON with the
``format`` version and the ``call``'s settings. The others are arrays, named by their paths.
"""

import json
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_key

FORMAT = 1

_LEAST_SECONDS_BETWEEN_SAVES = 1.0
_WORK_PER_SAVE = 20
"""At least so many times as long is spent on sampling as on saving."""


class Checkpoint:
    """``probe`` maps the chains' positions to numbers that tell one model from another."""

    def __init__(
        self, path: str | os.PathLike, call: dict[str, Any], probe: Callable[[PyTree], PyTree]
    ) -> None:
        self._path, self._probe = Path(path).expanduser(), probe
        self._call = {name: text for item in call.items() for name, text in _described(*item)}
        self._next_save = 0.0
        self._path.parent.mkdir(parents=True, exist_ok=True)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, snapshot: Any) -> None:
        probed = self._probed(snapshot)  # This may compile, which is not a cost of every save.
        started = time.monotonic()
        arrays = _named("run", snapshot) | probed
        header = json.dumps({"format": FORMAT, "call": self._call})
        partial = self._path.with_name(f"{self._path.name}.partial")
        with partial.open("wb") as file:
            np.savez(file, header=header, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)
        pause = max(_WORK_PER_SAVE * (time.monotonic() - started), _LEAST_SECONDS_BETWEEN_SAVES)
        self._next_save = time.monotonic() + pause

    def load(self, like: Any) -> Any:
        """The saved snapshot, which must be shaped ``like`` this one. None if there is no file."""
        if not self._path.exists():
            return None
        header, arrays = self._read()
        for name, text in header["call"].items():
            if self._call.get(name, text) != text:
                raise self._refusal(f"has {name} = {text}, but this call has {self._call[name]}")
        saved = {name: array for name, array in arrays.items() if name.startswith("run")}
        self._require_same_shapes(saved, _named("run", like))
        snapshot = jax.tree.map_with_path(
            lambda path, leaf: _like(leaf, saved[_name("run", path)]), like
        )
        for name, probed in self._probed(snapshot).items():
            if not _is_close(probed, arrays.get(name)):
                raise self._refusal("is for another log density, other data or another record")
        return snapshot

    def _read(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            with self._path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            version = header["format"]
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise self._refusal("is truncated, damaged or not a checkpoint") from error
        if version != FORMAT:
            raise self._refusal(f"has format {version}, which needs a newer jmcmc")
        return header, arrays

    def _require_same_shapes(self, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
        def shown(array: np.ndarray | None) -> str:
            return "nothing" if array is None else f"{array.dtype.str}{list(array.shape)}"

        for name in sorted(saved | wanted):
            if (old := shown(saved.get(name))) != (new := shown(wanted.get(name))):
                raise self._refusal(f"has another shape: {name} holds {old}, and needs {new}")

    def _probed(self, snapshot: Any) -> dict[str, np.ndarray]:
        probed = self._probe(snapshot.chains.states.position)
        return _named("probe", jax.tree.map(lambda leaf: leaf * np.float32(1), probed))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self._path} {reason}. It was left as it is. Repeat the call that "
            "wrote it, or to start afresh, delete it or choose another path."
        )


def _name(prefix: str, path: tuple) -> str:
    return prefix + jax.tree_util.keystr(path)


def _named(prefix: str, tree: PyTree) -> dict[str, Any]:
    return {
        _name(prefix, path): np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _like(leaf: Any, array: AnyArray) -> Any:
    if is_key(leaf):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    array = array.view(leaf.dtype)  # NumPy stores bfloat16 as raw bytes.
    return jax.device_put(array, leaf.sharding) if getattr(leaf, "committed", False) else array[()]


def _is_close(new: np.ndarray, old: np.ndarray | None) -> bool:
    """Up to the rounding of another processor."""
    if old is None or old.shape != new.shape:
        return False
    eps = float(np.finfo(new.dtype).eps)
    return np.allclose(new, old, rtol=32 * eps, atol=1024 * eps, equal_nan=True)


def _described(name: str, node: Any) -> Iterator[tuple[str, str]]:
    """The settings inside an argument, as text that is the same in every process."""
    if isinstance(node, eqx.Module):
        yield name, type(node).__name__
        for field, value in vars(node).items():
            yield from _described(f"{name}.{field}", value)
    elif isinstance(node, dict | list | tuple):
        for index, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _described(f"{name}[{index!r}]", value)
    elif eqx.is_array(node) and not is_key(node):
        ends = np.ravel(node)[[0, node.size // 2, -1] if node.size > 3 else slice(None)]
        numbers = [f"{float(end):.5g}" if ends.dtype.kind == "f" else str(end) for end in ends]
        yield name, f"shape {node.shape} with {', '.join(numbers)}"
    elif node is None or isinstance(node, int | float | str):
        yield name, repr(node)
