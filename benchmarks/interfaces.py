"""Every public function, eagerly and under jit, vmap and grad, beside its nearest peer.

    taskset -c 0 python -m benchmarks.interfaces [NAME ...]

A name is a group (markov, variates, diagnostics, sampling, kernels, learning, interop), a case such
as ``hitting_times``, or ``import``. Cells are milliseconds for a repeated call, in float64, with
the first call's in brackets. ``vmap`` and ``grad`` run under ``jit``; ``vmap`` is for each member
of a batch, whose members share one key.
"""

import statistics
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks.interfaces_cases import GROUPS
from benchmarks.timing import first_and_repeated, print_table, print_target

MODES = ("eager", "jit", "vmap", "grad")
BATCH_SIZES = (64, 2)
"""For the small and for the large input."""

_TIME_IMPORT = "import jax, time; t = time.time(); import jmcmc; print(time.time() - t)"


def milliseconds(function, argument):
    times = first_and_repeated(function, argument, repeats=200, budget=0.1)
    return [1e3 * seconds for seconds in times]


def rounded(number):
    return f"{float(f'{number:.2g}'):,g}"


def energy(tree):
    """A scalar that depends on every floating result."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.sum(leaf**2) for leaf in leaves)


def measure(case, mode, argument, batch_size):
    """Eager calls get what users hold, such as NumPy arrays, and compiled ones get JAX arrays."""
    if mode == "eager":
        return milliseconds(case.call, argument)
    if mode == "vmap":
        batch = jax.tree.map(lambda leaf: jnp.stack([leaf] * batch_size), argument)
        first, repeated = milliseconds(jax.jit(jax.vmap(case.call)), batch)
        return first, repeated / batch_size
    function = case.call if mode == "jit" else jax.value_and_grad(lambda x: energy(case.call(x)))
    return milliseconds(jax.jit(function), jax.device_put(argument))


def rows(cases):
    for case in cases:
        for size, batch_size in zip(case.sizes, BATCH_SIZES, strict=False):
            argument = case.make(size)
            times = {mode: measure(case, mode, argument, batch_size) for mode in case.modes.split()}
            cells = {mode: f"{rounded(t[1])} ({rounded(t[0])})" for mode, t in times.items()}
            peer = ["", "", ""]
            if case.peer:
                name, function = case.peer
                peer_time = milliseconds(function, argument)[1]
                peer = [name, rounded(peer_time), rounded(peer_time / times["eager"][1])]
            yield case.name, size, *(cells.get(mode, "") for mode in MODES), *peer


def import_seconds():
    command = [sys.executable, "-c", _TIME_IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main(names):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    cases = [(group, case) for group, members in GROUPS.items() for case in members]
    if unknown := set(names) - {"import", *GROUPS, *(case.name for _, case in cases)}:
        sys.exit(f"No group or case is called {', '.join(sorted(unknown))}.")
    print(f"JAX {jax.__version__}, NumPy {np.__version__}")
    if chosen := [case for group, case in cases if not names or {group, case.name} & set(names)]:
        print_table(["case", "size", *MODES, "peer", "peer's time", "eager speed-up"], rows(chosen))
    if not names or "import" in names:
        added = import_seconds()
        print_target(f"0.5 s over the {added:.2f} s that import jmcmc adds", 0.5 / added, 1)


if __name__ == "__main__":
    main(sys.argv[1:])
