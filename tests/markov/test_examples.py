import numpy as np
from scipy import optimize

from examples import pagerank, queue_design
from tests.markov.chains import SIZE, assert_close


def test_queue_design_agrees_with_dynamic_programming():
    arrival, price, lengths = queue_design.ARRIVAL_RATE, queue_design.PRICE, np.arange(SIZE)
    steady, responsive = queue_design.main(SIZE - 1)

    def steady_cost(rate):
        mass = (arrival / rate) ** lengths
        return mass @ (lengths + price * rate**2 * (lengths > 0)) / mass.sum()

    assert_close(steady.cost, optimize.minimize_scalar(steady_cost, bounds=(1, 9)).fun, 1e-5)

    def best_rates(cost):
        """Bellman's equation, from the full room down."""
        savings = [0]
        for length in lengths[:0:-1]:
            savings.append(np.sqrt(4 * price * (length + arrival * savings[-1] - cost)))
        return np.array(savings[:0:-1]) / (2 * price)

    cost = optimize.brentq(lambda cost: 2 * price * arrival * best_rates(cost)[0] - cost, 0.1, 2)
    assert_close(responsive.cost, cost, 1e-5)
    assert_close(responsive.service_rates, best_rates(cost), 1e-3)


def test_pagerank_agrees_with_the_google_matrix(x64):
    size, page = 200, 10
    web, rank, slopes = pagerank.main(size, page)
    direction = np.random.default_rng(0).normal(size=len(slopes))
    links = np.zeros((size, size), complex)
    links[web.sources, web.targets] = 1 + 1e-20j * direction
    links[~links.any(1)] = 1
    following = pagerank.DAMPING * links / links.sum(1, keepdims=True)
    exact = np.linalg.inv(np.eye(size) - following).mean(0)[page] * (1 - pagerank.DAMPING)
    assert_close(rank, exact.real, 1e-12)
    assert_close(slopes @ direction, exact.imag * 1e20, 1e-10)
