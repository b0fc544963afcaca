import numpy as np

from examples import cipher, ising, knapsack, mixture
from tests.kernels import finite


def test_tempered_runs_find_the_planted_key():
    assert cipher.main(num_runs=10) >= 0.9


def test_the_ising_transition(tmp_path):
    samples = ising.main(side=12, thin=8, picture=tmp_path / "ising.png")
    assert np.all(samples.ok) and (tmp_path / "ising.png").exists()
    assert (np.diff(np.mean(samples.draws, (1, 2))) > 0).all()
    # At the coldest, correlations are so short that the lattice might as well be infinite.
    finite.assert_mean(samples.draws[-1], ising.exact_magnetisation(ising.BETAS[-1]))


def test_annealing_finds_the_best_packing():
    found, best = knapsack.main(num_items=25, num_stages=300)
    assert found == best


def test_the_mixture_covers_the_truth():
    draws = mixture.main(num_points=150, thin=1).draws
    for name, truth in mixture.TRUTH.items():
        values = np.asarray(draws[name])
        assert (abs(values.mean((0, 1)) - truth) < 4 * values.std((0, 1))).all()
        assert (values.std((0, 1)) < 0.4).all()
