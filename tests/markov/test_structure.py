import jax
import numpy as np
import pytest
from scipy import linalg, sparse

from jmcmc import markov
from tests.markov.chains import (
    SIZE,
    as_rates,
    as_sparse,
    assert_close,
    birth_death,
    periodic,
    random_chain,
    shuffled,
    two_closed_classes,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")


def summary(P):
    return markov.period(P), markov.is_irreducible(P), markov.is_ergodic(P), markov.is_reversible(P)


def test_classes():
    P = two_closed_classes()
    groups = np.arange(SIZE).reshape(3, 4)
    for kind, expected in [("all", groups), ("closed", groups[1:]), ("transient", groups[:1])]:
        for form in (P, as_sparse(P), as_rates(P)):
            np.testing.assert_array_equal(markov.classes(form, kind), expected)
    assert markov.classes(random_chain(), "transient") == []


def test_stored_zeros_are_no_edges():
    identity = sparse.csr_array(([1.0, 0, 0, 1], ([0, 0, 1, 1], [0, 1, 0, 1])))
    assert not markov.is_irreducible(identity)
    assert identity.nnz == 4


def test_eager_traced_and_sparse_answers_agree():
    walk = birth_death(0.5, 0.5)
    walk[0, :2], walk[-1, -2:] = (0, 1), (1, 0)
    cases = [
        (random_chain(), (1, True, True, False)),
        (periodic(3), (3, True, False, False)),
        (walk, (2, True, False, True)),
        (birth_death(1e-9, 0.5), (1, True, True, True)),
        (two_closed_classes(), (2, False, False, False)),
        (linalg.block_diag(periodic(4, 4), periodic(6, 6), np.eye(2)), (12, False, False, False)),
        (np.eye(SIZE), (1, False, False, True)),
    ]
    traced = jax.jit(summary)
    for P, expected in cases:
        P = shuffled(P)
        for answer in (summary(P), summary(as_sparse(P)), traced(P), traced(as_sparse(P))):
            assert tuple(answer) == expected
    assert summary(as_rates(periodic(3))) == (1, True, True, False)
    assert not any(traced(2 * np.eye(SIZE)))


def test_reverse():
    P = random_chain(density=0.4)
    mass = np.asarray(markov.stationary(P))
    expected = P.T * mass / mass[:, None]
    assert_close(markov.reverse(P), expected, 1e-5)
    assert_close(markov.reverse(sparse.csr_array(P)).toarray(), expected, 1e-5)
    steep = birth_death(1e-9, 0.5)
    assert_close(markov.reverse(steep), steep, 1e-6)
    with pytest.raises(ValueError, match="state 0 is transient"):
        markov.reverse(two_closed_classes())
