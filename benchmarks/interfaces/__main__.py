"""Every public function, eagerly and under jit, vmap and grad, beside its nearest peer.

    taskset -c 0 python -m benchmarks.interfaces [NAME ...]

A name is a group (markov, variates, diagnostics, sampling, kernels, learning, interop), a case such
as ``markov.hitting_times``, or ``import``. Cells are milliseconds for a repeated call, in float64,
with the first call's in brackets. ``vmap`` and ``grad`` run under ``jit`` where they can.
``vmap`` is for each member of a batch, and members have their own keys.
"""

import importlib
import statistics
import subprocess
import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks.timing import first_and_repeated, print_table, print_target
from jmcmc.core.arrays import is_key

GROUPS = ("markov", "variates", "diagnostics", "sampling", "kernels", "learning", "interop")
MODES = ("eager", "jit", "vmap", "grad")

_TIME_IMPORT = "import jax, time; t = time.time(); import jmcmc; print(time.time() - t)"


def milliseconds(function, argument):
    times = first_and_repeated(function, argument, repeats=100, budget=0.05, at_least=3)
    return [1e3 * seconds for seconds in times]


def rounded(number):
    return f"{float(f'{number:.2g}'):,g}"


def energy(tree):
    """A scalar that depends on every floating result."""
    return sum(jnp.sum(leaf**2) for leaf in filter(eqx.is_inexact_array, jax.tree.leaves(tree)))


def batch_of(leaf, size):
    return jax.random.split(leaf, size) if is_key(leaf) else jnp.stack([leaf] * size)


def measure(case, mode, argument, batch_size):
    """Eager calls get what users hold, such as NumPy arrays, and compiled ones get JAX arrays."""
    if mode == "eager":
        return milliseconds(case.call, argument)
    if mode == "jit":
        return milliseconds(jax.jit(case.call), jax.device_put(argument))
    if mode == "vmap":
        batch = jax.tree.map(lambda leaf: batch_of(leaf, batch_size), argument)
        first, repeated = milliseconds(jax.jit(jax.vmap(case.call)), batch)
        return first, repeated / batch_size
    smooth = case.smooth or case.call
    both = jax.value_and_grad(lambda argument: energy(smooth(argument)), allow_int=True)

    def value_and_gradient(argument):
        return eqx.filter(both(argument), eqx.is_inexact_array)

    function = jax.jit(value_and_gradient) if "jit" in case.modes else value_and_gradient
    return milliseconds(function, jax.device_put(argument))


def rows(cases):
    for name, case in cases:
        for size, batch_size in zip(case.sizes, case.batch_sizes, strict=True):
            argument = case.make(size)
            times = {mode: measure(case, mode, argument, batch_size) for mode in case.modes.split()}
            cells = {mode: f"{rounded(t[1])} ({rounded(t[0])})" for mode, t in times.items()}
            peer = ["", "", ""]
            if case.peer:
                first, repeated = milliseconds(case.peer[1], argument)
                ratios = (repeated / times[mode][1] for mode in MODES[:3] if mode in times)
                cell = f"{rounded(repeated)} ({rounded(first)})"
                peer = [case.peer[0], cell, ", ".join(map(rounded, ratios))]
            yield name, size, *(cells.get(mode, "") for mode in MODES), *peer


def cases_named(name):
    """A group is imported only when it is asked for, so that the others' peers may be missing."""
    group, _, wanted = name.partition(".")
    if group not in GROUPS:
        sys.exit(f"There is no group {group}. The groups are {', '.join(GROUPS)}.")
    cases = importlib.import_module(f"benchmarks.interfaces.{group}").CASES
    if chosen := [(f"{group}.{case.name}", case) for case in cases if wanted in ("", case.name)]:
        return chosen
    sys.exit(f"There is no case {name}. Its group has {', '.join(case.name for case in cases)}.")


def import_seconds():
    command = [sys.executable, "-c", _TIME_IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main(names):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    print(f"JAX {jax.__version__}, NumPy {np.__version__}")
    if cases := [case for name in names if name != "import" for case in cases_named(name)]:
        header = ["case", "size", *MODES, "peer", "peer's time", "speed-up: eager, jit, vmap"]
        print_table(header, rows(cases))
    if "import" in names:
        added = import_seconds()
        print_target(f"0.5 s over the {added:.2f} s that import jmcmc adds", 0.5 / added, 1)


if __name__ == "__main__":
    main(sys.argv[1:] or [*GROUPS, "import"])
