import pytest

from examples import empirical_bayes, energy_model, fastest_mixing, learned_proposal


def test_energy_model():
    # A histogram of 2,000 rows in eight bins is about 0.025 off.
    assert energy_model.main(num_steps=600, num_rows=2000) < 0.06


def test_empirical_bayes():
    (tau, best_tau), (slope, exact_slope) = empirical_bayes.main(num_steps=100)
    # The last steps average some 10,000 effective draws, for a standard error near 0.3%.
    assert tau == pytest.approx(best_tau, rel=0.015)
    assert slope.ok and abs(slope.value - exact_slope) < 4 * slope.stderr < 0.25


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")  # Fixed steps do fail the checks.
def test_learned_proposal():
    (_, _, fixed_ess), (variance, stderr, ess) = learned_proposal.main(1500, 1000)
    assert abs(variance - learned_proposal.VARIANCE) < 4 * stderr < 0.4
    assert ess > 3 * fixed_ess


def test_fastest_mixing():
    (gap, optimum), (first, last, independent) = fastest_mixing.main(num_states=8)
    assert 0.999 < gap / optimum < 1.00001
    assert last < independent < first
