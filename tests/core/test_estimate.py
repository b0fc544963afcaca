import numpy as np

from jmcmc import Estimate


def test_an_estimate_prints_its_numbers():
    estimate = Estimate({"x": np.array([1.5, 2.0])}, {"x": np.array([0.0123, 1e-9])}, np.False_)
    assert repr(estimate) == "value['x'] = [1.5 2] ± [0.012 1e-09]\nNOT ok"
