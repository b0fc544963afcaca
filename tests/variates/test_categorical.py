import jax
import numpy as np
import pandas as pd
import pytest

from jmcmc import NotDifferentiableError
from jmcmc.variates import categorical, discrete
from tests.variates.fit import assert_frequencies

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY = jax.random.key(0)
BALLS = [5, 15, 9, 1]


@pytest.mark.parametrize("count", [2000, 50_000], ids=["search", "alias"])
def test_white_balls(count, dtype):
    assert_frequencies(discrete(KEY, BALLS, count), BALLS)
    assert_frequencies(discrete(KEY, [0, 1, 0, 2], count), [0, 1, 0, 2])


def test_every_form_of_the_weights_gives_the_same_draws():
    expected = discrete(KEY, BALLS, 2000)
    for weights in (pd.Series(BALLS), np.array(BALLS) * 1e-50, np.array(BALLS) * 1e200):
        np.testing.assert_array_equal(discrete(KEY, weights, (2e3,)), expected)
    np.testing.assert_array_equal(discrete(jax.random.PRNGKey(0), BALLS, [2000]), expected)
    logs = np.log(BALLS) - 1e4
    np.testing.assert_array_equal(discrete(KEY, log_weights=logs, shape=2000), expected)


def test_search_keeps_a_rare_event_after_a_common_one():
    offsets = np.array([-1e-13, 1e-13, 0.999e-10, 1.001e-10]) / 2
    bits = [2**63 - 2**63 * 5 // 10**11 + int(offset * 2**64) for offset in offsets]
    words = tuple(
        np.uint32(column) for column in zip(*(divmod(b, 2**32) for b in bits), strict=True)
    )
    found = jax.jit(categorical._search)(
        jax.jit(categorical.running_sums)(np.float32([1, 1e-10, 1])), words
    )
    np.testing.assert_array_equal(found, [0, 1, 1, 2])


def test_bad_traced_weights_spoil_only_their_row():
    rows = np.float32([[1, 3], [3e38, 3e38], [0, 0], [-1, 2], [np.nan, 1], [np.inf, 1], [-1, -2]])
    draws = np.asarray(jax.jit(jax.vmap(lambda weights: discrete(KEY, weights, 2000)))(rows))
    assert_frequencies(draws[0], [1, 3])
    assert_frequencies(draws[1], [1, 1])
    assert (draws[2:] == -1).all()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], r"weights\[1\] is -1"),
        ([np.nan, 1], r"weights\[0\] is nan"),
        ([0, 0], "all 0"),
        ([], "at least one"),
        ([[1, 2]], "vmap"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        discrete(KEY, weights, 3)


def test_the_derivative_in_the_weights_is_refused():
    def mean(weights):
        return discrete(KEY, weights, 2000).mean()

    for function in (mean, jax.jit(mean)):
        with pytest.raises(NotDifferentiableError, match="stop_gradient"):
            jax.grad(function)(np.float32(BALLS))
