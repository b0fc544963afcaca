"""Diagnostics of 4 × 500 draws. Sizes are numbers of scalars."""

import arviz

from benchmarks.diagnostics import ARVIZ
from benchmarks.interfaces import by_hand
from benchmarks.interfaces.case import ALL, NO_GRAD, RNG, Case
from jmcmc import diagnostics


def of_draws(function, *extras, peer=None, modes=NO_GRAD):
    def with_arviz(draws):
        return ARVIZ[function.__name__](arviz.convert_to_dataset(draws))

    return Case(
        lambda size: RNG.standard_t(5, (4, 500, size)),
        (2, 100),
        function.__name__,
        lambda draws: function(draws, *extras),
        peer or ("ArviZ", with_arviz),
        modes,
    )


CASES = [
    of_draws(diagnostics.ess),
    of_draws(diagnostics.rhat),
    of_draws(diagnostics.mcse, modes=ALL),
    of_draws(diagnostics.summary),
    of_draws(diagnostics.autocorrelation, peer=("NumPy", by_hand.autocorrelation), modes=ALL),
    of_draws(diagnostics.nested_rhat, 2)._replace(peer=None),
]
