import numpy as np
from scipy.signal import lfilter


def autoregression(shape, correlation, seed=0):
    """Stationary standard normal chains, whose correlation at lag t is ``correlation ** t``."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, axis=1)


def exact_ess(chains, draws, correlation):
    lags = np.arange(1, draws)
    return chains * draws / (1 + 2 * np.sum((1 - lags / draws) * correlation**lags))
