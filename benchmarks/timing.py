"""Clocks and tables shared by the benchmarks."""

import statistics
import time

import jax


def timed(function, *args, **kwargs):
    """The result of one call, once it is ready, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return result, time.perf_counter() - start


def first_and_repeated(function, *args, repeats=5, budget=1.0, at_least=1):
    """Seconds for the first call, and the median of later ones, stopping after ``budget``."""
    first = timed(function, *args)[1]
    later = [timed(function, *args)[1] for _ in range(at_least)]
    while len(later) < repeats and sum(later) < budget:
        later.append(timed(function, *args)[1])
    return first, statistics.median(later)


def print_table(header, rows):
    """Print a Markdown table, a row at a time, and return the rows."""

    def print_row(cells):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("|", " | ".join(cells), "|", flush=True)

    print_row(header)
    print("|" + "---|" * len(header))
    printed = []
    for row in rows:
        print_row(row)
        printed.append(row)
    return printed


def print_target(name, measured, at_least):
    verdict = "met" if measured >= at_least else "MISSED"
    print(f"{name}: {measured:.3g} against a target of {at_least:g}, {verdict}", flush=True)
