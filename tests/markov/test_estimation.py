import jax
import numpy as np
import pytest

from jmcmc import markov
from tests.markov.chains import assert_close


def test_counts_never_span_two_paths():
    expected = [[1 / 3, 2 / 3], [1, 0]]
    for paths in (
        [0, 0, 1, 0, 1],
        [[0, 0, 1], [0, 1], [1, 0], [1]],
        np.array([[0, 0, 1], [1, 0, 1]]),
    ):
        assert_close(markov.estimate(paths, 2), expected, 1e-6)
        assert_close(markov.estimate(paths, 2, sparse=True).to_scipy().toarray(), expected, 1e-6)


def test_a_state_without_data():
    with pytest.raises(ValueError, match=r"state 1.*pseudocount"):
        markov.estimate([0, 0, 1], 2)
    assert_close(markov.estimate([0, 0, 0], 2, pseudocount=1), [[0.75, 0.25], [0.5, 0.5]], 1e-6)


def test_states_out_of_range():
    with pytest.raises(ValueError, match="paths holds 2"):
        markov.estimate([0, 1, 2], 2)
    estimates = jax.vmap(lambda path: markov.estimate(path, 2))(np.array([[0, 1, 0], [0, 1, -1]]))
    assert np.isfinite(estimates[0]).all() and np.isnan(estimates[1]).all()
